//! A pack on its way in: a file that one writer extends, and that readers follow.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use kbundle_bundles::{Blob, Digest};

use crate::{host::files, store::blobs};

pub struct Arrival {
    pub pack: Blob,
    path: PathBuf,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    held: u64,
    /// Opened at its first use, as a bundle may have thousands.
    file: Option<Arc<File>>,
    /// Why nothing more can be written or read.
    ended: Option<String>,
}

impl Arrival {
    /// Goes on from what an earlier transfer left at `path`.
    pub fn expect(pack: Blob, path: PathBuf) -> Self {
        let held = blobs::length(&path).filter(|&held| held <= pack.size);
        Self {
            pack,
            path,
            state: Mutex::new(State {
                held: held.unwrap_or(0),
                file: None,
                ended: None,
            }),
            changed: Condvar::new(),
        }
    }

    pub fn held(&self) -> u64 {
        lock(&self.state).held
    }

    /// Adds bytes to the pack. A failure reaches the readers too, who would otherwise wait for good.
    pub fn append(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut state = lock(&self.state);
        let written = self.write(&mut state, offset, bytes);
        if let Err(error) = &written {
            state.ended.get_or_insert(format!("{error:#}"));
        }
        self.changed.notify_all();
        written
    }

    fn write(&self, state: &mut State, offset: u64, bytes: &[u8]) -> Result<()> {
        let file = self.file(state)?;
        let end = state.held + bytes.len() as u64;
        ensure!(offset == state.held, "its bytes came out of order");
        ensure!(end <= self.pack.size, "more was sent than the pack holds");
        file.write_all_at(bytes, offset)
            .with_context(|| format!("writing to {}", self.path.display()))?;
        state.held = end;
        Ok(())
    }

    fn file(&self, state: &mut State) -> Result<Arc<File>> {
        if let Some(cause) = &state.ended {
            bail!("{cause}");
        }
        if let Some(file) = &state.file {
            return Ok(file.clone());
        }
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(state.held == 0)
            .open(&self.path);
        let file = file.with_context(|| format!("opening {}", self.path.display()))?;
        Ok(state.file.insert(Arc::new(file)).clone())
    }

    /// Reads what is there from `offset` on. Zero means that nothing came in time.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8], patience: Duration) -> Result<usize> {
        let is_dry = |state: &mut State| state.held <= offset && state.ended.is_none();
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.state), patience, is_dry);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if is_dry(&mut state) {
            return Ok(0);
        }
        let file = self.file(&mut state)?;
        let length = (state.held - offset).min(buffer.len() as u64) as usize;
        drop(state);
        file.read_exact_at(&mut buffer[..length], offset)
            .with_context(|| format!("reading {}", self.path.display()))?;
        Ok(length)
    }

    /// All of the pack, waiting for what has not come yet.
    pub fn reader(&self) -> impl Read {
        Follower {
            arrival: self,
            offset: 0,
        }
    }

    pub fn abandon(&self) {
        let mut state = lock(&self.state);
        state.file = None;
        state
            .ended
            .get_or_insert_with(|| "the transfer was ended".to_owned());
        self.changed.notify_all();
    }

    /// Deletes the pack's file.
    /// A pack that is passed on lives on as an open file without a name, so it goes with the agent, however that ends.
    pub fn remove(&self, pass_on: bool) -> Result<()> {
        if !pass_on {
            self.abandon();
        }
        files::remove(&self.path)
    }
}

struct Follower<'a> {
    arrival: &'a Arrival,
    offset: u64,
}

impl Read for Follower<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = 0;
        while count == 0 && !buffer.is_empty() && self.offset < self.arrival.pack.size {
            let read = self
                .arrival
                .read_at(self.offset, buffer, Duration::from_secs(60));
            count = read.map_err(|error| io::Error::other(format!("{error:#}")))?;
        }
        self.offset += count as u64;
        Ok(count)
    }
}

#[derive(Clone, Default)]
pub struct Arrivals(pub Arc<Mutex<BTreeMap<Digest, Arc<Arrival>>>>);

impl Arrivals {
    pub fn get(&self, pack: Digest) -> Result<Arc<Arrival>> {
        let found = lock(&self.0).get(&pack).cloned();
        found.context("the pack is not expected")
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
