//! Bringing bytes into the store, checked against what they should be.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use kbundle_bundles::{Blob, Digest, limits};

use crate::{
    builder::Builder,
    net::{ATTEMPTS, Request, url},
    progress::Tracked,
};

/// What is known of some content before it arrives.
#[derive(Debug, Clone, Copy)]
pub enum Expected {
    Nothing,
    /// From a checksum file or the manifest, which the text names.
    Checksum(Digest, &'static str),
    Pinned(Blob),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{what} differs from {by}\n  expected {expected}\n  found    {found}\nCheck the server or the file"
)]
pub struct WrongChecksum {
    what: String,
    by: &'static str,
    expected: Digest,
    found: Digest,
}

impl Expected {
    pub fn digest(self) -> Option<Digest> {
        match self {
            Self::Nothing => None,
            Self::Checksum(digest, _) | Self::Pinned(Blob { digest, .. }) => Some(digest),
        }
    }

    /// Where to stop reading. Wrong content is read on for a while, so as to show its digest.
    fn limit(self) -> u64 {
        match self {
            Self::Pinned(blob) => blob.size.min(limits::BLOB) + (256 << 20),
            _ => limits::BLOB,
        }
    }

    pub fn check(self, found: Blob, what: &str) -> Result<Blob> {
        ensure!(
            found.size < self.limit(),
            "{what} is far larger than its pin, or over the limit of {} GiB",
            limits::BLOB >> 30
        );
        match self {
            Self::Checksum(expected, by) if expected != found.digest => bail!(WrongChecksum {
                what: what.to_owned(),
                by,
                expected,
                found: found.digest
            }),
            Self::Pinned(blob) if blob != found => bail!(
                "{what} differs from its pin\n  expected {blob}\n  found    {found}\n\
                 Check the server or the file; if the change is meant, give its name to `kbundle lock --update`",
            ),
            _ => Ok(found),
        }
    }
}

impl Builder<'_> {
    fn stored(&self, expected: Expected) -> Option<Blob> {
        let found = self.store.find(expected.digest()?)?;
        expected.check(found, "").ok()
    }

    /// Copies from a local source, unless the store has the content.
    pub(crate) fn copy_in<R: Read>(
        &self,
        open: impl FnOnce() -> Result<R>,
        expected: Expected,
        what: &str,
    ) -> Result<Blob> {
        if let Some(blob) = self.stored(expected) {
            return Ok(blob);
        }
        let found = self.store.add(open()?.take(expected.limit()));
        expected.check(
            found.with_context(|| format!("copying {what} into the store"))?,
            what,
        )
    }

    /// Downloads, unless the store has the content. Resumes what this or an earlier run began.
    pub(crate) fn download(
        &self,
        request: &Request,
        expected: Expected,
        label: &str,
    ) -> Result<Blob> {
        let key = expected
            .digest()
            .unwrap_or_else(|| Digest::of(&request.url));
        let claim = self.store.claim(key)?;
        if let Some(blob) = self.stored(expected) {
            return Ok(blob);
        }
        if self.store.path(key).exists() {
            self.observer.warn(&format!(
                "the store's copy of {label} is damaged; fetching it again"
            ));
        }
        let partial = &claim.partial;
        let mut resume = expected.digest().is_some() && partial.exists();
        loop {
            let mut file = File::options()
                .create(true)
                .append(true)
                .read(true)
                .open(partial)?;
            if !resume {
                file.set_len(0)?;
            }
            self.receive(request, &mut file, expected, label, partial)?;
            file.rewind()?;
            match expected.check(Blob::of_reader(file)?, &url::shown(&request.url)) {
                Ok(blob) => return Ok(self.store.adopt(partial, blob).map(|()| blob)?),
                // The earlier run's bytes may be the wrong ones.
                Err(_) if resume => resume = false,
                Err(error) => {
                    fs::remove_file(partial)?;
                    return Err(error);
                }
            }
        }
    }

    fn receive(
        &self,
        request: &Request,
        file: &mut File,
        expected: Expected,
        label: &str,
        path: &Path,
    ) -> Result<()> {
        let (mut attempt, mut furthest) = (0, 0);
        loop {
            let mut held = file.metadata()?.len();
            let mut ranged = request.clone();
            // Without a digest, nothing would show that two halves belong to different files.
            if held > 0 && expected.digest().is_some() {
                ranged = ranged.header("range", format!("bytes={held}-"));
            }
            let response = self.network.send(&ranged)?;
            if held > 0 && response.status() == 416 {
                return Ok(());
            }
            let response = response.success()?;
            if response.status() != 206 {
                file.set_len(0)?;
                held = 0;
            }
            let total = response.length().map(|length| length.saturating_add(held));
            let task = self.observer.task(&format!("Fetching {label}"), total);
            task.advance(held);
            let body = response
                .into_reader()
                .take(expected.limit().saturating_sub(held));
            let copied = copy(Tracked(body, &*task), file);
            let Some(broken) = copied.with_context(|| format!("writing {}", path.display()))?
            else {
                return Ok(());
            };
            let reached = file.metadata()?.len();
            attempt = if reached > furthest { 1 } else { attempt + 1 };
            furthest = furthest.max(reached);
            if attempt == ATTEMPTS {
                let url = url::shown(&request.url);
                bail!("{url} keeps breaking off: {broken}; run again to resume");
            }
            self.network
                .back_off(&request.url, &broken.to_string(), attempt, None);
        }
    }
}

/// Fails if writing does. A failure to read is returned as a value, since it can be resumed.
fn copy(mut from: impl Read, to: &mut impl Write) -> io::Result<Option<io::Error>> {
    let mut buffer = vec![0; 1 << 17];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(None),
            Ok(read) => to.write_all(&buffer[..read])?,
            Err(error) => return Ok(Some(error)),
        }
    }
}
