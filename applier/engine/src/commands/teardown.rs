//! What `remove`, `reset` and `restore` share.

use anyhow::Result;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    model::{HostId, data_dirs_of},
};
use kbundle_protocol::Erase;

use crate::{operator::Event, session::Session, wait::CLEANING_TIME};

pub async fn erase(session: &Session<'_>, index: HostId) -> Result<()> {
    let (host, inventory) = (&session.fleet.hosts[index], session.access.inventory);
    let dirs = data_dirs_of(host, inventory);
    for left in session
        .fleet
        .agent(index)
        .send(Erase { dirs }, &[], CLEANING_TIME)
        .await?
    {
        let warning = format!("{}: {left}", host.name(inventory));
        session.access.operator.show(Event::Warning(&warning));
    }
    Ok(())
}

/// A problem unless the operator has named this cluster. A dry run names none.
pub fn check_confirmation(given: Option<&str>, cluster: &str) -> Option<Problem> {
    let given = given.filter(|&given| given != cluster)?;
    Some(Problem::new(
        Check::Confirm,
        format!("this is the cluster {cluster}, not {given}"),
        format!("check --hosts; if that is the cluster you mean, pass --confirm {cluster}"),
    ))
}
