//! What a run installs: a bundle on its media, or one that the hosts' stores keep.

use std::{cell::Cell, collections::BTreeSet};

use anyhow::{Context, Result};
use kbundle_bundles::{Bundle, Digest, Lock, Pack, parse_contents};
use kbundle_manifests::Check;
use kbundle_planner::{Problem, diff::bundle::BundleInUse};
use kbundle_protocol::ReadContents;

use crate::{fleet::Fleet, operator::Error};

/// Reads all of a bundle's media, and fails if they are damaged. A run with nothing to do is spared it.
pub type MediaCheck = Box<dyn FnOnce() -> Result<()> + Send>;

pub struct BundleSource<'a> {
    pub id: Digest,
    pub lock: Lock,
    /// `None` when hosts must make do with what they hold.
    pub media: Option<&'a Bundle>,
    /// The lock as it is stored.
    pub contents: Vec<u8>,
    pub check: Cell<Option<MediaCheck>>,
}

impl<'a> BundleSource<'a> {
    pub fn of(bundle: &'a Bundle) -> Self {
        Self {
            id: bundle.id(),
            lock: bundle.lock().clone(),
            media: Some(bundle),
            contents: bundle.contents().to_vec(),
            check: Cell::default(),
        }
    }

    /// A bundle without its media, from the first host that keeps it.
    pub async fn stored(fleet: &Fleet<'_>, id: Digest) -> Result<Option<Self>> {
        for host in &fleet.hosts {
            let contents = fleet
                .agent(host.id)
                .call(ReadContents { bundle: id })
                .await?;
            if let Some(contents) = contents
                .map(String::into_bytes)
                .filter(|contents| Digest::of(contents) == id)
            {
                let lock = parse_contents(&contents)
                    .with_context(|| format!("reading bundle {}", id.short()))?;
                return Ok(Some(Self {
                    id,
                    lock,
                    media: None,
                    contents,
                    check: Cell::default(),
                }));
            }
        }
        Ok(None)
    }

    /// The stored bundle whose ID starts so. Where signers are named, only one that a host has run will do:
    /// its signature was checked then, and cannot be without the media.
    pub async fn recalled(
        fleet: &Fleet<'_>,
        digits: &str,
        must_have_run: bool,
    ) -> Result<Self, Error> {
        let known = fleet.hosts.iter().flat_map(|host| {
            host.facts
                .bundles
                .iter()
                .filter(move |id| !must_have_run || host.facts.receipt.has_run(**id))
        });
        let known: BTreeSet<_> = known.copied().collect();
        let found = match known
            .iter()
            .filter(|id| id.hex().starts_with(digits))
            .collect::<Vec<_>>()[..]
        {
            [&id] => Self::stored(fleet, id).await?,
            _ => None,
        };
        let known: Vec<_> = known.iter().map(Digest::short).collect();
        let remedy = match known.is_empty() {
            true => "give the bundle's file".to_owned(),
            false => format!("give the bundle's file, or one of: {}", known.join(", ")),
        };
        Ok(found.ok_or_else(|| {
            Problem::new(
                Check::Bundle,
                format!("no file is named {digits}, and no host keeps such a bundle"),
                remedy,
            )
        })?)
    }

    pub async fn check_media(&self) -> Result<(), Error> {
        let Some(check) = self.check.take() else {
            return Ok(());
        };
        // On a thread of its own, so that heartbeats go on.
        let checked = tokio::task::spawn_blocking(check).await;
        let remedy = "check the copy that you bring next with `kbundle verify`";
        let damaged = |error| Problem::new(Check::Bundle, error, remedy);
        Ok(checked.context("checking the bundle")?.map_err(damaged)?)
    }

    pub fn summary(&self) -> BundleInUse {
        BundleInUse {
            id: self.id,
            name: self.lock.name.clone(),
            version: self.lock.version.clone(),
            kubernetes: self.lock.kubernetes.to_string(),
        }
    }

    pub fn packs(&self) -> &'a [Pack] {
        self.media.map_or(&[], Bundle::packs)
    }
}
