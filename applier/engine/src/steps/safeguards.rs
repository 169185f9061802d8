//! Sets the safeguards that the cluster lacks.

use anyhow::Result;
use futures_util::future::try_join_all;
use kbundle_planner::{
    kube::admission::fence_name,
    plan::apply::{Safeguard, safeguards},
};
use kbundle_protocol::NoteSigners;

use super::{context::ApplyContext, dns};
use crate::kube::{admission, node_access};

pub async fn set(run: &ApplyContext<'_>) -> Result<()> {
    for safeguard in safeguards(run.desired) {
        match safeguard {
            Safeguard::RequireSigners => write_record(run).await?,
            Safeguard::RefuseNetworkPolicies(refused) => {
                admission::set_network_policies_refused(run.api, refused).await?
            }
            Safeguard::DnsBudget => dns::give_budget(run).await?,
            Safeguard::ShareNodes => node_access::grant(run.api).await?,
            Safeguard::Unfence(node) => admission::lift(run.api, &fence_name(&node)).await?,
        }
    }
    Ok(())
}

/// Writes the cluster's record with the run's signers, if it has any. The control planes note them first, for a restore.
pub async fn write_record(run: &ApplyContext<'_>) -> Result<()> {
    let mut record = run.record.borrow().clone();
    if run.desired.signers.is_some() && run.desired.signers != record.signers {
        record.signers.clone_from(&run.desired.signers);
        record.signers_serial += 1;
    }
    let signers = record.noted_signers();
    let keepers = run
        .desired
        .selected()
        .filter(|it| it.is_control_plane() && it.facts().receipt.signers != signers);
    try_join_all(keepers.map(|node| {
        run.agent(node).call(NoteSigners {
            signers: signers.clone(),
        })
    }))
    .await?;
    run.amend_record(|it| (it.signers, it.signers_serial) = (record.signers, record.signers_serial))
        .await
}
