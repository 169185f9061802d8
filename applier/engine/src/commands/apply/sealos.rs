//! Reads the VIP of a cluster that sealos built.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use kbundle_planner::plan::adopt::{SEALOS_POD, flags};
use kbundle_protocol::ReadFile;

use crate::fleet::Fleet;

/// The VIP that sealos's lvscare serves, from the first worker that runs it.
pub async fn sealos_vip(fleet: &Fleet<'_>) -> Result<Option<IpAddr>> {
    for host in &fleet.hosts {
        if let Some(pod) = fleet
            .agent(host.id)
            .call(ReadFile {
                path: SEALOS_POD.into(),
            })
            .await?
        {
            let pod = kbundle_manifests::yaml::value(pod.expose()).unwrap_or_default();
            let words = pod["spec"]["containers"][0]["args"]
                .as_array()
                .into_iter()
                .flatten();
            let flags = flags(words.filter_map(|word| word.as_str()));
            return Ok(flags
                .iter()
                .find_map(|flag| flag.strip_prefix("--vs=")?.parse().ok())
                .map(|address: SocketAddr| address.ip()));
        }
    }
    Ok(None)
}
