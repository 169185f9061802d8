//! The token and the uploaded certificates with which nodes join. Both are made afresh as they age.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1;
use kbundle_planner::{
    kube::objects::{JOIN_TOKEN, Token, UPLOAD_MARK},
    render::kubeadm,
    text,
};
use kbundle_protocol::Secret;
use serde_json::json;
use tokio::time::Instant;

use super::context::ApplyContext;
use crate::{
    clock,
    kube::{self, api, path},
    random::{random_bytes, random_hex},
};

const TOKEN_LIFE: Duration = Duration::from_secs(15 * 60);
/// Leaves the slowest join ten minutes.
const TOKEN_FRESH: Duration = Duration::from_secs(5 * 60);
/// kubeadm keeps uploaded certificates for two hours. The mark outlives them.
const MARK_LIFE: Duration = Duration::from_secs(3 * 60 * 60);
const UPLOAD_FRESH: Duration = Duration::from_secs(60 * 60);
/// How kubeadm describes the token whose expiry deletes the uploaded certificates.
const UPLOAD_OWNER: &str = "kubeadm-certs";

pub async fn token(run: &ApplyContext<'_>) -> Result<Secret> {
    let mut current = run.credentials.token.lock().await;
    if let Some((token, _)) = current
        .as_ref()
        .filter(|(_, made)| made.elapsed() < TOKEN_FRESH)
    {
        return Ok(token.clone());
    }
    let token = create_token(run, JOIN_TOKEN, TOKEN_LIFE).await?;
    Ok(current.insert((token, Instant::now())).0.clone())
}

enum Upload {
    Fresh(Secret),
    Needed(Secret),
}

/// The key stays the same, so that a join under way can still read a new upload.
fn upload_for(last: Option<(&Secret, Duration)>) -> Upload {
    match last {
        Some((key, age)) if age < UPLOAD_FRESH => Upload::Fresh(key.clone()),
        Some((key, _)) => Upload::Needed(key.clone()),
        None => Upload::Needed(random_hex(32).into()),
    }
}

pub async fn certificate_key(run: &ApplyContext<'_>) -> Result<Secret> {
    let mut current = run.credentials.upload.lock().await;
    let key = match upload_for(current.as_ref().map(|(key, made)| (key, made.elapsed()))) {
        Upload::Fresh(key) => return Ok(key),
        Upload::Needed(key) => key,
    };
    create_token(run, UPLOAD_MARK, MARK_LIFE).await?;
    let endpoint = run.api.healthy().await?;
    let node = run
        .desired
        .nodes
        .iter()
        .find(|node| node.id() == endpoint.host);
    let node =
        node.context("the control plane that answers has no address that the cluster uses")?;
    let config = run.desired.cluster.map_or_else(
        || kubeadm::cluster(run.desired, node),
        |cluster| cluster.config.clone(),
    );
    let config = kubeadm::upload_certs(node, endpoint.address, config, key.clone());
    let arguments = [
        "init",
        "phase",
        "upload-certs",
        "--upload-certs",
        "--skip-certificate-key-print",
    ];
    run.credentials.uploading.set(true);
    let uploaded = super::kubeadm::run(run, node, &arguments, config).await;
    run.credentials.uploading.set(false);
    uploaded.with_context(|| format!("on {}", node.name))?;
    Ok(current.insert((key, Instant::now())).0.clone())
}

async fn create_token(run: &ApplyContext<'_>, description: &str, life: Duration) -> Result<Secret> {
    run.credentials.made.set(true);
    issue_token(run.api, description, life).await
}

pub async fn issue_token(api: &api::Api<'_>, description: &str, life: Duration) -> Result<Secret> {
    // 32 divides 256, so every character is as likely as any other.
    let text = |bytes: &[u8]| {
        bytes
            .iter()
            .map(|byte| b"abcdefghijklmnopqrstuvwxyz234567"[*byte as usize % 32] as char)
            .collect::<String>()
    };
    let (id, secret) = (text(&random_bytes::<6>()), text(&random_bytes::<16>()));
    // By the cluster's clock: the operator's may be far off.
    let ahead = api.host().map_or(0.0, |host| host.clock.0);
    let expiry = clock::now_ahead_by(ahead) + life;
    let mut data = json!({"token-id": id, "token-secret": secret, "description": description, "expiration": text::timestamp(expiry)});
    if description == JOIN_TOKEN {
        data["usage-bootstrap-authentication"] = "true".into();
        data["auth-extra-groups"] = "system:bootstrappers:kubeadm:default-node-token".into();
    }
    let metadata = json!({"name": format!("bootstrap-token-{id}")});
    api.put(
        &path::system::<v1::Secret>(),
        &json!({"metadata": metadata, "type": "bootstrap.kubernetes.io/token", "stringData": data}),
    )
    .await?;
    Ok(format!("{id}.{secret}").into())
}

/// Deletes kbundle's credentials, this run's and any that a killed one left, and nobody else's.
pub async fn revoke(run: &ApplyContext<'_>) -> Result<()> {
    let tokens = kube::tokens(run.api).await?;
    let delete = async |name: &str| {
        run.api
            .delete(&path::system::<v1::Secret>().named(name))
            .await
    };
    let marks = tokens
        .iter()
        .filter(|token| token.description == UPLOAD_MARK);
    if let Some(since) = marks.map(|mark| &mark.created).min() {
        delete("kubeadm-certs").await?;
        let owns_upload =
            |token: &&Token| token.description.contains(UPLOAD_OWNER) && token.created >= *since;
        for owner in tokens.iter().filter(owns_upload) {
            delete(&owner.name).await?;
        }
    }
    // These go last: they are how the next run would know of the rest.
    let uploading = run.credentials.uploading.get();
    for token in tokens
        .iter()
        .filter(|token| token.is_ours() && !(uploading && token.description == UPLOAD_MARK))
    {
        delete(&token.name).await?;
    }
    anyhow::ensure!(!uploading, "kubeadm may still be uploading");
    Ok(())
}

pub const LEFT_BEHIND: &str = "the next `kbundle apply` deletes the join token and the uploaded certificates; failing that, they expire in 15 minutes and two hours";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_uploads_the_certificates_again_before_kubeadms_two_hours_are_over() {
        let key = Secret::from("key".to_owned());
        let after = |minutes: u64| upload_for(Some((&key, Duration::from_secs(60 * minutes))));
        assert!(matches!(after(10), Upload::Fresh(_)));
        assert!(matches!(after(90), Upload::Needed(same) if same.expose() == "key"));
    }
}
