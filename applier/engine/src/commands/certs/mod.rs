//! `certs`: when each node's certificates expire, and their renewal.

mod renew;
mod steps;

use kbundle_planner::{
    Problem,
    model::{Certificate, HostHealth, State},
};
use kbundle_protocol::CertificateUse;
use serde::Serialize;

use crate::{fleet::Access, observe::vitals, operator::Error, session::with_hosts};

pub use renew::renew_certificates;

const RENEW: &str = "run `kbundle certs --renew`";

#[derive(Debug, Serialize)]
pub struct Certificates {
    pub certificates: Vec<Certificate>,
    pub problems: Vec<Problem>,
}

pub async fn certificates(access: &Access<'_>) -> Result<Certificates, Error> {
    with_hosts(access, false, async |session| {
        let (mut hosts, mut found) = session.look(vitals::hosts(session)).await?;
        hosts.retain(|host| host.observed.selected || !host.observed.host.managed);
        found.extend(hosts.iter().flat_map(problems));
        Ok(Certificates {
            certificates: hosts
                .into_iter()
                .flat_map(|host| host.certificates)
                .collect(),
            problems: Problem::merged(found),
        })
    })
    .await
}

/// What is wrong with a host's certificates, or soon will be.
pub fn problems(host: &HostHealth) -> Vec<Problem> {
    let remedy = |certificate: &Certificate| match certificate.purpose {
        CertificateUse::Authority => {
            "kbundle does not replace a CA: follow Kubernetes' \"Manual Rotation of CA Certificates\""
        }
        _ if !host.observed.host.managed => {
            "kbundle does not change this host: renew them there with kubeadm"
        }
        CertificateUse::KubeletServing if !certificate.is_kubelets_own => {
            "approve the kubelet's request (see `kubectl get csr`), or replace the site's certificate"
        }
        CertificateUse::ControlPlane
            if certificate.state == State::Unreadable && host.vitals.renewal.is_none() =>
        {
            "put the file back from a backup, or make it again with `kubeadm init phase certs` or `kubeconfig`"
        }
        _ => RENEW,
    };
    let mut groups: Vec<(_, Vec<&str>)> = Vec::new();
    for certificate in &host.certificates {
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
            "certificates",
            format!("{verdict}: {}", names.join(", ")),
            remedy,
        )
    };
    let cut_off = host.vitals.renewal.map(|_| {
        Problem::new(
            "renewal",
            "a renewal of certificates has not finished",
            RENEW,
        )
    });
    groups
        .into_iter()
        .map(problem)
        .chain(cut_off)
        .map(|problem| problem.on(&host.name))
        .collect()
}
