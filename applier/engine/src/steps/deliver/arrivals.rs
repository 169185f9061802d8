//! Lets a host's other steps follow its delivery.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kbundle_bundles::Blob;
use kbundle_planner::model::HostId;
use kbundle_protocol::FindBlobs;
use tokio::{
    sync::watch::Sender,
    time::{Instant, timeout},
};

use crate::transport::Agent;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Queued,
    Receiving,
    Failed,
    Complete,
}

/// For each host that has a delivery in this run.
#[derive(Default)]
pub struct Arrivals(BTreeMap<HostId, Sender<Stage>>);

impl Arrivals {
    pub fn at(hosts: impl Iterator<Item = HostId>) -> Self {
        Self(hosts.map(|it| (it, Sender::new(Stage::Queued))).collect())
    }

    pub fn advance(&self, host: HostId, stage: Stage) {
        if let Some(sender) = self.0.get(&host) {
            sender.send_if_modified(|now| std::mem::replace(now, stage) != stage);
        }
    }

    pub fn stage(&self, host: HostId) -> Stage {
        self.0.get(&host).map_or(Stage::Complete, |it| *it.borrow())
    }

    /// Takes blobs out of `lacking` as the host's store verifies them, until that `is_enough` or the delivery has ended.
    pub async fn follow(
        &self,
        host: HostId,
        agent: &Agent,
        lacking: &mut BTreeSet<Blob>,
        is_enough: impl Fn(&BTreeSet<Blob>) -> bool,
    ) -> Stage {
        let Some(mut news) = self.0.get(&host).map(Sender::subscribe) else {
            return Stage::Complete;
        };
        news.wait_for(|&it| it > Stage::Queued).await.ok();
        let began = Instant::now();
        while self.stage(host) == Stage::Receiving {
            let blobs = Vec::from_iter(lacking.iter().copied());
            // If the host is lost, its delivery says so.
            let found = agent.call(FindBlobs { blobs }).await.unwrap_or_default();
            let found = BTreeSet::from_iter(found);
            lacking.retain(|blob| !found.contains(&blob.digest));
            if is_enough(lacking) {
                break;
            }
            let pause = Duration::from_millis(100) + began.elapsed() / 50;
            timeout(pause, news.changed()).await.ok();
        }
        self.stage(host)
    }
}
