//! What a run installs: a bundle on its media, or one that the hosts' stores keep.

use anyhow::{Context, Result};
use kbundle_bundles::{Bundle, Digest, Lock, Pack, parse_contents};
use kbundle_protocol::ReadContents;

use crate::fleet::Fleet;

pub struct Supply<'a> {
    pub id: Digest,
    pub lock: Lock,
    /// `None` when hosts must make do with what they hold.
    pub media: Option<&'a Bundle>,
    /// The lock as it is stored.
    pub contents: Vec<u8>,
}

impl<'a> Supply<'a> {
    pub fn of(bundle: &'a Bundle) -> Self {
        Self {
            id: bundle.id(),
            lock: bundle.lock().clone(),
            media: Some(bundle),
            contents: bundle.contents().to_vec(),
        }
    }

    /// From the first host that keeps it.
    pub async fn stored(fleet: &Fleet<'_>, id: Digest) -> Result<Option<Self>> {
        for host in 0..fleet.hosts.len() {
            let contents = fleet.agent(host).call(ReadContents { bundle: id }).await?;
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
                }));
            }
        }
        Ok(None)
    }

    pub fn packs(&self) -> &'a [Pack] {
        self.media.map_or(&[], Bundle::packs)
    }
}
