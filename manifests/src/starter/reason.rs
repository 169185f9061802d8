//! Why a setting of another installer's was not carried over.

use std::fmt;

use serde::Serialize;

use super::{KUBERNETES, tree::Tree};

/// In the order in which they are shown: the gravest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Important,
    Version,
    NoRole,
    Etcd,
    Schedule,
    Addon,
    Secret,
    Value,
    Unknown,
    Off,
}

const SECRETS: [&str; 6] = [
    "pass",
    "passwd",
    "password",
    "pkdata",
    "privatekey",
    "privatekeycontent",
];
/// Words in the names of settings that guard a cluster, place its data, or lead to the site's services.
const GRAVE: [&str; 23] = [
    "admission",
    "audit",
    "auth",
    "cipher",
    "datadir",
    "dataroot",
    "encrypt",
    "eviction",
    "featuregates",
    "httpproxy",
    "httpsproxy",
    "loadbalancer",
    "mirror",
    "networkpolicy",
    "oidc",
    "podsecurity",
    "reserved",
    "seccomp",
    "storagedir",
    "thevault",
    "tls",
    "upstreamdns",
    "webhook",
];
/// Switches that make a cluster safer when they are off.
const RISKS: [&str; 2] = ["anonymousauth", "profiling"];

impl Reason {
    /// For a setting that kbundle has no key for.
    pub(super) fn for_dropping(setting: &Tree) -> Self {
        let name = setting.path.to_lowercase().replace(['_', '-', ' '], "");
        let has = |words: &[&str]| words.iter().any(|it| name.contains(it));
        match setting.switch() {
            _ if SECRETS.iter().any(|it| name.ends_with(it)) => Self::Secret,
            Some(false) if has(&RISKS) || setting.holds_flags() => Self::Important,
            Some(false) => Self::Off,
            _ if has(&GRAVE) => Self::Important,
            _ => Self::Unknown,
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Important => "settings for security, data or the site's services. Set these in hosts.toml before you apply",
            Self::Version => {
                return write!(
                    f,
                    "the Kubernetes version, which is missing or unsupported. kbundle.toml has {KUBERNETES}: change it if you need another"
                );
            }
            Self::NoRole => "hosts that are neither control plane nor worker",
            Self::Etcd => {
                "etcd's place, since kbundle runs it on every control plane and nowhere else"
            }
            Self::Schedule => {
                "control planes that were workers too, since all run pods or none does"
            }
            Self::Addon => "networks and applications: add each as an [[addon]] in kbundle.toml",
            Self::Secret => {
                "passwords and keys: kbundle asks, or reads a variable or a file named under [ssh]"
            }
            Self::Value => "templates, relative paths, and values that kbundle does not accept",
            Self::Unknown => {
                "other settings: [merge] in hosts.toml takes any of kubeadm's or the kubelet's"
            }
            Self::Off => "settings that were off anyway",
        })
    }
}
