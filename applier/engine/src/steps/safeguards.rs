//! Sets the safeguards that the cluster lacks.

use anyhow::Result;
use kbundle_planner::{
    kube::admission::fence_name,
    plan::apply::{Safeguard, safeguards},
};

use super::{context::ApplyContext, dns};
use crate::kube::{admission, node_access};

pub async fn set(run: &ApplyContext<'_>) -> Result<()> {
    for safeguard in safeguards(run.desired) {
        match safeguard {
            Safeguard::RequireSigners => {
                run.amend_record(|record| record.signers.clone_from(&run.desired.signers))
                    .await?
            }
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
