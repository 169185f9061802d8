//! Decides whose certificates are renewed, and in what order.

use kbundle_manifests::Check;
use kbundle_protocol::{CertificateUse, Pending};

use super::graph::{Limit, Plan, Work};
use crate::{
    kube::ApiEndpoint,
    model::{HostHealth, ObservedHost, State},
    problem::Problem,
};

pub const RENEW: &str = "run `kbundle certs --renew`";

/// The problem of a host on which a renewal was cut off.
pub fn unfinished(host: &ObservedHost) -> Option<Problem> {
    let cause = "a renewal of certificates has not finished";
    host.facts
        .renewal
        .map(|_| Problem::new(Check::Renewal, cause, RENEW))
}

/// A node whose certificates are to be renewed.
pub struct Target<'a> {
    pub health: &'a HostHealth<'a>,
    pub pending: Pending,
    /// Its API server is ready.
    pub serves: bool,
}

impl Target<'_> {
    pub fn kubelet_has_lapsed(&self) -> bool {
        let mut certificates = self.health.certificates.iter();
        certificates.any(|it| it.purpose == CertificateUse::KubeletClient && it.has_lapsed())
    }

    /// Nothing starts on it until `readdress` has moved it.
    fn is_stranded(&self) -> bool {
        let host = self.health.host;
        host.former_ips().iter().any(|&ip| !host.has_address(ip))
    }

    pub fn renews_serving(&self) -> bool {
        self.health.certificates.iter().any(|it| it.is_kubelets_own)
    }
}

pub enum Task<'a> {
    /// On every host before any is changed, so that a later run knows which are left.
    Note,
    /// Behind a gate: these API servers must be ready.
    Renew(&'a Target<'a>, Vec<ApiEndpoint>),
    Restart(&'a Target<'a>),
    Kubelet(&'a Target<'a>),
    Revoke,
    /// Takes the notes away, once every host is done.
    Finish,
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        match self {
            Self::Renew(target, _) | Self::Restart(target) | Self::Kubelet(target) => {
                Some(target.health.name.clone())
            }
            Self::Note | Self::Revoke | Self::Finish => None,
        }
    }

    fn limit(&self) -> Option<Limit> {
        matches!(self, Self::Kubelet(target) if target.kubelet_has_lapsed()).then_some(Limit::Join)
    }
}

/// Every selected node, with what a renewal that was cut off has left to do there, or more if that cannot wait.
pub fn targets<'a>(hosts: &'a [HostHealth<'a>], ready: &[ApiEndpoint]) -> Vec<Target<'a>> {
    let target = |health: &'a HostHealth<'a>| {
        let noted = health.host.facts.renewal;
        let is_due = |purpose| {
            let mut certificates = health.certificates.iter();
            noted.is_none()
                || certificates.any(|it| it.purpose == purpose && it.state != State::Valid)
        };
        let pending = match noted {
            _ if health.endpoint().is_some() && is_due(CertificateUse::ControlPlane) => {
                Pending::ControlPlane
            }
            Some(Pending::Others)
                if is_due(CertificateUse::KubeletClient)
                    || is_due(CertificateUse::KubeletServing) =>
            {
                Pending::Kubelet
            }
            noted => noted.unwrap_or(Pending::Kubelet),
        };
        let serves = ready.iter().any(|endpoint| endpoint.host == health.host.id);
        Target {
            health,
            pending,
            serves,
        }
    };
    let members = hosts
        .iter()
        .filter(|health| health.host.selected && health.host.has_joined());
    members.map(target).collect()
}

pub fn blockers(target: &Target) -> Vec<Problem> {
    let Target {
        health, pending, ..
    } = target;
    let signs = *pending == Pending::ControlPlane;
    let mut found = Vec::new();
    for key in health.vitals.missing_keys.iter().filter(|_| signs) {
        let cause = format!(
            "{} is not there: the CA is external or its key is lost, so nothing can be signed here",
            key.display()
        );
        let remedy = "copy the key from another control plane or a backup; with an external CA, \
                      have it sign the requests of `kubeadm certs generate-csr`";
        found.push(Problem::new(Check::CaKey, cause, remedy));
    }
    for certificate in &health.certificates {
        let name = &certificate.name;
        match (certificate.purpose, certificate.state) {
            (CertificateUse::Authority, State::NotYetValid) => {
                found.push(Problem::new(Check::Clock, format!("the CA {name} is not yet valid by the host's clock"), "set the clock"));
            }
            (CertificateUse::Authority, _) if certificate.has_lapsed() => found.push(Problem::new(
                Check::Ca,
                format!("the CA {name} has expired or is unreadable, so nothing that it signs would work"),
                "check the host's clock; kbundle does not replace a CA",
            )),
            // What a renewal that was cut off left empty is put back.
            (CertificateUse::ControlPlane, State::Unreadable) if health.host.facts.renewal.is_none() => found.push(Problem::new(
                Check::Certificates,
                format!("kubeadm renews a certificate from the old one, and {}", certificate.error.as_deref().unwrap_or(name)),
                "put the file back from a backup, or make it again with `kubeadm init phase certs` or `kubeconfig`",
            )),
            _ => {}
        }
    }
    found
        .into_iter()
        .map(|problem| problem.on(&health.name))
        .collect()
}

pub fn plan<'a>(targets: &'a [Target<'a>], mut ready: Vec<ApiEndpoint>) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    let mut last = plan.add(Task::Note, []);
    let mut in_turn = |plan: &mut Plan<Task<'a>>, task| {
        last = plan.add(task, [Some(last)]);
        plan.steps[last].disruptive = true;
    };
    let control_planes = targets
        .iter()
        .filter(|target| target.pending == Pending::ControlPlane);
    let (serving, down): (Vec<_>, Vec<_>) = control_planes.partition(|target| target.serves);
    // No gate can pass until etcd has a quorum of renewed members, and these have nothing to lose.
    for &target in &down {
        in_turn(&mut plan, Task::Renew(target, Vec::new()));
    }
    for &target in down.iter().filter(|it| !it.is_stranded()) {
        in_turn(&mut plan, Task::Restart(target));
        ready.extend(target.health.endpoint());
    }
    for target in serving {
        in_turn(&mut plan, Task::Renew(target, ready.clone()));
        in_turn(&mut plan, Task::Restart(target));
    }
    // A kubelet without a certificate is out of service already, so those need not take turns.
    let signer = plan.steps.len() - 1;
    let can_sign = !ready.is_empty() || !targets.iter().any(Target::is_stranded);
    let (lapsed, working): (Vec<_>, Vec<_>) = targets
        .iter()
        .filter(|target| target.pending != Pending::Others && !target.is_stranded() && can_sign)
        .partition(|target| target.kubelet_has_lapsed());
    let revived: Vec<_> = lapsed
        .into_iter()
        .map(|target| plan.add(Task::Kubelet(target), [Some(signer)]))
        .collect();
    if !revived.is_empty() {
        let step = plan.add(Task::Revoke, [Some(signer)]);
        plan.steps[step].after.clone_from(&revived);
    }
    for target in working {
        in_turn(&mut plan, Task::Kubelet(target));
    }
    plan.add(Task::Finish, revived.into_iter().chain([last]).map(Some));
    plan
}
