//! Waits for objects in the API to change.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use kbundle_planner::kube::objects::text;
use kbundle_protocol::Watch;
use serde_json::Value;
use tokio::time::{Instant, sleep_until, timeout};

use super::{api::Api, path::ApiPath};
use crate::wait::{self, TIME_LIMIT};

/// The length of a watch. A wait also ends on what no event shows, such as a lost host.
const LONGEST: Duration = Duration::from_secs(2);
/// The shortest pause, so that a busy cluster is not asked without end.
const MIN_PAUSE: Duration = Duration::from_millis(50);

/// Like [`wait::until_within`], for an attempt whose outcome depends on the `watched` objects.
pub async fn until<T>(
    api: &Api<'_>,
    watched: &[ApiPath],
    limit: Duration,
    attempt: impl AsyncFn() -> Result<Result<T, String>>,
) -> Result<T> {
    let mut watcher = Watcher::new(api, watched);
    wait::repeat(limit, attempt, async || watcher.pause().await).await
}

pub struct Watcher<'a> {
    api: &'a Api<'a>,
    watched: &'a [ApiPath],
    began: Instant,
    /// Of their collections, from before the caller last looked. So no change falls between a look and a watch.
    versions: Option<Result<Vec<String>>>,
}

impl<'a> Watcher<'a> {
    pub fn new(api: &'a Api<'a>, watched: &'a [ApiPath]) -> Self {
        Self {
            api,
            watched,
            began: Instant::now(),
            versions: None,
        }
    }

    /// Returns when another look is worth it. While the API cannot be watched, that is after a short while.
    pub async fn pause(&mut self) {
        let now = Instant::now();
        let shortest = MIN_PAUSE + (now - self.began).min(TIME_LIMIT) / 30;
        let length = match self.versions.take() {
            None => Duration::ZERO,
            Some(Ok(versions)) if self.stays_quiet(&versions).await => shortest.max(LONGEST),
            Some(_) => shortest,
        };
        sleep_until(now + length).await;
        let versions = try_join_all(self.watched.iter().map(|it| self.version(it)));
        let versions = timeout(LONGEST, versions).await;
        self.versions = Some(versions.unwrap_or_else(|late| Err(late.into())));
    }

    async fn version(&self, path: &ApiPath) -> Result<String> {
        let list: Value = self.api.get(&path.collection().limit(1)).await?;
        Ok(text(&list["metadata"]["resourceVersion"]).to_owned())
    }

    async fn stays_quiet(&self, versions: &[String]) -> bool {
        let watch = async |(path, version): (&ApiPath, &String)| {
            let address = self
                .api
                .current()
                .context("no control plane is up")?
                .address;
            let path = path.watch_url(version, LONGEST)?;
            self.api.agent()?.call(Watch { address, path }).await
        };
        let watches = FuturesUnordered::from_iter(self.watched.iter().zip(versions).map(watch));
        watches
            .all(async |had_event| matches!(had_event, Ok(false)))
            .await
    }
}
