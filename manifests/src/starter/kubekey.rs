//! KubeKey's configuration: the `Cluster` of versions 1 to 3, or the `Inventory` of version 4.

use std::collections::BTreeMap;

use super::{
    ansible,
    audit::Audit,
    draft::{Draft, Roles, Settings, too_many_hosts},
    kubespray,
    patterns::expand,
    reason::Reason,
    tree::Tree,
};
use crate::{Error, Source, inventory::API_PORT, limits::HOSTS, yaml::Budget};

pub const GROUP: &str = "kubekey.kubesphere.io";

pub fn convert(documents: Vec<Tree>, source: &Source) -> Result<Draft, Error> {
    let (mut draft, mut config, mut others) = (None, None, Vec::new());
    let mut needs_config = false;
    for mut document in documents.into_iter().filter(|it| !it.is_empty()) {
        match document.take_kind().as_str() {
            "Cluster" if draft.is_none() => draft = Some(cluster(document, source)?),
            "Inventory" if draft.is_none() => {
                draft = Some(kubespray::convert(inventory(document, source)?, source)?);
                needs_config = true;
            }
            "Config" if config.is_none() => config = Some(document),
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
    if needs_config && config.is_none() {
        config = config_beside(source, &mut draft);
    }
    config.into_iter().for_each(|it| settings(&mut draft, it));
    Ok(draft)
}

/// Version 4 keeps its settings in `config.yaml`, or in `config-VERSION.yaml` as `kk create config` names it.
fn config_beside(source: &Source, draft: &mut Draft) -> Option<Tree> {
    let entries = std::fs::read_dir(source.resolve(".")).into_iter().flatten();
    let names = entries.filter_map(|it| it.ok()?.file_name().into_string().ok());
    let names = names
        .filter(|it| it.starts_with("config") && (it.ends_with(".yaml") || it.ends_with(".yml")));
    let (mut configs, mut budget) = (BTreeMap::new(), Budget::default());
    for name in names {
        match Source::read(&source.resolve(&name)).and_then(|it| Tree::documents(&it, &mut budget))
        {
            Ok(documents) => {
                let mut own = documents.into_iter().filter(|it| it.api_group() == GROUP);
                let config = own.find_map(|mut it| (it.take_kind() == "Config").then_some(it));
                configs.extend(config.map(|it| (name, it)));
            }
            Err(error) => draft.leave(Reason::Important, error.to_string()),
        }
    }
    let config = match configs.len() {
        1 => configs.pop_first().map(|(_, it)| it),
        _ => configs.remove("config.yaml"),
    };
    if config.is_none() && configs.is_empty() {
        draft.leave(
            Reason::Important,
            "KubeKey's Config: to have it read, put it beside the inventory as config.yaml",
        );
    }
    for name in configs.keys().filter(|_| config.is_none()) {
        draft.leave(
            Reason::Important,
            format!("{name}: to have it read, name it config.yaml"),
        );
    }
    config
}

/// What a `Config` of version 4 says. It outranks the inventory's variables.
fn settings(draft: &mut Draft, mut config: Tree) {
    let mut spec = config.take("spec");
    draft.set_kubernetes(spec.take_any(&["kubernetes.kube_version", "kube_version"]));
    for (key, from) in [
        ("pod-cidr", "cni.pod_cidr"),
        ("service-cidr", "cni.service_cidr"),
        ("etcd.data-dir", "etcd.env.data_dir"),
    ] {
        draft.set_cluster(key, spec.take(from));
    }
    // An address was KubeKey's own virtual one, or a balancer's. Only the operator knows which.
    let host = spec.take("kubernetes.control_plane_endpoint.host");
    match host
        .text()
        .is_some_and(|it| it.parse::<std::net::IpAddr>().is_ok())
    {
        true => draft.leave(
            Reason::Important,
            format!("{}: set it as `floating-ip` or `endpoint`", host.path),
        ),
        false => draft.set_cluster("api-name", host),
    }
    draft.set_all_hosts("dirs.containerd", spec.take("cri.containerd.data_root"));
    kubespray::network(draft, spec.take("cni.type"));
    draft.leave_rest(&spec);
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
        ("etcd.data-dir", "etcd.dataDir"),
    ] {
        draft.set_cluster(key, spec.take(from));
    }
    let audit = spec.take("kubernetes.audit.enabled");
    match audit.switch() {
        Some(true) => Audit::default().carry_over(&mut draft),
        _ => draft.leave_rest(&audit),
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
    draft.set_all_hosts("kubelet-args.max-pods", spec.take("kubernetes.maxPods"));
    draft.set_all_hosts("dirs.containerd", spec.take("registry.containerdDataDir"));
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
            sans = kubespray::with_item(sans, name);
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
    let mut members = BTreeMap::<String, Vec<&str>>::new();
    let mut mentions = 0;
    for (role, names) in spec.take("roleGroups").entries() {
        let known = ["master", "control-plane", "worker", "etcd"]
            .into_iter()
            .find(|&it| it == role);
        if known.is_none() {
            draft.leave_rest(&names);
        }
        for pattern in names.texts() {
            for name in expand(&pattern).map_err(|problem| source.error(0..0, problem))? {
                mentions += 1;
                if mentions > 5 * HOSTS {
                    return Err(source.error(0..0, too_many_hosts()));
                }
                members.entry(name).or_default().extend(known);
            }
        }
    }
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
        let is = |role: &str| its_roles.contains(&role);
        let roles = Roles {
            control_plane: is("master") || is("control-plane"),
            worker: is("worker"),
            etcd: Some(is("etcd")),
        };
        for (key, from) in [
            ("name", name),
            ("node-ip", internal),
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
