//! KubeKey's configuration: the `Cluster` of versions 1 to 3, or the `Inventory` of version 4.

use std::collections::BTreeMap;

use super::{
    ansible::{self, expand},
    draft::{Draft, Reason, Roles, Settings},
    kubespray,
    tree::Tree,
};
use crate::{Error, Source, inventory::API_PORT};

pub const GROUP: &str = "kubekey.kubesphere.io";

pub fn convert(documents: Vec<Tree>, source: &Source) -> Result<Draft, Error> {
    let (mut draft, mut others) = (None, Vec::new());
    for mut document in documents.into_iter().filter(|it| !it.is_empty()) {
        match document.take_kind().as_str() {
            "Cluster" if draft.is_none() => draft = Some(cluster(document, source)?),
            "Inventory" if draft.is_none() => {
                draft = Some(kubespray::convert(inventory(document, source)?, source)?)
            }
            kind => others.push(format!("the {kind} document")),
        }
    }
    let mut draft = draft.ok_or_else(|| {
        source.error(
            0..0,
            "it lists no hosts: give the file whose kind is Cluster or Inventory",
        )
    })?;
    others
        .into_iter()
        .for_each(|it| draft.leave(Reason::Unknown, it));
    Ok(draft)
}

fn cluster(mut document: Tree, source: &Source) -> Result<Draft, Error> {
    let mut draft = Draft::default();
    document.take("metadata");
    let mut spec = document.take("spec");
    draft.set_kubernetes(spec.take("kubernetes.version"));
    for (key, from) in [
        ("name", "kubernetes.clusterName"),
        ("dns-domain", "kubernetes.dnsDomain"),
        ("kube-proxy", "kubernetes.proxyMode"),
        ("pod-cidr", "network.kubePodsCIDR"),
        ("service-cidr", "network.kubeServiceCIDR"),
    ] {
        draft.set_cluster(key, spec.take(from));
    }
    let sans = spec.take("kubernetes.apiserverCertExtraSans");
    endpoint(&mut draft, spec.take("controlPlaneEndpoint"), sans);
    kubespray::network(&mut draft, spec.take("network.plugin"));
    for mut addon in spec.take("addons").items() {
        draft.leave(
            Reason::Addon,
            addon.take("name").text().unwrap_or(addon.path),
        );
    }
    let etcd = spec.take("etcd.type");
    if etcd.text().is_some_and(|it| it == "external") {
        draft.leave(Reason::Etcd, etcd.path);
    }
    hosts(&mut draft, &mut spec, source)?;
    draft.leave_rest(&spec);
    draft.finish(source)
}

fn endpoint(draft: &mut Draft, mut endpoint: Tree, mut sans: Tree) {
    let given_port = endpoint.take("port");
    let port = given_port.text().unwrap_or(API_PORT.to_string());
    let (domain, address) = (endpoint.take("domain"), endpoint.take("address"));
    let is_internal = endpoint.take("internalLoadbalancer").text().is_some();
    let is_in_dns = endpoint
        .take("externalDNS")
        .text()
        .is_some_and(|it| it == "true");
    match (address.text(), domain.text()) {
        // Only KubeKey's own entry in /etc/hosts gave the domain this address. Clients may use it all the same.
        (Some(host), name) if !is_internal => {
            let mut names = Vec::from_iter(sans.clone().items().into_iter().map(|it| it.value));
            names.extend(name.map(Into::into).filter(|it| !names.contains(it)));
            sans = sans.with(names);
            draft.set_cluster("endpoint", address.with(kubespray::with_port(&host, &port)))
        }
        (_, Some(host)) if is_in_dns => {
            draft.set_cluster("endpoint", domain.with(kubespray::with_port(&host, &port)))
        }
        _ => {
            draft.set_cluster("api-name", domain);
            draft.leave_rest(&address);
            if port != API_PORT.to_string() {
                draft.leave_rest(&given_port);
            }
        }
    }
    draft.set_cluster("cert-sans", sans);
    draft.leave_rest(&endpoint);
}

fn hosts(draft: &mut Draft, spec: &mut Tree, source: &Source) -> Result<(), Error> {
    let mut members = BTreeMap::<String, Vec<String>>::new();
    for (role, names) in spec.take("roleGroups").entries() {
        if !["master", "control-plane", "worker", "etcd"].contains(&&*role) {
            draft.leave_rest(&names);
        }
        for pattern in names.texts() {
            for name in expand(&pattern).map_err(|problem| source.error(0..0, problem))? {
                members.entry(name).or_default().push(role.clone());
            }
        }
    }
    let max_pods = spec.take("kubernetes.maxPods");
    for mut entry in spec.take("hosts").items() {
        let mut host = Settings::from([("ssh.user", "root".into())]);
        let (name, internal) = (entry.take("name"), entry.take("internalAddress"));
        let address = entry
            .take("address")
            .text()
            .or(internal.text())
            .unwrap_or_default();
        let its_roles = members
            .remove(&name.text().unwrap_or_default())
            .unwrap_or_default();
        let is = |role: &str| its_roles.iter().any(|it| it == role);
        let roles = Roles {
            control_plane: is("master") || is("control-plane"),
            worker: is("worker"),
            etcd: Some(is("etcd")),
        };
        for (key, from) in [
            ("name", name),
            ("node-ip", internal),
            ("kubelet-args.max-pods", max_pods.clone()),
            ("labels", entry.take("labels")),
            ("ssh.user", entry.take("user")),
            ("ssh.port", entry.take("port")),
            ("ssh.key", entry.take("privateKeyPath")),
        ] {
            draft.set_host(&mut host, key, from);
        }
        let arch = entry.take("arch");
        match arch.text().unwrap_or("amd64".to_owned()).parse() {
            Ok(platform) => drop(draft.platforms.insert(platform)),
            Err(_) => draft.leave(Reason::Value, arch.path),
        }
        draft.add_host(host, Some(&address), roles, source)?;
        draft.leave_rest(&entry);
    }
    match members.into_keys().next() {
        Some(name) => Err(source.error(
            0..0,
            format!("roleGroups names {name}, which is not under hosts: add it, or take it out"),
        )),
        None => Ok(()),
    }
}

/// Version 4 has Ansible's hosts and groups, in another layout.
fn inventory(mut document: Tree, source: &Source) -> Result<ansible::Inventory, Error> {
    let mut inventory = ansible::Inventory::default();
    inventory.add_variables("all", &document.take("spec.vars"));
    for (name, variables) in document.take("spec.hosts").entries() {
        inventory
            .add_host("all", &name, &variables)
            .map_err(|problem| source.error(0..0, problem))?;
    }
    for (name, mut group) in document.take("spec.groups").entries() {
        inventory.add_variables(&name, &group.take("vars"));
        for child in group.take("groups").texts() {
            inventory.add_child(&name, &child);
        }
        for host in group.take("hosts").texts() {
            inventory
                .add_host(&name, &host, &Tree::default())
                .map_err(|problem| source.error(0..0, problem))?;
        }
    }
    Ok(inventory)
}
