//! Takes packs in, from the operator or from another host, and unpacks and passes on each while it still arrives.

mod arrival;
mod relay;
#[cfg(test)]
mod tests;
mod unpack;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use arrival::{Arrival, Arrivals, lock};
use kbundle_bundles::Blob;
use kbundle_protocol::{FetchPack, JoinRelay, Unpack, WritePack};

use super::blobs::Store;

#[derive(Default)]
pub struct Transfers {
    arrivals: Arrivals,
    /// Its lock keeps to one pack at a time, whose window is most of the agent's memory.
    unpacker: Mutex<unpack::Unpacker>,
    relay: Mutex<Option<relay::Relay>>,
}

impl Transfers {
    pub fn open(&self, store: &Store, packs: &[Blob]) -> Result<Vec<u64>> {
        store.create()?;
        let mut arrivals = lock(&self.arrivals.0);
        let open = |&pack: &Blob| {
            let new = || Arc::new(Arrival::expect(pack, store.partial(pack.digest)));
            arrivals.entry(pack.digest).or_insert_with(new).held()
        };
        Ok(packs.iter().map(open).collect())
    }

    pub fn write(&self, call: &WritePack, bytes: &[u8]) -> Result<()> {
        self.arrivals
            .get(call.pack.digest)?
            .append(call.offset, bytes)
    }

    pub fn unpack(&self, store: &Store, call: &Unpack) -> Result<()> {
        let arrival = self.arrivals.get(call.pack.compressed.digest)?;
        lock(&self.unpacker).unpack(store, &arrival, &call.pack, &call.wanted)?;
        arrival.remove(call.pass_on)
    }

    pub fn join_relay(&self, call: &JoinRelay) -> Result<Option<String>> {
        let mut relay = lock(&self.relay);
        let station = relay.insert(relay::Relay::new(call)?);
        if call.takers.is_empty() {
            return Ok(None);
        }
        let listening = station.listen(call, self.arrivals.clone());
        Ok(listening.err().map(|error| format!("{error:#}")))
    }

    pub fn fetch(&self, call: &FetchPack) -> Result<()> {
        let client = lock(&self.relay).as_ref().map(relay::Relay::client);
        let client = client.context("this host is in no relay")?;
        relay::fetch(client, call.from, &*self.arrivals.get(call.pack.digest)?)
    }

    pub fn close(&self, suspect: bool) -> Result<()> {
        let arrivals = std::mem::take(&mut *lock(&self.arrivals.0));
        arrivals.values().for_each(|arrival| arrival.abandon());
        lock(&self.relay)
            .take()
            .map_or(Ok(()), relay::Relay::close)?;
        let mut discarded = arrivals.values().filter(|_| suspect);
        discarded.try_for_each(|arrival| arrival.remove(false))
    }
}
