//! A command's time with the hosts: connected, listening for Ctrl-C and SIGTERM, and closed whatever happens.

use anyhow::Context;
use kbundle_manifests::inventory::Role;
use kbundle_planner::{
    Problem,
    kube::ClusterState,
    model::{identity, membership},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::Mutex,
};

use crate::{
    fleet::{Access, Fleet},
    kube::{self, api::Api},
    operator::Error,
};

pub struct Session<'a> {
    pub access: &'a Access<'a>,
    pub fleet: &'a Fleet<'a>,
    pub api: Api<'a>,
    interrupts: &'a Interrupts,
}

/// Runs a command in a session. With `lock`, no other run can change the managed hosts until this one ends.
pub async fn with_hosts<T>(
    access: &Access<'_>,
    lock: bool,
    command: impl AsyncFnOnce(&Session<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    let interrupts = Interrupts::listen()?;
    let fleet = interrupts.guard(Fleet::connect(access, lock)).await?;
    let result = {
        let session = Session {
            access,
            fleet: &fleet,
            api: Api::new(&fleet),
            interrupts: &interrupts,
        };
        Box::pin(command(&session)).await
    };
    fleet.close().await;
    result
}

impl Session<'_> {
    /// Runs work until Ctrl-C. `None` if a signal came first. The work is dropped then.
    pub fn race<T>(&self, work: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
        self.interrupts.race(Box::pin(work))
    }

    /// Runs work that changes nothing, and turns Ctrl-C into an error.
    pub fn guard<T>(
        &self,
        work: impl Future<Output = Result<T, impl Into<Error>>>,
    ) -> impl Future<Output = Result<T, Error>> {
        // On the heap, or each layer around it would hold a copy and overflow the stack.
        let work = Box::pin(work);
        self.interrupts
            .guard(async { work.await.map_err(Into::into) })
    }

    /// Stops if there is a problem, or a host has turned kbundle away. Hosts that are down are not listed as blockers.
    pub fn refuse(&self, problems: impl IntoIterator<Item = Problem>) -> Result<(), Error> {
        let all = Problem::merged(self.fleet.blockers.iter().cloned().chain(problems));
        match all.is_empty() {
            true => Ok(()),
            false => Err(Error::Blocked(all)),
        }
    }

    /// [`Self::guard`], for work that cannot fail.
    pub async fn look<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        self.interrupts.guard(async { Ok(work.await) }).await
    }

    /// Reads the cluster's state. `None` when no control plane is part of a cluster.
    pub async fn find_cluster(&self) -> Result<Option<ClusterState>, Error> {
        let read = kube::read(self.fleet, &self.api, &self.access.operator);
        let cluster = self
            .guard(async { read.await.map_err(|problem| self.blocked(vec![problem])) })
            .await?;
        match cluster
            .as_ref()
            .map(|cluster| identity::unregistered(&self.fleet.hosts, &cluster.nodes))
        {
            Some(strangers) if !strangers.is_empty() => Err(self.blocked(strangers)),
            _ => Ok(cluster),
        }
    }

    pub async fn cluster(&self) -> Result<ClusterState, Error> {
        if self.fleet.is_misdescribed {
            return Err(self.blocked(Vec::new()));
        }
        self.find_cluster().await?.ok_or_else(|| self.no_cluster())
    }

    pub fn no_cluster(&self) -> Error {
        self.blocked(vec![membership::absence(&self.fleet.hosts)])
    }

    /// These problems, with those of the hosts that refused or that are missed.
    pub fn blocked(&self, problems: Vec<Problem>) -> Error {
        let absent = self
            .fleet
            .absent
            .iter()
            .filter(|absent| absent.selected || absent.host.role == Role::ControlPlane);
        let unreachable = absent.filter_map(|absent| absent.unreachable.clone());
        Error::Blocked(Problem::merged(
            self.fleet
                .blockers
                .iter()
                .cloned()
                .chain(unreachable)
                .chain(problems),
        ))
    }
}

/// Remembers a signal that comes while nobody waits for it.
pub struct Interrupts(Mutex<[Signal; 2]>);

impl Interrupts {
    pub fn listen() -> Result<Self, Error> {
        let listen = |kind| signal(kind).context("listening for signals");
        Ok(Self(Mutex::new([
            listen(SignalKind::interrupt())?,
            listen(SignalKind::terminate())?,
        ])))
    }

    async fn next(&self) {
        let [interrupt, terminate] = &mut *self.0.lock().await;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }

    pub async fn race<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.next() => None,
            result = work => Some(result),
        }
    }

    async fn guard<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        self.race(work).await.ok_or(Error::Interrupted)?
    }
}
