//! The node's registry: it serves the store's images on loopback, read-only, by the OCI distribution protocol.

mod http;
pub mod misses;
mod routes;
#[cfg(test)]
mod tests;

use std::{net::TcpListener, thread, time::Duration};

use anyhow::{Context, Result};
use kbundle_protocol::NODE_REGISTRY;

use crate::{net, store::Store};

/// Each takes one connection at a time. containerd fetches three layers of an image at once.
const WORKERS: usize = 16;

pub fn run(store: Store) -> Result<()> {
    let listener = TcpListener::bind(NODE_REGISTRY)
        .with_context(|| format!("listening on {NODE_REGISTRY}"))?;
    net::notify_ready()?;
    serve(&listener, store);
    Ok(())
}

fn serve(listener: &TcpListener, store: Store) {
    let registry = routes::Registry::new(store);
    let work = || {
        for connection in listener.incoming() {
            match connection {
                // A client that leaves early knows it.
                Ok(connection) => {
                    _ = http::exchange(connection, |request| registry.answer(request))
                }
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    };
    thread::scope(|scope| (0..WORKERS).for_each(|_| _ = scope.spawn(work)));
}
