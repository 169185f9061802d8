//! The runs that the hosts have on record.

use futures_util::future::join_all;
use kbundle_manifests::Check;
use kbundle_planner::{Problem, model::HostHealth};
use kbundle_protocol::{ReadRuns, RunRecord};
use serde::Serialize;

use crate::session::Session;

/// A run that ended differently on some hosts has an entry for each result.
#[derive(Debug, Serialize)]
pub struct PastRun {
    #[serde(flatten)]
    pub record: RunRecord,
    pub hosts: Vec<String>,
}

/// Oldest first, and a problem for each host whose record is unreadable.
pub async fn read(session: &Session<'_>, hosts: &[HostHealth<'_>]) -> (Vec<PastRun>, Vec<Problem>) {
    let records = join_all(
        hosts
            .iter()
            .map(|health| session.fleet.agent(health.host.id).call(ReadRuns {})),
    )
    .await;
    let (mut runs, mut problems) = (Vec::<PastRun>::new(), Vec::new());
    for (health, records) in hosts.iter().zip(records) {
        let records = records.unwrap_or_else(|error| {
            problems.push(
                Problem::new(
                    Check::Runs,
                    error,
                    "move that file away to start a new record",
                )
                .on(&health.name),
            );
            Vec::new()
        });
        for record in records {
            match runs.iter_mut().find(|run| run.record == record) {
                Some(run) => run.hosts.push(health.name.clone()),
                None => runs.push(PastRun {
                    record,
                    hosts: vec![health.name.clone()],
                }),
            }
        }
    }
    runs.sort_by(|one, other| one.record.started.cmp(&other.record.started));
    (runs, problems)
}
