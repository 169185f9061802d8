//! A connection to an agent, and the way to get one.

use std::{net::IpAddr, rc::Rc};

use futures_util::future::LocalBoxFuture;
use kbundle_bundles::Platform;
use kbundle_manifests::inventory::Host;

use super::{
    agent::Agent,
    denial::{Denial, HostKey},
    master::Master,
};

pub struct Connection {
    pub agent: Agent,
    pub platform: Platform,
    /// The host's address that SSH arrived on.
    pub arrival: Option<IpAddr>,
    /// Kept for as long as the agent runs.
    pub(super) _ssh: Option<(openssh::Child<Rc<openssh::Session>>, Master)>,
}

impl Connection {
    pub fn new(agent: Agent, platform: Platform, arrival: Option<IpAddr>) -> Self {
        Self {
            agent,
            platform,
            arrival,
            _ssh: None,
        }
    }

    pub async fn close(self) {
        self.agent.close().await;
    }
}

/// The way to each host's agent.
pub trait Transport {
    fn connect<'a>(&'a self, host: &'a Host) -> LocalBoxFuture<'a, Result<Connection, Denial>>;
    /// Lets the next attempts trust these keys, and add them to the known hosts.
    fn approve(&self, keys: Vec<HostKey>);
}
