//! Holds the floating IP while this control plane holds its Lease.

use std::{
    net::IpAddr,
    sync::mpsc::{self, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use kbundle_protocol::Server;
use serde_json::Value;

use super::lease::Lease;
use crate::{
    kube::{control_plane::ControlPlane, http::Json},
    net::{floating, neighbours},
};

const ROUND: Duration = Duration::from_millis(500);
/// A request that is under way as etcd's leader dies is never answered.
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// The holder gives the address up this long after it began its last renewal. The others wait longer.
const HELD: Duration = Duration::from_millis(2600);
const TAKEN: Duration = Duration::from_secs(3);

/// Until when the address is this host's. A time that has passed takes it away.
type Claim = Instant;

/// The election has a thread of its own, so that no request can delay giving the address up.
pub fn run(ip: IpAddr) -> ! {
    let (claims, news) = mpsc::channel();
    thread::spawn(move || elect(&claims));
    let (mut until, mut rounds, mut reported) = (Instant::now(), 0u64, None);
    loop {
        let left = until.saturating_duration_since(Instant::now());
        let result = match left.is_zero() {
            true if rounds == 0 && reported.is_some() => Ok(()),
            true => floating::give_up(ip),
            // Often at first, and then now and again for a neighbour that has missed it.
            false if rounds < 4 || rounds % 20 == 0 => {
                floating::hold(ip).and_then(|()| neighbours::announce(ip))
            }
            false => floating::hold(ip),
        };
        rounds = if left.is_zero() { 0 } else { rounds + 1 };
        let state = match result {
            Ok(()) if left.is_zero() => format!("{ip} is not held here"),
            Ok(()) => format!("{ip} is held here"),
            Err(error) => format!("{error:#}"),
        };
        if reported.as_ref() != Some(&state) {
            eprintln!("{}", reported.insert(state));
        }
        until = news
            .recv_timeout(if left.is_zero() {
                Duration::from_secs(3600)
            } else {
                left
            })
            .unwrap_or(until);
    }
}

fn elect(claims: &Sender<Claim>) -> ! {
    let mut lease = Lease::new("kbundle-floating-ip", TAKEN);
    loop {
        let began = Instant::now();
        // After any failure it starts afresh, with the certificates and the address that the host has then.
        take_part(&mut lease, claims).ok();
        thread::sleep((ROUND / 2).saturating_sub(began.elapsed()));
    }
}

fn take_part(lease: &mut Lease, claims: &Sender<Claim>) -> Result<()> {
    let host = ControlPlane::find()?;
    let (api, node) = (
        Json::new(Server::Api, host.api, TIME_LIMIT)?,
        &host.membership.node,
    );
    let mut holds = true;
    loop {
        let began = Instant::now();
        // An API server that is stopping serves on for a moment, which is enough to hand over.
        if holds && api.send("GET", "/readyz/shutdown", &Value::Null)?.0 == 500 {
            claims.send(began)?;
            lease.release(&api, node)?;
        }
        holds = lease.claim(&api, node, &|| api.get("/readyz").is_ok())?;
        claims.send(if holds { began + HELD } else { began })?;
        thread::sleep(ROUND.saturating_sub(began.elapsed()));
    }
}
