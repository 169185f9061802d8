//! Finds the host's certificates. Some share a file with their key, which never leaves this module.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_protocol::{CERTIFICATE_LIFE, CertificateUse, HostCertificate, paths};
use serde_json::Value;
use ureq::tls::{self, PemItem};

use super::validity::Validity;
use crate::maintenance;

pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const KUBELET_CLIENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const KUBELET_SELF_SIGNED: &str = "/var/lib/kubelet/pki/kubelet.crt";
/// With `serverTLSBootstrap`.
const KUBELET_ISSUED: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";

const AUTHORITIES: [&str; 3] = ["pki/ca.crt", "pki/front-proxy-ca.crt", "pki/etcd/ca.crt"];
const RENEWABLE: [&str; 11] = [
    "pki/apiserver.crt",
    "pki/apiserver-etcd-client.crt",
    "pki/apiserver-kubelet-client.crt",
    "pki/front-proxy-client.crt",
    "pki/etcd/server.crt",
    "pki/etcd/peer.crt",
    "pki/etcd/healthcheck-client.crt",
    "admin.conf",
    "super-admin.conf",
    "controller-manager.conf",
    "scheduler.conf",
];

/// Those of these files that the host has, with the names that kubeadm gives them.
fn present(files: &[&str]) -> Vec<(String, PathBuf)> {
    let named = |file: &&str| {
        let name = file.trim_start_matches("pki/").trim_end_matches(".crt");
        (
            name.replace('/', "-"),
            Path::new(paths::KUBERNETES).join(file),
        )
    };
    files
        .iter()
        .map(named)
        .filter(|(_, path)| path.exists())
        .collect()
}

pub fn renewable() -> impl Iterator<Item = PathBuf> {
    present(&RENEWABLE).into_iter().map(|(_, path)| path)
}

/// The validity of the kubeadm certificate that expires first. `None` if there is none that can be read.
pub fn nearest_end() -> Option<Validity> {
    let (has_etcd, period) = (
        paths::manifest("etcd").exists(),
        maintenance::certificate_life(),
    );
    let own = renewable().filter(|path| has_etcd || !path.to_string_lossy().contains("etcd"));
    own.filter_map(|path| validity(&path, period))
        .min_by_key(|it| it.ends)
}

pub fn validity(path: &Path, period: Duration) -> Option<Validity> {
    Validity::of(
        &read(path).ok()?,
        path.metadata().ok()?.modified().ok()?,
        period,
    )
}

/// Whether the kubelet serves with a certificate that it signed for itself, and that is due.
pub fn own_serving_is_due() -> bool {
    let path = Path::new(KUBELET_SELF_SIGNED);
    // Its issuer is `HOST-ca@TIME`.
    let is_own = read(path).is_ok_and(|der| der.windows(4).any(|it| it == b"-ca@"));
    is_own
        && !Path::new(KUBELET_ISSUED).exists()
        && validity(path, CERTIFICATE_LIFE).is_some_and(Validity::is_due)
}

pub fn missing_keys() -> Vec<PathBuf> {
    let keys = present(&AUTHORITIES)
        .into_iter()
        .map(|(_, path)| path.with_extension("key"));
    // An external etcd's certificates are not this host's to sign.
    let is_needed = |key: &Path| paths::manifest("etcd").exists() || !key.ends_with("etcd/ca.key");
    keys.filter(|key| is_needed(key) && !key.exists()).collect()
}

pub fn list() -> Vec<HostCertificate> {
    let first_of = |name: &str, paths: &[&str]| {
        let path = paths.iter().map(PathBuf::from).find(|path| path.exists());
        Vec::from_iter(path.map(|path| (name.to_owned(), path)))
    };
    let groups = [
        (CertificateUse::Authority, present(&AUTHORITIES)),
        (CertificateUse::ControlPlane, present(&RENEWABLE)),
        (
            CertificateUse::KubeletClient,
            first_of("kubelet-client", &[KUBELET_KUBECONFIG]),
        ),
        (
            CertificateUse::KubeletServing,
            first_of("kubelet-serving", &[KUBELET_ISSUED, KUBELET_SELF_SIGNED]),
        ),
    ];
    let (mut found, period) = (Vec::new(), maintenance::certificate_life());
    for (purpose, files) in groups {
        found.extend(files.into_iter().map(|(name, path)| {
            HostCertificate {
                der: read(&path).map_err(|error| format!("{error:#}")),
                life: validity(&path, period)
                    .filter(|_| purpose == CertificateUse::ControlPlane)
                    .map(|it| it.life),
                name,
                purpose,
                path,
            }
        }));
    }
    found
}

fn bytes(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("reading {}", path.display()))
}

pub fn kubeconfig(path: &Path) -> Result<Value> {
    // The parser's own message could quote the key.
    let parsed = yaml_serde::from_slice(&bytes(path)?).ok();
    parsed.with_context(|| format!("{} is damaged", path.display()))
}

/// The `client-certificate` or `client-key` that a kubeconfig holds or names. Empty if it has none.
pub fn user_pem(path: &Path, key: &str) -> Result<Vec<u8>> {
    let user = &kubeconfig(path)?["users"][0]["user"];
    Ok(
        match (user[format!("{key}-data")].as_str(), user[key].as_str()) {
            (Some(embedded), _) => BASE64_STANDARD.decode(embedded).unwrap_or_default(),
            (None, Some(file)) => bytes(&path.with_file_name("").join(file))?,
            (None, None) => Vec::new(),
        },
    )
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let pem = if path.extension().is_some_and(|ending| ending == "conf") {
        user_pem(path, "client-certificate")?
    } else {
        bytes(path)?
    };
    let certificate = |item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate.der().to_vec()),
        _ => None,
    };
    let first = tls::parse_pem(&pem)
        .take_while(Result::is_ok)
        .find_map(certificate);
    first.with_context(|| format!("{} holds no certificate", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_read_from_beside_its_key_and_a_lone_key_is_not() {
        let made = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap();
        let block = |label: &str, der: &[u8]| {
            format!(
                "-----BEGIN {label}-----\n{}\n-----END {label}-----\n",
                BASE64_STANDARD.encode(der)
            )
        };
        let key = block("PRIVATE KEY", &made.signing_key.serialize_der());
        let both = key.clone() + &block("CERTIFICATE", made.cert.der());
        let directory = tempfile::tempdir().unwrap();
        let read = |name: &str, text: &str| {
            fs::write(directory.path().join(name), text).unwrap();
            read(&directory.path().join(name)).ok()
        };
        let user = |field: &str| format!("users:\n- user:\n    {field}\n");
        let embedded = format!("client-certificate-data: {}", BASE64_STANDARD.encode(&both));

        let expected = Some(made.cert.der().to_vec());
        assert_eq!(read("both.pem", &both), expected);
        assert_eq!(
            read("a.conf", &user("client-certificate: both.pem")),
            expected
        );
        assert_eq!(read("b.conf", &user(&embedded)), expected);
        assert_eq!(read("key.pem", &key), None);
        assert_eq!(read("empty.conf", ""), None);
    }
}
