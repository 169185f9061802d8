//! What is wrong with a host's certificates, or soon will be.

use kbundle_manifests::Check;
use kbundle_protocol::CertificateUse;

use crate::{
    Problem,
    model::{Certificate, HostHealth, State},
    plan::renew::{self as plan, RENEW},
};

const YEAR: i64 = 365 * 24 * 60 * 60;
const ROTATE_CA: &str =
    "kbundle does not replace a CA: follow Kubernetes' \"Manual Rotation of CA Certificates\"";

/// Replacing a CA takes planning, so this comes a year ahead.
pub fn authority_notice(ca: &Certificate) -> Option<String> {
    let expires = ca.expires.as_ref().filter(|_| ca.state == State::Valid)?;
    (ca.seconds_left? < YEAR).then(|| {
        format!(
            "Warning: the CA `{}` expires at {expires}, and {ROTATE_CA}.",
            ca.name
        )
    })
}

/// What is wrong with a host's certificates, or soon will be.
pub fn problems(health: &HostHealth) -> Vec<Problem> {
    let remedy = |certificate: &Certificate| match certificate.purpose {
        CertificateUse::Authority => ROTATE_CA,

        _ if !health.host.config.managed => {
            "kbundle does not change this host: renew them there with kubeadm"
        }
        CertificateUse::KubeletServing if !certificate.is_kubelets_own => {
            "approve the kubelet's request (see `kubectl get csr`), or replace the site's certificate"
        }
        CertificateUse::ControlPlane
            if certificate.state == State::Unreadable && health.host.facts.renewal.is_none() =>
        {
            "put the file back from a backup, or make it again with `kubeadm init phase certs` or `kubeconfig`"
        }
        _ => RENEW,
    };
    let mut groups: Vec<(_, Vec<&str>)> = Vec::new();
    for certificate in &health.certificates {
        let verdict = match (certificate.state, &certificate.error) {
            (State::Valid, _) => continue,
            (_, Some(error)) => format!("unreadable ({error})"),
            (State::Expired, _) => "expired".to_owned(),
            (State::NotYetValid, _) => "not yet valid by the host's clock".to_owned(),
            _ => "about to expire".to_owned(),
        };
        let key = match certificate.state {
            State::NotYetValid => (verdict, "set the host's clock"),
            _ => (verdict, remedy(certificate)),
        };
        match groups.iter_mut().find(|(other, _)| *other == key) {
            Some((_, names)) => names.push(&certificate.name),
            None => groups.push((key, vec![&certificate.name])),
        }
    }
    let problem = |((verdict, remedy), names): ((String, &str), Vec<&str>)| {
        Problem::new(
            Check::Certificates,
            format!("{verdict}: {}", names.join(", ")),
            remedy,
        )
    };
    groups
        .into_iter()
        .map(problem)
        .chain(plan::unfinished(health.host))
        .map(|problem| problem.on(&health.name))
        .collect()
}
