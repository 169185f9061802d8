//! Certificates, which are either valid or expired.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_protocol::{CertificateUse, HostCertificate, RestartKubelet, Stage, paths};

use crate::{
    Host, World,
    host::{Expired, KUBELET, KUBELET_KUBECONFIG},
    store::SYSTEM,
};

/// One that is valid, and one that has expired.
static SAMPLES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    [4000, 2020].map(|year| {
        let mut parameters = rcgen::CertificateParams::default();
        parameters.not_after = rcgen::date_time_ymd(year, 1, 1);
        parameters
            .self_signed(&rcgen::KeyPair::generate().unwrap())
            .unwrap()
            .der()
            .to_vec()
    })
});

/// What the controller manager answers an approved request with.
pub(crate) fn signed() -> String {
    let body = BASE64_STANDARD.encode(&SAMPLES[0]);
    format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
}

impl Host {
    pub(crate) fn certificates(&self) -> Vec<HostCertificate> {
        let all = [
            ("ca", CertificateUse::Authority, paths::CLUSTER_CA, false),
            (
                "apiserver",
                CertificateUse::ControlPlane,
                "/etc/kubernetes/pki/apiserver.crt",
                self.expired.files,
            ),
            (
                "kubelet",
                CertificateUse::KubeletClient,
                KUBELET_KUBECONFIG,
                self.expired.kubelet,
            ),
        ];
        let certificate = |(name, purpose, path, is_expired): (&str, _, &str, bool)| {
            self.has(path).then(|| HostCertificate {
                name: name.into(),
                purpose,
                path: path.into(),
                life: None,
                der: Ok(SAMPLES[usize::from(is_expired)].clone()),
            })
        };
        all.into_iter().filter_map(certificate).collect()
    }
}

impl World {
    /// More than a year passes.
    pub fn expire_certificates(&mut self) {
        self.is_settled = false;
        let has_joined = |host: &&mut Host| {
            host.receipt
                .membership
                .as_ref()
                .is_none_or(|it| it.stage == Stage::Done)
        };
        for host in self.hosts.iter_mut().filter(has_joined) {
            let is_control_plane = host.has(paths::SERVICE_ACCOUNT_KEY);
            host.expired = Expired {
                files: is_control_plane,
                in_use: is_control_plane,
                kubelet: host.has(KUBELET_KUBECONFIG),
            };
        }
    }

    /// A token that its cluster knows gets the kubelet a new certificate.
    pub(crate) fn restart_kubelet(&mut self, index: usize, call: RestartKubelet) {
        let server = self.api_server_for(
            index,
            self.hosts[index]
                .text(paths::CLUSTER_CA)
                .unwrap_or_default(),
        );
        let is_known = server
            .and_then(|it| self.served_by(it))
            .zip(call.token)
            .is_some_and(|(cluster, token)| {
                let name = format!("bootstrap-token-{:.6}", token.expose());
                self.clusters[cluster]
                    .store
                    .get("secrets", SYSTEM, &name)
                    .is_some()
            });
        self.hosts[index].expired.kubelet &= !is_known;
        self.hosts[index].restart(KUBELET);
    }
}
