//! Speaks to an etcd member through its JSON gateway, so that no etcdctl is needed.

use std::{io::BufReader, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_protocol::{Server, StaticPod};
use serde_json::{Value, json};

use super::http::Json;
use crate::host::facts;

const TIME_LIMIT: Duration = Duration::from_secs(5);
/// For work that grows with the database.
const LONG_TIME_LIMIT: Duration = Duration::from_secs(30 * 60);
/// etcd ends a snapshot with the SHA-256 of all before.
const CHECKSUM_SIZE: u64 = 32;

pub struct Etcd {
    quick: Json,
    slow: Json,
}

pub struct Status {
    pub revision: u64,
    pub bytes: u64,
    pub used_bytes: u64,
}

/// The gateway writes 64-bit numbers as text, and leaves zeros out.
fn number(value: &Value) -> u64 {
    value.as_str().and_then(|it| it.parse().ok()).unwrap_or(0)
}

/// The first of a list of URLs.
pub fn address_in(urls: &str) -> Option<SocketAddr> {
    urls.split(',').next()?.split_once("://")?.1.parse().ok()
}

impl Etcd {
    pub fn at(address: SocketAddr) -> Result<Self> {
        Ok(Self {
            quick: Json::new(Server::Etcd, address, TIME_LIMIT)?,
            slow: Json::new(Server::Etcd, address, LONG_TIME_LIMIT)?,
        })
    }

    /// Where this host's member listens first. With kubeadm that is loopback, which outlasts a change of address.
    pub fn own_address(pod: &StaticPod) -> Result<SocketAddr> {
        pod.flag("listen-client-urls")
            .and_then(address_in)
            .context("etcd's manifest names no address")
    }

    /// Whether it has just served a read through the quorum.
    pub fn is_healthy(&self) -> bool {
        self.quick
            .get("/health?exclude=NOSPACE")
            .is_ok_and(|it| it["health"] == "true")
    }

    /// The members' addresses for clients.
    pub fn members(&self) -> Result<Vec<Option<SocketAddr>>> {
        let list = self
            .quick
            .call("POST", "/v3/cluster/member/list", &json!({}))?;
        let members = list["members"].as_array().into_iter().flatten();
        Ok(members
            .map(|it| address_in(it["clientURLs"][0].as_str()?))
            .collect())
    }

    pub fn status(&self) -> Result<Status> {
        let status = self
            .quick
            .call("POST", "/v3/maintenance/status", &json!({}))?;
        Ok(Status {
            revision: number(&status["header"]["revision"]),
            bytes: number(&status["dbSize"]),
            used_bytes: number(&status["dbSizeInUse"]),
        })
    }

    /// A key's value as this member has it. That needs no quorum.
    pub fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let range = json!({"key": BASE64_STANDARD.encode(key), "serializable": true});
        let reply = self.quick.call("POST", "/v3/kv/range", &range)?;
        Ok(reply["kvs"][0]["value"]
            .as_str()
            .map(|it| BASE64_STANDARD.decode(it))
            .transpose()?)
    }

    /// The snapshot's size, and its pieces.
    pub fn snapshot(&self) -> Result<(u64, impl Iterator<Item = Result<Vec<u8>>> + use<>)> {
        let response = self
            .slow
            .open("POST", "/v3/maintenance/snapshot", &json!({}))?;
        ensure!(
            response.status().is_success(),
            "etcd answered {}",
            response.status()
        );
        let stream = BufReader::new(response.into_body().into_reader());
        let mut pieces = serde_json::Deserializer::from_reader(stream)
            .into_iter::<Value>()
            .map(|message| {
                let message = message?;
                if let Some(error) = message.get("error") {
                    bail!("etcd answered {error}");
                }
                let result = &message["result"];
                let piece = BASE64_STANDARD.decode(result["blob"].as_str().unwrap_or_default())?;
                Ok((piece, number(&result["remaining_bytes"])))
            });
        let (first, rest) = pieces.next().context("etcd sent an empty snapshot")??;
        let size = first.len() as u64 + rest + CHECKSUM_SIZE;
        Ok((
            size,
            [Ok(first)].into_iter().chain(pieces.map(|it| Ok(it?.0))),
        ))
    }

    /// Gives the free pages of this host's member back to the file system. It serves nothing meanwhile.
    pub fn defragment(&self) -> Result<()> {
        let needed = self.status()?.used_bytes;
        if let Some(directory) = facts::etcd_directory() {
            let free = facts::directory(directory)?.free_bytes;
            ensure!(
                free > needed,
                "etcd's disk has {} MB free, and a copy of its database needs {} MB",
                free / 1_000_000,
                needed / 1_000_000
            );
        }
        self.slow
            .call("POST", "/v3/maintenance/defragment", &json!({}))
            .map(drop)
    }

    /// Drops all history and defragments. Returns the database's size.
    pub fn shrink(&self) -> Result<u64> {
        let compaction = json!({"revision": self.status()?.revision.to_string(), "physical": true});
        let (status, reply) = self.slow.send("POST", "/v3/kv/compaction", &compaction)?;
        let message = reply["message"].as_str().unwrap_or_default();
        ensure!(
            status == 200 || message.contains("has been compacted"),
            "etcd does not compact: {message}"
        );
        self.defragment()?;
        Ok(self.status()?.bytes)
    }
}
