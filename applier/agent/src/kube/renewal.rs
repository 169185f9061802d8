//! The host's part in renewing certificates, apart from kubeadm's.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use kbundle_protocol::{Pending, RestartKubelet, Secret, Stored, paths};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::certificates::{self, KUBELET_CLIENT, KUBELET_KUBECONFIG, KUBELET_SELF_SIGNED};
use crate::host::{files, systemd};

const BOOTSTRAP_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";

#[derive(Serialize, Deserialize)]
pub struct Note {
    pending: Pending,
    /// kubeadm empties each file before it writes it, and cannot renew one that a cut left empty.
    copies: BTreeMap<PathBuf, Secret>,
}

impl Stored for Note {
    const FORMAT: u32 = 1;
}

fn location() -> PathBuf {
    Path::new(paths::STATE).join("renewal.json")
}

pub fn is_due() -> bool {
    let can_sign = certificates::missing_keys().is_empty();
    (can_sign && certificates::nearest_end().is_some_and(|it| it.is_due()))
        || certificates::own_serving_is_due()
}

pub fn pending() -> Result<Option<Pending>> {
    Ok(files::read_unless_damaged::<Note>(&location())?.map(|note| note.pending))
}

pub fn note(pending: Option<Pending>) -> Result<()> {
    if pending.is_none_or(|it| it == Pending::Others) {
        files::remove(Path::new(BOOTSTRAP_KUBECONFIG))?;
    }
    let Some(pending) = pending else {
        return files::remove(&location());
    };
    let earlier = files::read_unless_damaged::<Note>(&location())?;
    for (path, text) in earlier.into_iter().flat_map(|note| note.copies) {
        if path.metadata().is_ok_and(|found| found.len() == 0) {
            files::write(&path, text.expose().as_bytes(), 0o600)?;
        }
    }
    let mut copies = BTreeMap::new();
    for path in certificates::renewable().filter(|_| pending == Pending::ControlPlane) {
        copies.extend(files::read_if_present(&path)?.map(|text| (path, text.into())));
    }
    files::write_versioned(&location(), &Note { pending, copies })
}

pub fn restart_kubelet(call: RestartKubelet) -> Result<()> {
    if let Some(token) = call.token {
        let own = certificates::kubeconfig(Path::new(KUBELET_KUBECONFIG))?;
        let cluster = &own["clusters"][0]["cluster"];
        ensure!(
            cluster.is_object(),
            "{KUBELET_KUBECONFIG} names no cluster: copy that part from another node's"
        );
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "bootstrap", "cluster": cluster}],
            "users": [{"name": "bootstrap", "user": {"token": token}}],
            "contexts": [{"name": "bootstrap", "context": {"cluster": "bootstrap", "user": "bootstrap"}}],
            "current-context": "bootstrap",
        });
        files::write(
            Path::new(BOOTSTRAP_KUBECONFIG),
            config.to_string().as_bytes(),
            0o600,
        )?;
        // A kubelet that cannot read it does not start.
        files::remove(Path::new(KUBELET_CLIENT))?;
    }
    if call.serving {
        // It makes a new pair only when both are gone, and does not start with one.
        let certificate = Path::new(KUBELET_SELF_SIGNED);
        files::remove(&certificate.with_extension("key"))?;
        files::remove(certificate)?;
    }
    systemd::restart("kubelet.service")
}
