//! Connects the engine to simulated agents, with the real frames and keys.

use std::{
    io,
    sync::{Arc, Mutex},
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use kbundle_bundles::Platform;
use kbundle_engine::transport::{Agent, Connection, Denial, HostKey, Streams, Transport};
use kbundle_manifests::inventory::Host;
use kbundle_protocol::{
    AgentError, ErrorKind, Request,
    frame::{self, Attachment, End, Envelope, Keys, Offer, Outcome},
};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    time::Instant,
};

use crate::{
    Fault, Result, World,
    agent::{Exchange, is_a_change},
};

pub struct Simulated(pub Arc<Mutex<World>>);

impl Transport for Simulated {
    fn connect<'a>(
        &'a self,
        host: &'a Host,
    ) -> LocalBoxFuture<'a, std::result::Result<Connection, Denial>> {
        async move {
            let ip = host.address.as_ref().and_then(|it| it.host.parse().ok());
            let index = ip.and_then(|ip| self.0.lock().unwrap().host_at(ip));
            let index = index.ok_or_else(|| Denial::Unreachable("it is off".to_owned()))?;
            let (own, other) = (Offer::new().unwrap(), Offer::new().unwrap());
            let public = own.public;
            let keys = own.agree(End::Operator, &other.public).unwrap();
            let (near, far) = tokio::io::duplex(1 << 20);
            tokio::spawn(serve(
                self.0.clone(),
                index,
                other.agree(End::Agent, &public).unwrap(),
                far,
            ));
            let (output, input) = tokio::io::split(near);
            let streams =
                Streams::new(Some(input), Some(output), Some(tokio::io::empty())).unwrap();
            Ok(Connection::new(
                Agent::new(streams, keys),
                Platform::Amd64,
                ip,
            ))
        }
        .boxed_local()
    }

    fn approve(&self, _: Vec<HostKey>) {}
}

async fn serve(
    world: Arc<Mutex<World>>,
    host: usize,
    keys: Keys,
    mut stream: DuplexStream,
) -> io::Result<()> {
    let start = Instant::now();
    loop {
        let mut header = [0; frame::HEADER_SIZE];
        stream.read_exact(&mut header).await?;
        let (message, size) = frame::lengths(header)?;
        if message == 0 {
            stream.write_all(&frame::HEARTBEAT_FRAME).await?;
            continue;
        }
        let mut bytes = vec![0; message + size];
        stream.read_exact(&mut bytes).await?;
        let attachment = bytes.split_off(message);
        let (Envelope { id, body }, attachment) = frame::decode(&keys, &bytes, attachment)?;
        let exchange = Exchange {
            host,
            keys: &keys,
            attachment,
            seconds: start.elapsed().as_secs(),
            cut: None,
        };
        let began = std::time::Instant::now();
        let Some(reply) = world.lock().unwrap().take(body, exchange) else {
            continue;
        };
        let body: Outcome = reply.map_err(|it| AgentError::new(ErrorKind::Other, it));
        let answer = frame::encode(&keys, Envelope { id, body }, Attachment::Plain(&[]))?;
        let carried = message + size + answer.len();
        world
            .lock()
            .unwrap()
            .traffic
            .count(carried, began.elapsed());
        stream.write_all(&answer).await?;
    }
}

impl World {
    /// `None` once the operator has been killed.
    fn take(&mut self, request: Request, mut exchange: Exchange) -> Option<Result<Value>> {
        if self.injection.is_dead {
            return None;
        }
        self.settle();
        if !is_a_change(&request) {
            return Some(self.answer(request, exchange));
        }
        match self.injection.strike() {
            Some(Fault::Failure(_)) => return Some(Err("an injected failure".to_owned())),
            Some(Fault::Kill(_)) => {
                exchange.cut = Some(self.injection.changes);
                self.injection.is_dead = true;
                self.injection.killed.notify_one();
            }
            None => {}
        }
        let (serving, name) = (self.serving(), self.hosts[exchange.host].name.clone());
        let reply = self.answer(request, exchange);
        self.is_settled = false;
        self.note_unreadable_secrets();
        if !self.may_stop && !serving.is_subset(&self.serving()) {
            let step = self.injection.steps.last().unwrap_or(&"no step");
            self.violations
                .push(format!("a change on {name} in {step} stopped the cluster"));
        }
        Some(reply).filter(|_| !self.injection.is_dead)
    }
}
