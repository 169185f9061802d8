//! sealos's Clusterfile: a `Cluster`, and perhaps kubeadm's own documents after it.

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use super::{
    audit::Audit,
    draft::{Draft, Roles, Settings},
    reason::Reason,
    tree::Tree,
};
use crate::{Error, Source, inventory::Role, limits::RANGE};

pub const GROUP: &str = "apps.sealos.io";
const KUBERNETES_IMAGES: [&str; 3] = ["kubernetes", "kubernetes-crio", "kubernetes-docker"];

pub fn convert(documents: Vec<Tree>, source: &Source) -> Result<Draft, Error> {
    let mut draft = Draft::default();
    for mut document in documents.into_iter().filter(|it| !it.is_empty()) {
        match document.take_kind().as_str() {
            "Cluster" => cluster(&mut draft, &mut document, source)?,
            "ClusterConfiguration" => {
                document.path = "ClusterConfiguration".to_owned();
                for (key, from) in [
                    ("name", "clusterName"),
                    ("pod-cidr", "networking.podSubnet"),
                    ("service-cidr", "networking.serviceSubnet"),
                    ("dns-domain", "networking.dnsDomain"),
                    ("cert-sans", "apiServer.certSANs"),
                    ("etcd.data-dir", "etcd.local.dataDir"),
                ] {
                    draft.set_cluster(key, document.take(from));
                }
                draft.set_kubernetes(document.take("kubernetesVersion"));
                audit(&mut draft, &mut document);
            }
            "KubeProxyConfiguration" => {
                document.path = "KubeProxyConfiguration".to_owned();
                draft.set_cluster("kube-proxy", document.take("mode"));
            }
            kind => {
                draft.leave(Reason::Unknown, format!("the {kind} document"));
                continue;
            }
        }
        draft.leave_rest(&document);
    }
    draft.finish(source)
}

fn cluster(draft: &mut Draft, document: &mut Tree, source: &Source) -> Result<(), Error> {
    // The name is of sealos's own directory: the cluster's is in kubeadm's document.
    document.take_any(&["metadata", "status"]);
    for image in document.take("spec.image").items() {
        let name = image.text().unwrap_or_default();
        match name.rsplit('/').next().and_then(|it| it.split_once(':')) {
            Some((repository, tag)) if KUBERNETES_IMAGES.contains(&repository) => {
                draft.set_kubernetes(image.with(tag.split('-').next().unwrap_or(tag)));
            }
            Some(("helm", _)) => {}
            _ => draft.leave(Reason::Addon, name),
        }
    }
    let mut shared = Settings::from([("ssh.user", "root".into())]);
    login(draft, &mut shared, document.take("spec.ssh"));
    for mut entry in document.take("spec.hosts").items() {
        let mut host = shared.clone();
        login(draft, &mut host, entry.take("ssh"));
        draft.set_host(&mut host, "labels", entry.take("labels"));
        let mut roles = Roles {
            control_plane: false,
            worker: false,
            etcd: None,
        };
        for role in entry.take("roles").texts() {
            match (Role::try_from(role.clone()), role.parse()) {
                (Ok(Role::ControlPlane), _) => roles.control_plane = true,
                (Ok(Role::Worker), _) => roles.worker = true,
                (_, Ok(platform)) => drop(draft.platforms.insert(platform)),
                _ => draft.leave(Reason::Unknown, format!("the role {role}")),
            }
        }
        for address in entry.take("ips").texts().into_iter().flat_map(addresses) {
            draft.add_host(host.clone(), Some(&address), roles, source)?;
        }
        draft.leave_rest(&entry);
    }
    Ok(())
}

fn audit(draft: &mut Draft, configuration: &mut Tree) {
    let mut flags = configuration.take("apiServer.extraArgs").into_flags();
    let mut flag = |name: &str| flags.take(&format!("audit-{name}"));
    let (inside, policy) = (flag("log-path"), flag("policy-file"));
    let retention = ["log-maxage", "log-maxbackup", "log-maxsize"].map(flag);
    draft.leave_rest(&flags);
    if retention
        .iter()
        .chain([&inside, &policy])
        .all(Tree::is_empty)
    {
        return;
    }
    let volumes = configuration.clone().take("apiServer.extraVolumes").items();
    let path = match inside.text().and_then(|it| on_host(&it, volumes)) {
        Some(path) => inside.with(path),
        None => {
            draft.leave_rest(&inside);
            Tree::default()
        }
    };
    let rules = Tree::default();
    Audit {
        path,
        retention,
        rules,
    }
    .carry_over(draft);
}

/// Where a file of the API server's container lies. sealos mounts `/var/log/kubernetes` by itself.
fn on_host(inside: &str, volumes: Vec<Tree>) -> Option<String> {
    let through = |mut volume: Tree| {
        let rest = Path::new(inside)
            .strip_prefix(volume.take("mountPath").text()?)
            .ok()?;
        let path: PathBuf = Path::new(&volume.take("hostPath").text()?)
            .join(rest)
            .components()
            .collect();
        path.into_os_string().into_string().ok()
    };
    let is_same = inside == "-" || inside.starts_with("/var/log/kubernetes/");
    volumes
        .into_iter()
        .find_map(through)
        .or(is_same.then(|| inside.to_owned()))
}

fn login(draft: &mut Draft, host: &mut Settings, mut ssh: Tree) {
    for (key, from) in [
        ("ssh.user", "user"),
        ("ssh.port", "port"),
        ("ssh.key", "pk"),
    ] {
        draft.set_host(host, key, ssh.take(from));
    }
    draft.leave_rest(&ssh);
}

/// `10.0.0.2-10.0.0.9` stands for each address from the one to the other.
fn addresses(text: String) -> Vec<String> {
    let ends = text
        .split_once('-')
        .and_then(|(first, last)| Some((first.parse().ok()?, last.parse().ok()?)));
    let range: Vec<Ipv4Addr> = ends
        .into_iter()
        .flat_map(|(first, last): (Ipv4Addr, _)| first..=last)
        .take(RANGE + 1)
        .collect();
    match range.len() {
        length if (1..=RANGE).contains(&length) => range.iter().map(Ipv4Addr::to_string).collect(),
        _ => vec![text],
    }
}
