//! kubeadm's phases, by what each needs and what it leaves behind.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_protocol::{Flag, Kubeadm, Mount, StaticPod, paths};
use serde_json::{Value, json};

use crate::{
    File, Host, Release, Result, World, controllers,
    host::{KUBELET, KUBELET_CONFIG, KUBELET_KUBECONFIG},
    store::{SYSTEM, Store, text},
};

const KUBECONFIG: &str = "clusters: [cluster: {}]";
const INIT: [&str; 11] = [
    "preflight",
    "certs",
    "kubeconfig",
    "etcd",
    "control-plane",
    "kubelet-start",
    "wait-control-plane",
    "upload-config",
    "mark-control-plane",
    "bootstrap-token",
    "addon",
];
const JOIN: [&str; 7] = [
    "preflight",
    "control-plane-prepare/download-certs",
    "control-plane-prepare/control-plane",
    "check-etcd",
    "kubelet-start",
    "etcd-join",
    "control-plane-join",
];

/// The documents of a configuration, by kind.
pub fn documents(config: &str) -> BTreeMap<String, Value> {
    let all = config
        .split("---\n")
        .filter_map(|text| serde_json::from_str::<Value>(text).ok());
    all.map(|document| (text(&document["kind"]).to_owned(), document))
        .collect()
}

pub fn manifest(config: &Value, component: &str) -> StaticPod {
    let version = &config["kubernetesVersion"];
    let (settings, tag) = match component {
        "etcd" => (
            &config["etcd"]["local"],
            &config["etcd"]["local"]["imageTag"],
        ),
        "kube-apiserver" => (&config["apiServer"], version),
        "kube-scheduler" => (&config["scheduler"], version),
        _ => (&config["controllerManager"], version),
    };
    let mut pod = StaticPod {
        tuning: Vec::new(),
        image: format!("registry.k8s.io/{component}:{}", text(tag)),
        flags: serde_json::from_value(settings["extraArgs"].clone()).unwrap_or_default(),
        mounts: serde_json::from_value(settings["extraVolumes"].clone()).unwrap_or_default(),
    };
    if let Some(data) = settings["dataDir"].as_str() {
        pod.flags.push(Flag {
            name: "data-dir".into(),
            value: data.into(),
        });
        pod.mounts.push(Mount {
            host_path: data.into(),
            mount_path: data.into(),
            ..Mount::default()
        });
    }
    pod
}

fn config_map(store: &mut Store, name: &str, key: &str, content: &Value) {
    store.put(
        "configmaps",
        SYSTEM,
        name,
        json!({"data": {key: content.to_string()}}),
    );
}

fn workload(app: &str, image: String, host_network: bool) -> Value {
    let spec = json!({"hostNetwork": host_network, "tolerations": [{"operator": "Exists"}], "containers": [{"name": app, "image": image}]});
    json!({"spec": {"template": {"metadata": {"labels": {"k8s-app": app}}, "spec": spec}}})
}

fn ensure(holds: bool, otherwise: &str) -> Result<()> {
    holds.then_some(()).ok_or_else(|| otherwise.to_owned())
}

/// One run of kubeadm on a host.
struct Invocation<'a> {
    world: &'a mut World,
    index: usize,
    documents: BTreeMap<String, Value>,
    /// The one that a joining host trusts.
    ca: Option<String>,
}

impl World {
    /// With `cut`, it ends after that many of its phases, as if it had been killed.
    pub(crate) fn kubeadm(
        &mut self,
        index: usize,
        release: Release,
        call: &Kubeadm,
        cut: Option<usize>,
    ) -> Result<()> {
        let discovery = call
            .discovery
            .as_deref()
            .and_then(|it| serde_json::from_str::<Value>(it).ok());
        let ca = discovery.and_then(|it| {
            BASE64_STANDARD
                .decode(text(
                    &it["clusters"][0]["cluster"]["certificate-authority-data"],
                ))
                .ok()
        });
        let mut run = Invocation {
            world: self,
            index,
            documents: documents(call.config.expose()),
            ca: ca.and_then(|it| String::from_utf8(it).ok()),
        };
        let skipped = call
            .arguments
            .iter()
            .find_map(|it| it.strip_prefix("--skip-phases="))
            .unwrap_or_default();
        let phases = |all: &[&'static str]| {
            let due = Vec::from_iter(all.iter().copied().filter(|phase| {
                skipped
                    .split(',')
                    .all(|it| it != *phase && phase.split('/').next() != Some(it))
            }));
            due[..cut.map_or(due.len(), |cut| cut % (due.len() + 1))].to_vec()
        };
        match &Vec::from_iter(
            call.arguments
                .iter()
                .map(String::as_str)
                .filter(|it| !it.starts_with('-')),
        )[..]
        {
            ["init"] => phases(&INIT)
                .into_iter()
                .try_for_each(|phase| run.init(phase, "all")),
            ["init", "phase", phase, rest @ ..] => run.init(phase, rest.first().unwrap_or(&"all")),
            ["join"] => phases(&JOIN)
                .into_iter()
                .try_for_each(|phase| run.join(phase)),
            ["upgrade", "apply", _] => phases(&["control-plane", "upload-config"])
                .into_iter()
                .try_for_each(|phase| run.upgrade(phase, release)),
            ["upgrade", "node"] => run.upgrade("control-plane", release),
            ["config", "validate"] => Ok(()),
            ["certs", "renew", "all"] => {
                run.host().expired.files = false;
                Ok(())
            }
            other => panic!("the simulated kubeadm has no {other:?}"),
        }
    }
}

