//! HTTP health probes, each backend's on a thread of its own so that a dead one delays no other.

use std::{
    net::{SocketAddr, TcpStream},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::flags::Flags;
use crate::kube::http;

/// How many times the timeout a backend gets to answer after a failure. It may only be slow, and so may this host.
const SECOND_CHANCE: u32 = 10;

#[derive(Clone)]
pub struct Report {
    pub server: SocketAddr,
    pub outcome: Result<(), String>,
}

#[derive(Clone)]
pub struct Prober {
    client: ureq::Agent,
    flags: Flags,
}

impl Prober {
    pub fn new(flags: &Flags) -> Self {
        // A probe carries no credentials, and clients verify the server themselves through the VIP.
        let tls = http::tls().disable_verification(true).build();
        let config = ureq::Agent::config_builder()
            .tls_config(tls)
            .http_status_as_error(false)
            .max_redirects(0)
            // The question is whether a new, direct connection works.
            .max_idle_connections(0)
            .proxy(None)
            .user_agent("kbundle-keeper")
            .build();
        Self {
            client: http::agent(config),
            flags: flags.clone(),
        }
    }

    pub fn probe_all(&self, servers: &[SocketAddr]) -> Vec<Report> {
        thread::scope(|scope| {
            let probes: Vec<_> = servers
                .iter()
                .map(|&server| scope.spawn(move || self.probe(server, false)))
                .collect();
            probes
                .into_iter()
                .map(|probe| {
                    probe
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        })
    }

    /// Goes on probing each server once an interval, for as long as the reports are received.
    pub fn watch(&self, first: &[Report], interval: Duration) -> Result<Receiver<Report>> {
        let (sender, reports) = mpsc::channel();
        for report in first {
            let (server, mut has_failed) = (report.server, report.outcome.is_err());
            let (prober, sender) = (self.clone(), sender.clone());
            let watch = move || {
                let mut last_start = Instant::now();
                loop {
                    thread::sleep(interval.saturating_sub(last_start.elapsed()));
                    last_start = Instant::now();
                    let report = prober.probe(server, has_failed);
                    has_failed = report.outcome.is_err();
                    if sender.send(report).is_err() {
                        return;
                    }
                }
            };
            thread::Builder::new()
                .spawn(watch)
                .with_context(|| format!("cannot start probing {server}"))?;
        }
        Ok(reports)
    }

    fn probe(&self, server: SocketAddr, has_failed: bool) -> Report {
        let timeout = self.flags.health_timeout;
        // Kernels make a connection however busy their programs are, so a dead backend gets no more time.
        let outcome = match has_failed {
            true => TcpStream::connect_timeout(&server, timeout)
                .map_err(|error| error.to_string())
                .and_then(|_| self.ask(server, SECOND_CHANCE * timeout)),
            false => self.ask(server, timeout),
        };
        Report { server, outcome }
    }

    fn ask(&self, server: SocketAddr, timeout: Duration) -> Result<(), String> {
        let Flags {
            health_scheme,
            health_path,
            health_status,
            ..
        } = &self.flags;
        let request = self
            .client
            .get(format!("{health_scheme}://{server}{health_path}"));
        let response = request
            .config()
            .timeout_global(Some(timeout))
            .build()
            .call();
        match response.map(|it| it.status().as_u16()) {
            Ok(status) if status < 400 || health_status.contains(&status) => Ok(()),
            Ok(status) => Err(format!("{health_path} answers {status}")),
            Err(ureq::Error::Timeout(_)) => Err(format!("no answer within {timeout:?}")),
            Err(error) => Err(error.to_string()),
        }
    }
}
