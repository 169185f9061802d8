//! `kubeconfig`: the administrator's credentials, addressed so that they work from the operator's machine.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use kbundle_protocol::{ReadFile, Secret, paths};
use serde_json::Value;

use crate::{
    Access, Problem, Stop,
    apply::blocked,
    cluster::{self, ClusterState, api::Api},
    fleet::Fleet,
    interrupt::Interrupts,
};

pub async fn kubeconfig(access: &Access<'_>) -> Result<Secret, Stop> {
    let mut interrupts = Interrupts::listen()?;
    let fleet = interrupts.guard(Fleet::connect(access, false)).await?;
    let result = interrupts.guard(async {
        let api = Api::new(&fleet);
        let none = Problem::new(
            "no-cluster",
            "no control plane that answered is in a cluster",
            "create one with `kbundle apply`",
        );
        match cluster::read(&fleet, &api, &access.operator)
            .await
            .and_then(|cluster| cluster.ok_or(none))
        {
            Ok(cluster) => Ok(read(&fleet, &api, &cluster).await?),
            Err(problem) => Err(blocked(&fleet, vec![problem])),
        }
    });
    let result = result.await;
    fleet.close().await;
    result
}

async fn read(fleet: &Fleet<'_>, api: &Api<'_>, cluster: &ClusterState) -> Result<Secret> {
    let voice = api.healthy().await?;
    let text = fleet
        .agent(voice.host)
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
        let reached = fleet.hosts[voice.host]
            .arrival
            .filter(|ip| !ip.is_loopback())
            .unwrap_or(voice.address.ip());
        server = format!("https://{}", SocketAddr::new(reached, voice.address.port()));
        if reached != voice.address.ip() {
            entry.insert("tls-server-name".to_owned(), "kubernetes".into());
        }
    }
    entry.insert("server".to_owned(), server.into());
    Ok(yaml_serde::to_string(&config)?.into())
}
