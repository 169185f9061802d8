//! What each step of `rotate secrets-key` does.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::Secret;
use kbundle_planner::{
    diff::change::API_SERVER,
    model::Node,
    plan::{
        Step, StepId,
        rotate::{Phase, Task},
    },
    render::encryption::{Key, Keyring},
    text::host_list,
};
use kbundle_protocol::{Flag, Place, RestartComponents};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{context::ApplyContext, etcd, rollout::control_plane, table};
use crate::{
    kube::path,
    runner::{Executor, Operation},
};

/// Secrets in one answer from etcd. Each may have a megabyte.
const PAGE: usize = 16;

pub struct Rotator<'a> {
    pub run: &'a ApplyContext<'a>,
    pub key: &'a Key,
}

impl<'a> Executor<Task<'a>> for Rotator<'a> {
    fn operation<'s>(&'s self, id: StepId, step: &'s Step<Task<'a>>) -> Operation<'s> {
        let (run, key) = (self.run, self.key.name());
        match &step.task {
            Task::Apply(task) => table::operation(run, id, task, step.disruptive),
            Task::Give(diff, phase, ring) => {
                let (name, title) = match phase {
                    Phase::Place | Phase::Offer => {
                        ("offer-key", format!("give it {key}, to read with"))
                    }
                    Phase::Use => ("use-key", format!("have it write with {key}")),
                    Phase::Retire => ("retire-key", "take its earlier keys away".to_owned()),
                };
                Operation::new(name, title, self.give(diff.node, *phase, ring))
            }
            Task::Note { rotating: true } => Operation::new(
                "note-rotation",
                "note that a rotation has begun",
                run.amend_record(|it| {
                    // Until `Task::Record`, some control planes may lack the file.
                    it.encrypted = run
                        .desired
                        .cluster
                        .and_then(|it| it.record.as_ref())
                        .is_some_and(|it| it.encrypted);
                    it.rotating = true;
                }),
            ),
            Task::Note { rotating: false } => Operation::new(
                "finish-rotation",
                "note that it has ended",
                run.amend_record(|it| (it.encrypted, it.rotating) = (true, false)),
            ),
            Task::Record => Operation::new(
                "record",
                "note in the cluster that it has a key",
                run.amend_record(|it| it.encrypted = true),
            ),
            Task::Rewrite => Operation::new(
                "rewrite-secrets",
                format!("rewrite every Secret with {key}"),
                self.rewrite(),
            ),
            Task::Purge => Operation::new(
                "purge",
                "compact and defragment etcd, which drops their earlier versions",
                async { etcd::shrink(run).await.map(drop) },
            ),
        }
    }

    async fn clean_up(&self) -> Result<()> {
        self.run.clean_up().await
    }
}

impl Rotator<'_> {
    async fn give(&self, node: &Node<'_>, phase: Phase, ring: &Keyring) -> Result<()> {
        let (run, place) = (
            self.run,
            Place {
                files: vec![ring.file()],
            },
        );
        if phase == Phase::Place {
            return run.agent(node).call(place).await;
        }
        control_plane::await_others(run, node, false).await?;
        run.agent(node).call(place).await?;
        run.agent(node)
            .call(RestartComponents {
                names: vec![API_SERVER.to_owned()],
            })
            .await?;
        run.api
            .await_own(control_plane::own_endpoint(node)?)
            .await?;
        control_plane::check_reads_secrets(run, node).await
    }

    /// The API server writes a Secret back if it read it with another key than it writes with, even where nothing changes.
    async fn rewrite(&self) -> Result<()> {
        for batch in self.stale().await?.chunks(PAGE) {
            let touch = async |name: &String| {
                let (namespace, secret) = name.split_once('/').unwrap_or_default();
                let path = path::within::<Secret>(namespace).named(secret);
                match self.run.api.patch(&path, &json!({})).await {
                    Err(_) if self.run.api.find::<Value>(&path).await?.is_none() => Ok(()),
                    result => result
                        .map(drop)
                        .with_context(|| format!("rewriting {name}")),
                }
            };
            try_join_all(batch.iter().map(touch)).await?;
        }
        let left = self.stale().await?;
        ensure!(
            left.is_empty(),
            "these still lack the new key, so the earlier ones stay: {}",
            host_list(&left)
        );
        Ok(())
    }

    /// As `NAMESPACE/NAME`, the Secrets that etcd itself has with another key or in the clear.
    async fn stale(&self) -> Result<Vec<String>> {
        let flags = Flag::listed(&self.run.desired.kubeadm_config, API_SERVER);
        let root = flags
            .iter()
            .rfind(|it| it.name == "etcd-prefix")
            .map_or("registry", |it| it.value.trim_matches('/'));
        let (prefix, end, wanted) = (
            format!("/{root}/secrets/"),
            format!("/{root}/secrets0"),
            self.key.prefix(),
        );
        let (mut from, mut stale) = (prefix.clone(), Vec::new());
        loop {
            let range = json!({"key": BASE64_STANDARD.encode(&from), "range_end": BASE64_STANDARD.encode(&end), "limit": PAGE});
            let page = self
                .run
                .api
                .etcd("/v3/kv/range", &range)
                .await?
                .context("etcd does not serve its keys over HTTP")?;
            let page: Range = serde_json::from_str(&page)?;
            for entry in page.kvs.unwrap_or_default() {
                let key = String::from_utf8(BASE64_STANDARD.decode(entry.key)?)?;
                if !BASE64_STANDARD
                    .decode(entry.value)?
                    .starts_with(wanted.as_bytes())
                {
                    stale.extend(key.strip_prefix(&prefix).map(str::to_owned));
                }
                from = key + "\0";
            }
            if !page.more {
                return Ok(stale);
            }
        }
    }
}

/// A page of etcd's keys.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Range {
    kvs: Option<Vec<KeyValue>>,
    more: bool,
}

/// Both in base64.
#[derive(Default, Deserialize)]
#[serde(default)]
struct KeyValue {
    key: String,
    value: String,
}