impl Invocation<'_> {
    fn host(&mut self) -> &mut Host {
        self.world.is_settled = false;
        &mut self.world.hosts[self.index]
    }

    fn document(&self, kind: &str) -> Value {
        self.documents.get(kind).cloned().unwrap_or_default()
    }

    /// The cluster behind the API's name.
    fn cluster(&mut self) -> Result<usize> {
        self.world.settle();
        let ca = self
            .ca
            .as_deref()
            .or(self.world.hosts[self.index].text(paths::CLUSTER_CA));
        let server = self
            .world
            .api_server_for(self.index, ca.unwrap_or_default());
        Ok(server
            .and_then(|server| self.world.served_by(server))
            .ok_or("no API server answers")?)
    }

    fn store(&mut self) -> Result<&mut Store> {
        let cluster = self.cluster()?;
        self.world.is_settled = false;
        Ok(&mut self.world.clusters[cluster].store)
    }

    fn stored_config(&mut self) -> Result<Value> {
        let map = self
            .store()?
            .get("configmaps", SYSTEM, "kubeadm-config")
            .ok_or("the cluster has no kubeadm-config")?;
        yaml_serde::from_str(text(&map["data"]["ClusterConfiguration"]))
            .map_err(|error| error.to_string())
    }

    fn write_manifests(&mut self, config: &Value, chosen: impl Fn(&str) -> bool) {
        for component in paths::COMPONENTS.into_iter().filter(|it| chosen(it)) {
            self.host().files.insert(
                paths::manifest(component).into(),
                File::Pod(manifest(config, component)),
            );
            if component == "kube-apiserver" {
                let host = self.host();
                host.bound_ip = host.ip;
                host.read_keys();
            }
        }
    }

    fn start_kubelet(&mut self) {
        self.host().write(KUBELET_CONFIG, "");
        self.host().restart(KUBELET);
    }

    fn mark_control_plane(&mut self) -> Result<()> {
        let name = self.host().name.clone();
        let config = self
            .documents
            .values()
            .find(|it| it["nodeRegistration"].is_object());
        let taints = config.map(|it| it["nodeRegistration"]["taints"].clone());
        let store = self.store()?;
        ensure(
            store.get("nodes", "", &name).is_some(),
            "the Node has not registered",
        )?;
        let labels = json!({"node-role.kubernetes.io/control-plane": ""});
        store.put(
            "nodes",
            "",
            &name,
            json!({"metadata": {"labels": labels}, "spec": {"taints": taints}}),
        );
        Ok(())
    }

    fn init(&mut self, phase: &str, part: &str) -> Result<()> {
        let config = self.document("ClusterConfiguration");
        match phase {
            "preflight" => ensure(
                self.host().components().next().is_none(),
                "a manifest exists",
            )?,
            "certs" => {
                let serial = self.world.unique();
                for path in paths::pki_files() {
                    let file = File::Text(format!("-----BEGIN-----{serial} {path}-----END-----"));
                    self.host().files.entry(path.into()).or_insert(file);
                }
            }
            "kubeconfig" => [paths::ADMIN_KUBECONFIG, KUBELET_KUBECONFIG]
                .into_iter()
                .for_each(|path| self.host().write(path, KUBECONFIG)),
            "etcd" => self.write_manifests(&config, |it| it == "etcd"),
            "control-plane" => self.write_manifests(&config, |it| {
                it != "etcd" && (part == "all" || it.ends_with(part))
            }),
            "kubelet-start" => self.start_kubelet(),
            "wait-control-plane" => _ = self.cluster()?,
            "upload-config" => {
                let kubelet = self.document("KubeletConfiguration");
                config_map(
                    self.store()?,
                    "kubeadm-config",
                    "ClusterConfiguration",
                    &config,
                );
                config_map(self.store()?, "kubelet-config", "kubelet", &kubelet);
            }
            "upload-certs" => {
                let host = self.host();
                let files = Value::from_iter(
                    paths::pki_files()
                        .map(|path| (path.clone(), host.text(path).map(str::to_owned))),
                );
                self.store()?
                    .put("secrets", SYSTEM, "kubeadm-certs", json!({"files": files}));
            }
            "mark-control-plane" => self.mark_control_plane()?,
            "bootstrap-token" => {
                let info = json!({"clusters": [{"cluster": {"server": format!("https://{}", text(&config["controlPlaneEndpoint"]))}}]});
                self.store()?.put(
                    "configmaps",
                    "kube-public",
                    "cluster-info",
                    json!({"data": {"kubeconfig": info.to_string()}}),
                );
            }
            "addon" => {
                let proxy = self.document("KubeProxyConfiguration");
                let store = self.store()?;
                if part != "coredns" {
                    config_map(store, "kube-proxy", "config.conf", &proxy);
                    let image = format!(
                        "registry.k8s.io/kube-proxy:{}",
                        text(&config["kubernetesVersion"])
                    );
                    store.put(
                        "daemonsets",
                        SYSTEM,
                        "kube-proxy",
                        workload("kube-proxy", image, true),
                    );
                }
                if part != "kube-proxy" {
                    store.put(
                        "configmaps",
                        SYSTEM,
                        "coredns",
                        json!({"data": {"Corefile": ".:53 {\n}\n"}}),
                    );
                    let mut dns = workload(
                        "kube-dns",
                        "registry.k8s.io/coredns/coredns:v1.12.0".into(),
                        false,
                    );
                    dns["spec"]["replicas"] = 2.into();
                    store.put("deployments", SYSTEM, "coredns", dns);
                }
            }
            other => panic!("the simulated kubeadm init has no phase {other}"),
        }
        Ok(())
    }

    fn join(&mut self, phase: &str) -> Result<()> {
        let (join, index) = (self.document("JoinConfiguration"), self.index);
        let (name, ip) = (self.host().name.clone(), self.host().ip);
        let cluster = self.cluster()?;
        match phase {
            "preflight" => ensure(
                !self.host().has(KUBELET_KUBECONFIG) && !self.host().has(paths::CLUSTER_CA),
                "its files exist",
            )?,
            "kubelet-start" => {
                let token = format!(
                    "bootstrap-token-{:.6}",
                    text(&join["discovery"]["tlsBootstrapToken"])
                );
                let store = self.store()?;
                ensure(
                    store.get("secrets", SYSTEM, &token).is_some(),
                    "the token is not valid",
                )?;
                ensure(
                    !store
                        .get("nodes", "", &name)
                        .is_some_and(controllers::is_ready),
                    "a Ready Node has this name",
                )?;
                let ca = self.ca.clone().unwrap_or_default();
                self.host().write(paths::CLUSTER_CA, ca);
                self.host().write(KUBELET_KUBECONFIG, "");
                self.start_kubelet();
            }
            _ if join["controlPlane"].is_null() => {}
            "control-plane-prepare/download-certs" => {
                let upload = self
                    .store()?
                    .get("secrets", SYSTEM, "kubeadm-certs")
                    .cloned()
                    .ok_or("no certificates are uploaded")?;
                for (path, content) in upload["files"].as_object().into_iter().flatten() {
                    self.host().write(path, text(content));
                }
            }
            "control-plane-prepare/control-plane" => {
                let config = self.stored_config()?;
                self.host().write(paths::ADMIN_KUBECONFIG, KUBECONFIG);
                self.write_manifests(&config, |it| it != "etcd");
            }
            "check-etcd" => {
                let (running, all) = (
                    self.world.running_members(cluster).count(),
                    self.world.clusters[cluster].members.len(),
                );
                ensure(running == all, "etcd is not healthy")?;
            }
            "etcd-join" => {
                let config = self.stored_config()?;
                if self.world.clusters[cluster]
                    .members
                    .iter()
                    .all(|member| member.ip != ip)
                {
                    ensure(
                        self.host().etcd.is_none(),
                        "its etcd has another member's data",
                    )?;
                    self.world.enrol(index, cluster);
                }
                self.write_manifests(&config, |it| it == "etcd");
            }
            "control-plane-join" => self.mark_control_plane()?,
            other => panic!("the simulated kubeadm join has no phase {other}"),
        }
        Ok(())
    }

    fn upgrade(&mut self, phase: &str, release: Release) -> Result<()> {
        let mut config = self.stored_config()?;
        config["kubernetesVersion"] = format!("v{}", release.kubernetes()).into();
        if phase == "upload-config" {
            config_map(
                self.store()?,
                "kubeadm-config",
                "ClusterConfiguration",
                &config,
            );
        } else if self.host().pod("kube-apiserver").is_some() {
            self.world.note_etcd_restart(self.index);
            self.write_manifests(&config, |_| true);
            self.cluster()?;
        }
        Ok(())
    }
}
