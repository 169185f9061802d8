//! The inventory's say in kubeadm's and kube-proxy's configuration, apart from what others have put there.
//!
//! The cluster's record keeps the overlay that is in force. A change is the difference between two overlays,
//! so neither kubeadm's defaults nor an adopted cluster's own settings ever look like one.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use kbundle_bundles::Digest;
use kbundle_manifests::inventory::{Component, Flags};
use kbundle_protocol::paths;
use serde_json::{Value, json};

use super::{cis, merge::merged};
use crate::{kube::Overlay, model::DesiredState};

/// A stopping API server fails its health check first, so that the VIP turns away before connections are refused.
const GENTLE_STOP: [(&str, &str); 2] = [
    ("shutdown-delay-duration", "3s"),
    ("shutdown-watch-termination-grace-period", "2s"),
];

/// An API server first compacts etcd after two intervals, so one that restarts every few minutes would let it grow for ever.
const EARLY_COMPACTION: [(&str, &str); 1] = [("etcd-compaction-interval", "30s")];

const ENCRYPTION: [(&str, &str); 1] = [("encryption-provider-config", paths::ENCRYPTION_CONFIG)];

/// What stays as the cluster was created, as JSON pointers into kubeadm's configuration.
const FIXED: [&str; 14] = [
    "/certificatesDir",
    "/clusterName",
    "/controlPlaneEndpoint",
    "/dns/imageRepository",
    "/encryptionAlgorithm",
    "/etcd/external",
    "/etcd/local/dataDir",
    "/etcd/local/imageRepository",
    "/etcd/local/imageTag",
    "/imageRepository",
    "/kubernetesVersion",
    "/networking/dnsDomain",
    "/networking/podSubnet",
    "/networking/serviceSubnet",
];

/// What a setting can touch on a control plane.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Aspect {
    EtcdCertificates,
    Etcd,
    ApiCertificate,
    ApiServer,
    ControllerManager,
    Scheduler,
}

impl Aspect {
    /// The certificates that it stands for: each one's path without its ending, and its name to kubeadm.
    pub fn certificates(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::ApiCertificate => &[("/etc/kubernetes/pki/apiserver", "apiserver")],
            Self::EtcdCertificates => &[
                ("/etc/kubernetes/pki/etcd/server", "etcd-server"),
                ("/etc/kubernetes/pki/etcd/peer", "etcd-peer"),
            ],
            Self::Etcd | Self::ApiServer | Self::ControllerManager | Self::Scheduler => &[],
        }
    }
}

impl Overlay {
    pub fn wanted(desired: &DesiredState) -> Self {
        let (wanted, settings) = (&desired.inventory.cluster, &desired.settings);
        // In a cluster that kbundle did not create, only the inventory's own words count.
        let created = settings.is_created();
        let is_hardened = created && cis::is_on(desired);
        let hardened = |flags: &'static [(&str, &str)]| if is_hardened { flags } else { &[] };
        let vip = settings.record.vip.iter().map(ToString::to_string);
        let own_sans = vip
            .chain(["localhost", "127.0.0.1"].map(str::to_owned))
            .filter(|_| created);
        let sans: Vec<_> = own_sans
            .chain(wanted.cert_sans.iter().map(ToString::to_string))
            .chain(wanted.floating_ip.map(|it| it.to_string()))
            .chain(settings.added_endpoint(wanted).map(|it| it.host.clone()))
            .collect();
        let own_files = [
            (cis::AUDIT_POLICY, is_hardened),
            (paths::ENCRYPTION_CONFIG, settings.has_encryption_key()),
        ];
        let profile_files = own_files
            .into_iter()
            .filter_map(|(path, is_used)| is_used.then_some(path));
        let life = wanted
            .merge
            .cluster
            .get("certificateValidityPeriod")
            .and_then(|it| humantime::parse_duration(it.as_str()?).ok());
        let restarts_often = life.is_some_and(|it| it < std::time::Duration::from_mins(30));
        let defaults = [
            if restarts_often {
                &EARLY_COMPACTION[..]
            } else {
                &[]
            },
            if created { &GENTLE_STOP[..] } else { &[] },
            hardened(&cis::API_SERVER),
            if settings.has_encryption_key() {
                &ENCRYPTION
            } else {
                &[]
            },
        ]
        .concat();

        let mut api_server = component(&wanted.api_server, &defaults, profile_files);
        api_server["certSANs"] = json!(sans);
        let cluster = json!({
            "apiServer": api_server,
            "controllerManager": component(&wanted.controller_manager, hardened(&cis::CONTROLLER_MANAGER), []),
            "scheduler": component(&wanted.scheduler, hardened(&cis::SCHEDULER), []),
            "etcd": {"local": {"extraArgs": arguments(&[], &wanted.etcd.args)}},
        });
        Self {
            cluster: pruned(merged(cluster, [&wanted.merge.cluster])),
            kube_proxy: pruned(json!(wanted.merge.kube_proxy)),
        }
    }

