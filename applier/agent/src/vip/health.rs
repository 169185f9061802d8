//! From probes' results to each backend's standing.

use std::net::SocketAddr;

use super::probe::Report;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendState {
    Serving,
    /// Gets no new connections and keeps those it has.
    Draining,
    /// Its connections are ended too, so that their clients try again elsewhere.
    Dropped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backend {
    pub server: SocketAddr,
    pub standing: BackendState,
}

pub struct Health {
    /// What each backend's own probes have earned it.
    earned: Vec<Backend>,
}

impl Health {
    pub fn new(servers: &[SocketAddr]) -> Self {
        let earned = servers.iter().map(|&server| Backend {
            server,
            standing: BackendState::Serving,
        });
        Self {
            earned: earned.collect(),
        }
    }

    /// Returns what changed, in words for the log.
    pub fn record(&mut self, Report { server, outcome }: Report) -> Vec<String> {
        let all_failed_before = self.all_fail();
        let Some(backend) = self
            .earned
            .iter_mut()
            .find(|backend| backend.server == server)
        else {
            return Vec::new();
        };
        let (standing, change) = match (backend.standing, outcome) {
            (BackendState::Serving, Ok(())) | (BackendState::Dropped, Err(_)) => return Vec::new(),
            (_, Ok(())) => (BackendState::Serving, format!("{server} is healthy again")),
            (BackendState::Serving, Err(cause)) => (
                BackendState::Draining,
                format!("{server} failed a probe, draining it: {cause}"),
            ),
            (BackendState::Draining, Err(cause)) => (
                BackendState::Dropped,
                format!("{server} failed again, dropping it: {cause}"),
            ),
        };
        backend.standing = standing;
        let mut changes = vec![change];
        if self.all_fail() && !all_failed_before {
            changes.push("every backend fails, so none is dropped until one is healthy".to_owned());
        }
        changes
    }

    /// When every probe fails, the fault may be the probes' (a slow node, a closed health path), so none is dropped.
    /// Those that have failed only once are the likelier to work.
    pub fn backends(&self) -> Vec<Backend> {
        let mut backends = self.earned.clone();
        if self.all_fail() {
            let has_hope = backends
                .iter()
                .any(|it| it.standing == BackendState::Draining);
            for backend in &mut backends {
                backend.standing = match backend.standing {
                    BackendState::Dropped if has_hope => BackendState::Draining,
                    _ => BackendState::Serving,
                };
            }
        }
        backends
    }

    fn all_fail(&self) -> bool {
        self.earned
            .iter()
            .all(|backend| backend.standing != BackendState::Serving)
    }
}

#[cfg(test)]
mod tests {
    use super::{
        BackendState::{Draining, Dropped, Serving},
        *,
    };

    fn server(port: u16) -> SocketAddr {
        ([192, 0, 2, 1], port).into()
    }

    /// The standings after one more probe, and how many lines it logged.
    fn probe(health: &mut Health, port: u16, healthy: bool) -> (Vec<BackendState>, usize) {
        let outcome = if healthy {
            Ok(())
        } else {
            Err("refused".to_owned())
        };
        let changes = health.record(Report {
            server: server(port),
            outcome,
        });
        (
            health
                .backends()
                .iter()
                .map(|backend| backend.standing)
                .collect(),
            changes.len(),
        )
    }

    #[test]
    fn one_failure_drains_two_drop_and_success_restores() {
        let health = &mut Health::new(&[server(1), server(2)]);
        assert_eq!(probe(health, 1, true), (vec![Serving, Serving], 0));
        assert_eq!(probe(health, 1, false), (vec![Draining, Serving], 1));
        assert_eq!(probe(health, 1, true), (vec![Serving, Serving], 1));
        assert_eq!(probe(health, 1, false), (vec![Draining, Serving], 1));
        assert_eq!(probe(health, 1, false), (vec![Dropped, Serving], 1));
        assert_eq!(probe(health, 1, false), (vec![Dropped, Serving], 0));
        assert_eq!(probe(health, 1, true), (vec![Serving, Serving], 1));
    }

    #[test]
    fn none_is_dropped_while_all_fail() {
        let health = &mut Health::new(&[server(1), server(2)]);
        probe(health, 1, false);
        assert_eq!(probe(health, 2, false), (vec![Serving, Serving], 2));
        assert_eq!(probe(health, 1, false), (vec![Draining, Serving], 1));
        assert_eq!(probe(health, 2, false), (vec![Serving, Serving], 1));
        assert_eq!(probe(health, 2, true), (vec![Dropped, Serving], 1));
    }
}
