//! Has a control plane's kubelet use another API server while its own restarts. Nothing of it outlasts a boot.

use std::{net::SocketAddr, path::Path};

use anyhow::{Context, Result};
use kbundle_protocol::MAINTAINER;
use serde_json::Value;

use super::certificates::{KUBELET_KUBECONFIG, kubeconfig};
use crate::host::{facts, files, lock, systemd};

const DROP_IN: &str = "/run/systemd/system/kubelet.service.d/zz-kbundle-detour.conf";
const KUBECONFIG: &str = "/run/kbundle-detour.kubeconfig";

pub fn begin(server: SocketAddr) -> Result<bool> {
    let mut command = facts::command_line("kubelet");
    if command.is_empty() {
        return Ok(false);
    }
    let mut config = kubeconfig(KUBELET_KUBECONFIG.as_ref())?;
    let address = config.pointer_mut("/clusters/0/cluster/server");
    *address.context("the kubelet's kubeconfig names no server")? =
        format!("https://{server}").into();
    // The last of two flags counts.
    command.push(format!("--kubeconfig={KUBECONFIG}"));
    let mut unit = "[Service]\nExecStart=\nExecStart=".to_owned();
    for word in command {
        unit += &format!(
            "{} ",
            Value::from(word.replace('%', "%%").replace('$', "$$"))
        );
    }
    files::write(KUBECONFIG.as_ref(), config.to_string().as_bytes(), 0o600)?;
    files::write(DROP_IN.as_ref(), unit.as_bytes(), 0o600)?;
    restart()
}

pub fn end() -> Result<bool> {
    if !Path::new(KUBECONFIG).exists() {
        return Ok(false);
    }
    files::remove(DROP_IN.as_ref())?;
    restart()?;
    // Last, as it shows that there is a detour to end.
    files::remove(KUBECONFIG.as_ref()).map(|()| true)
}

/// Ends the detour of a run that was cut off.
pub fn end_abandoned() -> Result<()> {
    if Path::new(KUBECONFIG).exists()
        && let Ok(_held) = lock::take(MAINTAINER)?
    {
        end()?;
    }
    Ok(())
}

/// For a kubelet that is stopped for good.
pub fn forget() -> Result<()> {
    if Path::new(KUBECONFIG).exists() {
        files::remove(DROP_IN.as_ref())?;
        systemd::reread()?;
    }
    files::remove(KUBECONFIG.as_ref())
}

fn restart() -> Result<bool> {
    systemd::reread()?;
    systemd::restart("kubelet.service").map(|()| true)
}
