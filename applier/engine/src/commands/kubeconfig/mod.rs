//! `kubeconfig`: credentials with a key of their own, for an administrator or for a person with a role.

mod grants;
mod signing;

use std::{
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
pub use grants::{grant, revoke};
use kbundle_manifests::inventory::Endpoint;
use kbundle_planner::{
    kube::{ClusterState, objects::items},
    model::Certificate,
    text,
};
use kbundle_protocol::{ReadFile, Secret, paths};
use serde_json::{Value, json};

use crate::{
    fleet::Access,
    operator::{Error, Event},
    session::{Session, with_hosts},
};

/// As in kubeadm's `admin.conf`.
const ADMINISTRATOR: &str = "kubernetes-admin";
const ADMINISTRATORS: &str = "kubeadm:cluster-admins";
/// More than a signer backdates.
const SLACK: Duration = Duration::from_secs(10 * 60);

pub struct Kubeconfig {
    pub text: Secret,
    /// RFC 3339.
    pub expires: String,
}

/// An administrator's. Without a `life`, it gets the longest that the cluster gives.
pub async fn kubeconfig(access: &Access<'_>, life: Option<Duration>) -> Result<Kubeconfig, Error> {
    with_hosts(access, false, async |session| {
        let cluster = session.cluster().await?;
        session
            .guard(issue(
                session,
                &cluster,
                ADMINISTRATOR,
                Some(ADMINISTRATORS),
                life,
            ))
            .await
    })
    .await
}

async fn issue(
    session: &Session<'_>,
    cluster: &ClusterState,
    user: &str,
    group: Option<&str>,
    life: Option<Duration>,
) -> Result<Kubeconfig> {
    let template = template(session, cluster).await?;
    let (key, certificate) = signing::certificate(&session.api, user, group, life).await?;
    let end = Certificate::end_of(&certificate).context("reading the new certificate")?;
    let (expires, left) = (text::timestamp(end), end.duration_since(SystemTime::now()));
    if life.is_some_and(|life| left.unwrap_or_default() + SLACK < life) {
        let warning = format!(
            "it expires at {expires}, sooner than --ttl says: the cluster signs for no longer"
        );
        session.access.operator.show(Event::Warning(&warning));
    }
    let entry = &template["clusters"][0];
    let context = format!("{user}@{}", entry["name"].as_str().unwrap_or_default());
    let credentials = json!({
        "client-certificate-data": BASE64_STANDARD.encode(certificate),
        "client-key-data": BASE64_STANDARD.encode(key.expose()),
    });
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [entry],
        "users": [{"name": user, "user": credentials}],
        "contexts": [{"name": context, "context": {"cluster": entry["name"], "user": user}}],
        "current-context": context,
    });
    Ok(Kubeconfig {
        text: yaml_serde::to_string(&config)?.into(),
        expires,
    })
}

/// A control plane's own kubeconfig, addressed so that it works from the operator's machine.
async fn template(session: &Session<'_>, cluster: &ClusterState) -> Result<Value> {
    let Session {
        fleet, api, access, ..
    } = session;
    let endpoint = api.healthy().await?;
    let text = fleet
        .agent(endpoint.host)
        .call(ReadFile {
            path: paths::ADMIN_KUBECONFIG.into(),
        })
        .await?;
    // The parser's own message could quote the key.
    let mut config: Value = text
        .and_then(|text| kbundle_manifests::yaml::value(text.expose()).ok())
        .context("admin.conf is damaged")?;
    let entry = config
        .pointer_mut("/clusters/0/cluster")
        .and_then(Value::as_object_mut)
        .context("admin.conf names no cluster")?;

    let mut server = cluster.server.clone();
    let (wanted, has_vip) = (
        &access.inventory.cluster,
        cluster
            .record
            .as_ref()
            .is_some_and(|record| record.vip.is_some()),
    );
    let floating = wanted.floating_ip.map(|ip| Endpoint {
        host: ip.to_string(),
        port: endpoint.address.port(),
    });
    // The site's balancer comes first, and one that the nodes use is in the cluster's own server.
    if let Some(outside) = wanted
        .endpoint
        .clone()
        .or(floating)
        .filter(|_| has_vip || wanted.endpoint.is_none())
    {
        let is_certified = items(&cluster.config["apiServer"]["certSANs"])
            .iter()
            .any(|it| *it == outside.host);
        ensure!(
            is_certified,
            "the API's certificates lack {}: run `kbundle apply` first",
            outside.host
        );
        server = format!("https://{outside}");
    } else if has_vip {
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
    Ok(config)
}

/// Whether two kubeconfigs are for the same clusters and users, so that the older holds nothing to keep.
pub fn supersedes(newer: &str, older: &str) -> bool {
    let subjects = |text: &str| {
        let config: Value = kbundle_manifests::yaml::value(text).ok()?;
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
