//! `kubeconfig`: the administrator's credentials, addressed so that they work from the operator's machine.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use kbundle_planner::kube::ClusterState;
use kbundle_protocol::{ReadFile, Secret, paths};
use serde_json::Value;

use crate::{
    fleet::{Access, Fleet},
    kube::api::Api,
    operator::Error,
    session::with_hosts,
};

pub async fn kubeconfig(access: &Access<'_>) -> Result<Secret, Error> {
    with_hosts(access, false, async |session| {
        let cluster = session.cluster().await?;
        session
            .guard(read(session.fleet, &session.api, &cluster))
            .await
    })
    .await
}

async fn read(fleet: &Fleet<'_>, api: &Api<'_>, cluster: &ClusterState) -> Result<Secret> {
    let endpoint = api.healthy().await?;
    let text = fleet
        .agent(endpoint.host)
        .call(ReadFile {
            path: paths::ADMIN_KUBECONFIG.into(),
        })
        .await?;
    // The parser's own message could quote the key.
    let mut config: Value = text
        .and_then(|text| yaml_serde::from_str(text.expose()).ok())
        .context("admin.conf is damaged")?;
    let entry = config
        .pointer_mut("/clusters/0/cluster")
        .and_then(Value::as_object_mut)
        .context("admin.conf names no cluster")?;

    let mut server = cluster.server.clone();
    if cluster
        .record
        .as_ref()
        .is_some_and(|record| record.vip.is_some())
    {
        // The VIP exists only on workers. The address that SSH reached is one that this machine can reach.
        let reached = fleet.hosts[endpoint.host]
            .arrival
            .filter(|ip| !ip.is_loopback())
            .unwrap_or(endpoint.address.ip());
        server = format!(
            "https://{}",
            SocketAddr::new(reached, endpoint.address.port())
        );
        if reached != endpoint.address.ip() {
            entry.insert("tls-server-name".to_owned(), "kubernetes".into());
        }
    }
    entry.insert("server".to_owned(), server.into());
    Ok(yaml_serde::to_string(&config)?.into())
}

/// Whether two kubeconfigs are for the same clusters and users, so that the older holds nothing to keep.
pub fn supersedes(newer: &str, older: &str) -> bool {
    let subjects = |text: &str| {
        let config: Value = yaml_serde::from_str(text).ok()?;
        let each = |list: &str, pointer: &str| {
            let entries = config[list].as_array()?.iter();
            Option::<Vec<_>>::from_iter(entries.map(|entry| entry.pointer(pointer).cloned()))
        };
        // Clusters may share a site's CA.
        Some([
            each("clusters", "/name")?,
            each("clusters", "/cluster/certificate-authority-data")?,
            each("users", "/name")?,
        ])
    };
    subjects(older).is_some_and(|older| Some(older) == subjects(newer))
}

#[cfg(test)]
mod tests {
    use super::supersedes;

    #[test]
    fn only_a_copy_for_the_same_cluster_and_user_is_superseded() {
        let config =
            "clusters: [{name: edge, cluster: {certificate-authority-data: ca, server: a}}]
users: [{name: admin, user: {client-key-data: one}}]";
        let renewed = config.replace("one", "two").replace(": a}", ": b}");
        assert!(supersedes(&renewed, config));
        for other in [
            config.replace("edge", "core"),
            config.replace(": ca,", ": theirs,"),
            config.replace("users: [", "users: [{name: me}, "),
            config.replace("clusters: [", "clusters: [{cluster: {server: c}}, "),
            "[[host]]".to_owned(),
        ] {
            assert!(!supersedes(&renewed, &other), "{other}");
        }
    }
}