    /// The fixed settings that this overlay gives otherwise than both `applied` and the cluster.
    pub fn contradictions(&self, applied: &Self, live: &Value) -> Vec<String> {
        let differs = |pointer: &&str| {
            let wanted = self.cluster.pointer(pointer);
            wanted.is_some()
                && wanted != applied.cluster.pointer(pointer)
                && wanted != live.pointer(pointer)
        };
        FIXED
            .into_iter()
            .filter(differs)
            .map(|pointer| pointer[1..].replace('/', "."))
            .collect()
    }

    /// kubeadm's configuration, with this overlay in place of `applied`.
    pub fn onto(&self, applied: &Self, live: &Value) -> Value {
        let movable = |overlay: &Self| {
            let mut cluster = overlay.cluster.clone();
            for pointer in FIXED {
                cluster.pointer_mut(pointer).map(Value::take);
            }
            pruned(cluster)
        };
        rebased(live, &movable(applied), &movable(self))
    }

    /// What a control plane notes once it runs with this overlay.
    pub fn digests(&self, desired: &DesiredState) -> BTreeMap<String, Digest> {
        let inventory = &desired.inventory.cluster;
        let without = |section: &Value, keys: &[&str]| {
            let mut section = section.as_object().cloned().unwrap_or_default();
            section.retain(|key, _| !keys.contains(&&**key));
            section
        };
        let component = |name: &str, listed: &Component| {
            let volumes = self.cluster[name]["extraVolumes"]
                .as_array()
                .into_iter()
                .flatten();
            let mounted = volumes.filter_map(|volume| {
                listed
                    .files
                    .iter()
                    .find(|file| volume["hostPath"] == file.to.as_str())
            });
            let files: Vec<_> = mounted.map(|file| Digest::of(&file.text)).collect();
            json!([
                without(&self.cluster[name], &["certSANs"]),
                files,
                self.cluster["featureGates"]
            ])
        };
        let etcd = &self.cluster["etcd"]["local"];
        let content = |aspect| match aspect {
            Aspect::EtcdCertificates => json!([etcd["serverCertSANs"], etcd["peerCertSANs"]]),
            Aspect::Etcd => json!([etcd["extraArgs"], etcd["extraEnvs"]]),
            Aspect::ApiCertificate => self.cluster["apiServer"]["certSANs"].clone(),
            Aspect::ApiServer => component("apiServer", &inventory.api_server),
            Aspect::ControllerManager => {
                component("controllerManager", &inventory.controller_manager)
            }
            Aspect::Scheduler => component("scheduler", &inventory.scheduler),
        };
        Aspect::ALL
            .into_iter()
            .map(|aspect| {
                (
                    aspect.name().to_owned(),
                    Digest::of(content(aspect).to_string()),
                )
            })
            .collect()
    }
}

impl Aspect {
    /// Its component, if that works on only one control plane at a time.
    pub fn electing(self) -> Option<&'static str> {
        self.component()
            .filter(|_| matches!(self, Self::ControllerManager | Self::Scheduler))
    }

    /// In the order in which they are changed.
    pub const ALL: [Self; 6] = [
        Self::EtcdCertificates,
        Self::Etcd,
        Self::ApiCertificate,
        Self::ApiServer,
        Self::ControllerManager,
        Self::Scheduler,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::EtcdCertificates => "etcd-certificates",
            Self::Etcd => "etcd",
            Self::ApiCertificate => "kube-apiserver-certificate",
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
        }
    }

    /// The static pod that restarts. Certificates are read again without that.
    pub fn component(self) -> Option<&'static str> {
        (!matches!(self, Self::EtcdCertificates | Self::ApiCertificate)).then(|| self.name())
    }
}

