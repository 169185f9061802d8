//! A cluster made the way kubeadm's own guide does, with no kbundle involved.

use std::{fs, path::Path};

use serde_json::json;

use crate::{
    BUSYBOX, Host, Upstream, cache,
    lab::COREFILE,
    upstream::{ARCH, CNI_PLUGINS, ETCD, RUNC},
};

pub const INSTALL: &str = include_str!("../fixtures/plain-install.sh");
pub const INIT: &str = include_str!("../fixtures/plain-init.sh");
const DOWNLOADS: &str = "/var/tmp/downloads";

/// Makes `host` the one control plane of a new cluster, with its own address as the endpoint, pods in
/// 10.200.0.0/16 and Services in 10.100.0.0/16. Its own pods are on a bridge; it has no routes to other nodes'.
pub fn plain_kubeadm_cluster(host: &Host, upstream: &Upstream) {
    plain_kubeadm_cluster_at(&host.ip.to_string(), host, upstream);
}

/// The same, with another name or address as the endpoint.
pub fn plain_kubeadm_cluster_at(endpoint: &str, host: &Host, upstream: &Upstream) {
    let (own, given) = (format!("{}:6443", host.ip), format!("{endpoint}:6443"));
    plain_kubeadm_cluster_with(host, upstream, |config| config.replace(&own, &given));
}

/// The same, with kubeadm's configuration as `edit` leaves it.
pub fn plain_kubeadm_cluster_with(
    host: &Host,
    upstream: &Upstream,
    edit: impl FnOnce(String) -> String,
) {
    let config = edit(kubeadm_config(host, upstream));
    install(host, upstream, &config, &format!("{INSTALL}\n{INIT}"));
}

/// Joins `host` to such a cluster as its second node, with routes between the two nodes' pods.
pub fn plain_kubeadm_worker(control_plane: &Host, host: &Host, upstream: &Upstream) {
    let join = control_plane.sh("kubeadm token create --print-join-command");
    host.write(
        "/etc/default/kubelet",
        format!("KUBELET_EXTRA_ARGS=--node-ip={} --max-pods 77\n", host.ip),
    );
    let script = format!(
        "pod_subnet=10.200.1.0/24\n{INSTALL}\n{join} --ignore-preflight-errors SystemVerification"
    );
    install(
        host,
        upstream,
        &kubeadm_config(control_plane, upstream),
        &script,
    );
    host.sh(&format!(
        "ip route add 10.200.0.0/24 via {}",
        control_plane.ip
    ));
    control_plane.sh(&format!("ip route add 10.200.1.0/24 via {}", host.ip));
}

/// Runs `script` on the host, among the downloads that it needs.
fn install(host: &Host, upstream: &Upstream, config: &str, script: &str) {
    let scratch = cache::scratch();
    let downloads = scratch.path();
    download_programs(upstream, downloads);
    fs::write(downloads.join("kubeadm.yaml"), config).unwrap();
    fs::write(downloads.join("Corefile"), COREFILE).unwrap();
    host.upload(downloads, DOWNLOADS);
    let in_downloads = |script: &str| host.sh(&format!("cd {DOWNLOADS}\n{script}"));

    let images = in_downloads(
        "install -t /usr/bin kubeadm kubelet kubectl\nkubeadm config images list --config kubeadm.yaml",
    );
    let layout = downloads.join("images");
    for image in images.lines().chain([BUSYBOX]) {
        upstream.pull(image, &layout);
    }
    host.upload(&layout, &format!("{DOWNLOADS}/images"));

    let pause = images
        .lines()
        .find(|image| image.contains("/pause:"))
        .unwrap();

    in_downloads(&format!("sandbox_image={pause}\n{script}"));
    host.sh(&format!("rm -r {DOWNLOADS}"));
}

impl Host {
    /// Installs and starts containerd as a distribution's package would, with this `config.toml`.
    pub fn install_containerd(&self, config: &str) {
        let scratch = cache::scratch();
        download_programs(&Upstream::start(), scratch.path());
        self.upload(scratch.path(), DOWNLOADS);
        self.write("/etc/containerd/config.toml", config);
        let service = "[Service]\nType=notify\nExecStart=/usr/bin/containerd\nDelegate=yes\nKillMode=process\n";
        self.write(
            "/lib/systemd/system/containerd.service",
            format!("{service}[Install]\nWantedBy=multi-user.target\n"),
        );
        self.sh(&format!(
            "cd {DOWNLOADS}; tar -C /usr -xzf containerd.tgz; install runc /usr/sbin; rm -r {DOWNLOADS}
             systemctl --quiet enable --now containerd"
        ));
    }
}

pub fn download_programs(upstream: &Upstream, directory: &Path) {
    let Upstream {
        kubernetes,
        containerd,
        ..
    } = upstream;
    for program in ["kubeadm", "kubelet", "kubectl"] {
        let url = format!("https://dl.k8s.io/release/v{kubernetes}/bin/linux/{ARCH}/{program}");
        upstream.download(&url, &directory.join(program));
    }
    for (project, version, file, saved_as) in [
        (
            "containerd/containerd",
            &**containerd,
            format!("containerd-{containerd}-linux-{ARCH}.tar.gz"),
            "containerd.tgz",
        ),
        (
            "containernetworking/plugins",
            CNI_PLUGINS,
            format!("cni-plugins-linux-{ARCH}-v{CNI_PLUGINS}.tgz"),
            "cni.tgz",
        ),
        ("opencontainers/runc", RUNC, format!("runc.{ARCH}"), "runc"),
    ] {
        let url = format!("https://github.com/{project}/releases/download/v{version}/{file}");
        upstream.download(&url, &directory.join(saved_as));
    }
}

pub fn kubeadm_config(host: &Host, upstream: &Upstream) -> String {
    let documents = [
        json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "InitConfiguration",
            "localAPIEndpoint": { "advertiseAddress": host.ip },
            "nodeRegistration": { "kubeletExtraArgs": [{ "name": "node-ip", "value": host.ip }] },
        }),
        json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            "kubernetesVersion": format!("v{}", upstream.kubernetes),
            "controlPlaneEndpoint": format!("{}:6443", host.ip),
            "etcd": { "local": { "imageTag": ETCD } },
            "networking": { "podSubnet": "10.200.0.0/16", "serviceSubnet": "10.100.0.0/16" },
        }),
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            // The size of the conntrack table is the machine's to set.
            "conntrack": { "maxPerCore": 0 },
        }),
    ];
    documents
        .map(|document| format!("---\n{document}\n"))
        .concat()
}
