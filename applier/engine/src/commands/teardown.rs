//! What `remove`, `reset` and `restore` share.

use anyhow::Result;
use kbundle_planner::model::{HostId, data_dirs_of};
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
