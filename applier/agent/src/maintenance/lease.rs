//! A Lease in the cluster, which one control plane holds at a time. Clocks need not agree: each times it by its own.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::kube::http::Json;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const CONFLICT: u16 = 409;
/// How long a Lease that does not exist is left alone.
const DELETED: Duration = Duration::from_secs(3);

pub struct Lease {
    name: &'static str,
    /// Another may take it once it has not changed for so long.
    duration: Duration,
    /// Its version, and when that was first seen.
    seen: Option<(Value, Instant)>,
    was_held: bool,
}

/// The turn at work that takes a control plane out of service.
pub fn turn() -> Lease {
    Lease::new("kbundle-maintenance", Duration::from_secs(10 * 60))
}

impl Lease {
    pub fn new(name: &'static str, duration: Duration) -> Self {
        Self {
            name,
            duration,
            seen: None,
            was_held: false,
        }
    }

    fn path(&self) -> String {
        format!("{LEASES}/{}", self.name)
    }

    /// Renews it, or takes it if it is free and `is_fit` says so. Returns whether `node` holds it.
    pub fn claim(&mut self, api: &Json, node: &str, is_fit: &dyn Fn() -> bool) -> Result<bool> {
        // The API server's cache also answers while etcd elects a leader. If it is behind, the write fails.
        let query = if self.was_held {
            ""
        } else {
            "?resourceVersion=0"
        };
        let (status, lease) = api.send("GET", &(self.path() + query), &Value::Null)?;
        ensure!(status == 200 || status == 404, "the API answered {status}");
        let version = &lease["metadata"]["resourceVersion"];
        self.seen.take_if(|(seen, _)| seen != version);
        let (_, since) = self
            .seen
            .get_or_insert_with(|| (version.clone(), Instant::now()));
        // Its holder may not have noticed yet that it was deleted, so only one that was released is free at once.
        let holder = &lease["spec"]["holderIdentity"];
        let is_free = holder == ""
            || since.elapsed() > self.duration
            || (holder.is_null() && since.elapsed() > DELETED);
        self.was_held = holder == node;
        if holder != node && !(is_free && is_fit()) {
            return Ok(false);
        }
        match self.write(api, version, node) {
            // Nobody else can write either, so it stays where it is.
            Err(error) if error.to_string().contains("database space exceeded") => {
                self.seen = None;
                Ok(holder == node)
            }
            result => result.inspect(|&is_held| self.was_held = is_held),
        }
    }

    /// Lets the next one have it at once, if `node` holds it.
    pub fn release(&self, api: &Json, node: &str) -> Result<()> {
        let lease = api.get(&self.path())?;
        if lease["spec"]["holderIdentity"] == node {
            self.write(api, &lease["metadata"]["resourceVersion"], "")?;
        }
        Ok(())
    }

    /// False if another was quicker.
    fn write(&self, api: &Json, version: &Value, holder: &str) -> Result<bool> {
        let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let lease = json!({
            "metadata": {"name": self.name, "resourceVersion": version},
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": self.duration.as_secs(), "renewTime": now},
        });
        let (status, reply) = match version {
            Value::Null => api.send("POST", LEASES, &lease)?,
            _ => api.send("PUT", &self.path(), &lease)?,
        };
        ensure!(
            status / 100 == 2 || status == CONFLICT,
            "the API answered {status}: {}",
            reply["message"]
        );
        Ok(status != CONFLICT)
    }
}
