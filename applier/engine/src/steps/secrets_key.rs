//! Gets the key that Secrets are encrypted with onto a control plane that enters the cluster. kubeadm knows nothing of it.

use anyhow::Result;
use kbundle_planner::{
    diff::change::API_SERVER,
    model::{HostId, Node},
    render::encryption::{Key, Keyring},
};
use kbundle_protocol::{HostFile, Place, ReadFile, ReadVitals, RestartComponents, paths};

use super::context::ApplyContext;
use crate::{random::random_bytes, transport::Agent};

/// The file for a new cluster, if it is to have one.
pub fn first(run: &ApplyContext) -> Option<HostFile> {
    let has_key = run.desired.settings.has_encryption_key();
    has_key.then(|| Keyring::of(Key::new(1, random_bytes())).file())
}

/// The first attempt at creating the cluster may have had settings that needed none.
pub async fn make_if_missing(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    if read(run.agent(node)).await?.is_some() {
        return Ok(());
    }
    let files = Vec::from_iter(first(run));
    run.agent(node).call(Place { files }).await
}

pub async fn copy(run: &ApplyContext<'_>, node: &Node<'_>, peer: HostId) -> Result<()> {
    match read(run.fleet.agent(peer)).await? {
        Some(config) => write(run.agent(node), config).await,
        None => Ok(()),
    }
}

/// The key may have been rotated since the node was prepared, and an API server reads it only as it starts.
pub async fn renew(run: &ApplyContext<'_>, node: &Node<'_>, peer: HostId) -> Result<()> {
    let agent = run.agent(node);
    let held = read(agent).await?;
    let wanted = read(run.fleet.agent(peer)).await?;
    let Some(config) = wanted.filter(|it| held.as_ref() != Some(it)) else {
        return Ok(());
    };
    // Until the restart the file differs by a blank line, so a run that is cut off leaves the next one the same work.
    write(agent, format!("{config}\n")).await?;
    let running = agent.call(ReadVitals {}).await?.components;
    if running.contains(API_SERVER) {
        let names = vec![API_SERVER.to_owned()];
        agent.call(RestartComponents { names }).await?;
    }
    write(agent, config).await
}

async fn read(agent: &Agent) -> Result<Option<String>> {
    let path = paths::ENCRYPTION_CONFIG.into();
    let config = agent.call(ReadFile { path }).await?;
    Ok(config.map(|it| it.expose().to_owned()))
}

async fn write(agent: &Agent, config: String) -> Result<()> {
    let files = vec![HostFile::private(paths::ENCRYPTION_CONFIG, config)];
    agent.call(Place { files }).await
}