fn arguments<'a>(defaults: &[(&'a str, &'a str)], given: &'a Flags) -> Vec<Value> {
    let given = given.iter().map(|(flag, value)| (flag.as_str(), &*value.0));
    let flags: BTreeMap<_, _> = defaults.iter().copied().chain(given).collect();
    flags
        .into_iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect()
}

fn component<'a>(
    wanted: &'a Component,
    defaults: &[(&'a str, &'a str)],
    files: impl IntoIterator<Item = &'a str>,
) -> Value {
    let arguments = arguments(defaults, &wanted.args);
    let files = files
        .into_iter()
        .chain(wanted.files.iter().map(|file| file.to.as_str()))
        .map(|path| (path, "File"));
    // A log written inside the container would be lost with it.
    let log = arguments
        .iter()
        .find(|argument| argument["name"] == "audit-log-path");
    let log = log
        .and_then(|log| log["value"].as_str())
        .filter(|path| path.starts_with('/'));
    let logs = log
        .and_then(|log| Path::new(log).parent()?.to_str())
        .map(|path| (path, "DirectoryOrCreate"));
    let mut mounts: BTreeMap<&str, _> = files.collect();
    mounts.extend(logs);
    let volume = |(number, (path, kind)): (usize, (&str, &str))| json!({"name": format!("kbundle-{number}"), "hostPath": path, "mountPath": path, "readOnly": kind == "File", "pathType": kind});
    let volumes: Vec<_> = mounts.into_iter().enumerate().map(volume).collect();
    json!({"extraArgs": arguments, "extraVolumes": volumes})
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null(),
    }
}

/// Without empty lists and tables, so that overlays that say the same are equal.
fn pruned(mut value: Value) -> Value {
    if let Some(fields) = value.as_object_mut() {
        fields
            .values_mut()
            .for_each(|field| *field = pruned(field.take()));
        fields.retain(|_, field| !field.is_null());
    }
    if is_blank(&value) { Value::Null } else { value }
}

/// `live`, changed as `old` was to become `new`. List items that have a name are told apart by it.
pub fn rebased(live: &Value, old: &Value, new: &Value) -> Value {
    let shape = if new.is_null() { old } else { new };
    if old == new {
        live.clone()
    } else if shape.is_object() {
        let mut fields = live.as_object().cloned().unwrap_or_default();
        let keys: BTreeSet<_> = [old, new]
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|it| it.keys())
            .collect();
        for key in keys {
            match rebased(&live[key], &old[key], &new[key]) {
                Value::Null => fields.remove(key),
                value => fields.insert(key.clone(), value),
            };
        }
        fields.into()
    } else if shape.is_array() {
        let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let identity = |item: &Value| item.get("name").unwrap_or(item).clone();
        let ours: Vec<_> = items(old).iter().chain(&items(new)).map(identity).collect();
        let theirs = items(live)
            .into_iter()
            .filter(|item| !ours.contains(&identity(item)));
        pruned(theirs.chain(items(new)).collect())
    } else {
        new.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overlay(cluster: Value) -> Overlay {
        Overlay {
            cluster,
            kube_proxy: Value::Null,
        }
    }

    #[test]
    fn a_change_leaves_what_others_have_set() {
        let argument = |name: &str, value: &str| json!({"name": name, "value": value});
        let live = json!({"apiServer": {"certSANs": ["theirs", "old"], "extraArgs": [argument("a", "1"), argument("b", "1"), argument("c", "1")]}, "dns": {}});
        let old =
            overlay(json!({"apiServer": {"certSANs": ["old"], "extraArgs": [argument("b", "1")]}}));
        let new = overlay(
            json!({"apiServer": {"extraArgs": [argument("c", "2")]}, "featureGates": {"X": true}}),
        );
        let expected = json!({"apiServer": {"certSANs": ["theirs"], "extraArgs": [argument("a", "1"), argument("c", "2")]}, "dns": {}, "featureGates": {"X": true}});
        assert_eq!(new.onto(&old, &live), expected);
        assert_eq!(new.onto(&old, &expected), expected);
    }

    #[test]
    fn a_fixed_setting_is_neither_dropped_nor_changed() {
        let live = json!({"imageRepository": "one"});
        let (old, new) = (
            overlay(live.clone()),
            overlay(json!({"imageRepository": "two"})),
        );
        assert_eq!(Overlay::default().onto(&old, &live), live);
        assert_eq!(Overlay::default().contradictions(&old, &live), [""; 0]);
        assert_eq!(new.contradictions(&old, &live), ["imageRepository"]);
    }
}
