//! Finds out whether hosts can reach each other's ports.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use kbundle_protocol::ConnectError;

use crate::host::command;

/// Long enough for a lost SYN to be sent again twice.
const TIME_LIMIT: Duration = Duration::from_secs(4);
const AT_ONCE: usize = 64;

/// The kernel completes handshakes by itself, so nothing needs to accept.
/// A port that is taken has a listener already.
pub fn listen(addresses: &[SocketAddr]) -> impl Iterator<Item = TcpListener> {
    addresses
        .iter()
        .filter_map(|address| TcpListener::bind(address).ok())
}

/// Why each target that failed did so.
pub fn probe(targets: &[String]) -> BTreeMap<String, ConnectError> {
    let mut failures = BTreeMap::new();
    for batch in targets.chunks(AT_ONCE) {
        thread::scope(|scope| {
            let attempts: Vec<_> = batch
                .iter()
                .map(|target| (target, scope.spawn(|| connect(target))))
                .collect();
            for (target, attempt) in attempts {
                if let Ok(Err(error)) = attempt.join() {
                    let kind = error.downcast_ref().map(io::Error::kind);
                    let refused = kind == Some(io::ErrorKind::ConnectionRefused);
                    failures.insert(
                        target.clone(),
                        ConnectError {
                            refused,
                            message: format!("{error:#}"),
                        },
                    );
                }
            }
        });
    }
    failures
}

fn connect(target: &str) -> Result<()> {
    TcpStream::connect_timeout(&resolve(target)?, TIME_LIMIT)?;
    Ok(())
}

/// A static program cannot use the host's name services, but `getent` can.
pub fn resolve(target: &str) -> Result<SocketAddr> {
    if let Ok(address) = target.parse() {
        return Ok(address);
    }
    let (name, port) = target.rsplit_once(':').context("it has no port")?;
    let answer = command::run("getent", &["ahosts", "--", name]).unwrap_or_default();
    let address = answer
        .split_whitespace()
        .next()
        .and_then(|first| first.parse::<IpAddr>().ok());
    Ok((address.context("the name does not resolve")?, port.parse()?).into())
}
