//! HTTP health probes, each backend's on a thread of its own so that a dead one delays no other.

use std::{
    net::SocketAddr,
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::flags::Flags;
use crate::kube::http;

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
            .timeout_global(Some(flags.health_timeout))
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
                .map(|&server| scope.spawn(move || self.probe(server)))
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

    /// Probes each server once an interval, for as long as the reports are received.
    pub fn watch(&self, servers: &[SocketAddr], interval: Duration) -> Result<Receiver<Report>> {
        let (sender, reports) = mpsc::channel();
        for &server in servers {
            let (prober, sender) = (self.clone(), sender.clone());
            let watch = move || {
                let mut last_start = Instant::now();
                loop {
                    thread::sleep(interval.saturating_sub(last_start.elapsed()));
                    last_start = Instant::now();
                    if sender.send(prober.probe(server)).is_err() {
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

    fn probe(&self, server: SocketAddr) -> Report {
        let url = format!(
            "{}://{server}{}",
            self.flags.health_scheme, self.flags.health_path
        );
        let outcome = match self
            .client
            .get(url)
            .call()
            .map(|response| response.status().as_u16())
        {
            Ok(status) if status < 400 || self.flags.health_status.contains(&status) => Ok(()),
            Ok(status) => Err(format!("{} answers {status}", self.flags.health_path)),
            Err(ureq::Error::Timeout(_)) => {
                Err(format!("no answer within {:?}", self.flags.health_timeout))
            }
            Err(error) => Err(error.to_string()),
        };
        Report { server, outcome }
    }
}
