//! The plans of `apply` and `stage`. Making one does no I/O, so a dry run shows exactly what a real one does.

mod action;
mod extras;
mod head_start;
mod planner;
mod rollout;
mod safeguards;
mod warnings;

pub use action::{Action, Checking, CoreAddon, Moment};
pub use planner::{adopt, apply, stage};
pub use rollout::{is_guarded, old_snapshots};
pub use safeguards::{Safeguard, safeguards};

use serde_json::json;

use crate::{
    render,
    site::Site,
    steps::{Limit, Work},
    survey::Surveyed,
};

pub enum Task<'a> {
    OnHost(&'a Surveyed<'a>, Action<'a>),
    OnCluster(ClusterAction),
}

/// These go through whichever control plane is healthy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClusterAction {
    IssueToken,
    UploadCertificates,
    SetCorefile,
    SpreadDns,
    SetSafeguards,
    AwaitDns,
    ConfigureKubeProxy,
    /// Writes the record by which kbundle manages an adopted cluster.
    RecordAdoption,
    /// Runs after failures and after Ctrl-C too.
    Revoke,
}

/// What decides the steps' effect and does not show in them, for the plan's digest. Passwords and secret values stay out.
pub fn inputs(site: &Site, hosts: &[Surveyed]) -> String {
    let of_host = |host: &Surveyed| {
        let parts: Vec<_> = host
            .parts
            .iter()
            .filter(|part| host.drifted(&part.name).is_some())
            .collect();
        json!([
            parts,
            render::kubeadm::for_validation(site, host.node),
            render::marks::initial_taints(site, host.node)
        ])
    };
    let inventory = site.inventory;
    let hooks = [Moment::BeforeDrain, Moment::AfterReturn].map(|moment| {
        moment
            .hook(&inventory.upgrade)
            .map(|hook| format!("{:?} {}", hook.on, hook.script))
    });
    let hosts: Vec<_> = hosts.iter().map(of_host).collect();
    let values: Vec<_> = site.addons.iter().map(|due| due.values.public()).collect();
    let inputs = json!([
        site.lock.addons,
        site.lock.files,
        site.lock.hooks,
        site.lock.packages,
        values,
        hosts,
        hooks,
        inventory.cluster.corefile,
        inventory.upgrade.keep,
        inventory.cluster.pod_sources,
        site.signers
    ])
    .to_string();
    match site
        .registry_password
        .map(|password| password.expose())
        .filter(|password| !password.is_empty())
    {
        Some(password) => {
            // It stands in a file, as TOML quotes it, and that file in JSON.
            let quoted = json!(toml::Value::from(password).to_string()).to_string();
            inputs
                .replace(&quoted[1..quoted.len() - 1], "")
                .replace(password, "")
        }
        None => inputs,
    }
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        match self {
            Self::OnHost(host, _) => Some(host.node.name.to_string()),
            Self::OnCluster(_) => None,
        }
    }

    fn limit(&self) -> Option<Limit> {
        match self {
            Self::OnHost(_, action) => action.limit(),
            Self::OnCluster(_) => None,
        }
    }

    fn describe(&self) -> (&'static str, String) {
        let (name, title) = match self {
            Self::OnHost(host, action) => return action.describe(host),
            Self::OnCluster(ClusterAction::IssueToken) => {
                ("issue-token", "issue a short-lived join token")
            }
            Self::OnCluster(ClusterAction::UploadCertificates) => {
                ("upload-certs", "upload the certificates, encrypted")
            }
            Self::OnCluster(ClusterAction::SetCorefile) => {
                ("corefile", "replace CoreDNS's configuration")
            }
            Self::OnCluster(ClusterAction::SpreadDns) => {
                ("spread-dns", "spread CoreDNS over the nodes")
            }
            Self::OnCluster(ClusterAction::SetSafeguards) => {
                ("safeguards", "set the cluster's safeguards")
            }
            Self::OnCluster(ClusterAction::AwaitDns) => ("await-dns", "wait for CoreDNS"),
            Self::OnCluster(ClusterAction::ConfigureKubeProxy) => {
                ("kube-proxy", "give kube-proxy the new settings")
            }
            Self::OnCluster(ClusterAction::RecordAdoption) => {
                ("record", "note in the cluster that kbundle manages it")
            }
            Self::OnCluster(ClusterAction::Revoke) => {
                ("revoke", "delete tokens and uploaded certificates")
            }
        };
        (name, title.to_owned())
    }
}
