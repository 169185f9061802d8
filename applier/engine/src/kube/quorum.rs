//! Which of etcd's voters work now, and whether it can spare some.

use anyhow::Result;
use futures_util::future::join_all;
use kbundle_manifests::inventory::Role;
use kbundle_planner::kube::etcd::{Health, Member, Voter};
use serde_json::{Value, json};

use super::{api::Api, etcd};
use crate::fleet::Fleet;

/// How many control planes the inventory has.
pub fn listed(fleet: &Fleet) -> usize {
    let listed = fleet
        .hosts
        .iter()
        .map(|it| &it.config)
        .chain(fleet.absent.iter().map(|it| it.host));
    listed.filter(|it| it.role == Role::ControlPlane).count()
}

/// What a quorum takes, in words.
pub fn needed(fleet: &Fleet) -> String {
    match listed(fleet) {
        1 => "the only control plane must run".to_owned(),
        2 => "both control planes must run".to_owned(),
        all => format!("{} of the {all} control planes must run", all / 2 + 1),
    }
}

/// The remedy while no API server is ready.
pub const REGAIN: &str = "see `systemctl status containerd kubelet` and /var/log/pods on each control plane; \
if they are past mending, run `kbundle restore`, with --from-host where one has data or backups, or end the cluster with `kbundle reset`";

/// etcd's voting members, with their health.
/// A healthy voter has just served a read through the quorum. A full database still votes.
pub async fn voters(api: &Api<'_>) -> Result<Vec<Voter>> {
    let examine = async |member: Member| {
        let health = etcd::ask::<Health>(api, &member, "/health?exclude=NOSPACE", None).await;
        Voter {
            healthy: health.is_ok_and(|health| health.is_healthy()),
            member,
        }
    };
    let members = etcd::members(api).await?.into_iter();
    Ok(join_all(members.filter(|member| !member.is_learner).map(examine)).await)
}

/// Spares the cluster the election that follows a leader's removal.
pub async fn move_leadership(api: &Api<'_>, voters: &[Voter], leaving: &[&str]) -> Result<()> {
    let is_leaving = |voter: &&Voter| leaving.contains(&&*voter.member.id);
    let Some(heir) = voters
        .iter()
        .find(|voter| voter.healthy && !is_leaving(voter))
    else {
        return Ok(());
    };
    let status = etcd::status(api, &heir.member).await?;
    if let Some(leader) = voters
        .iter()
        .filter(is_leaving)
        .find(|voter| status.leader == voter.member.id)
    {
        let target = json!({"targetID": heir.member.id});
        etcd::ask::<Value>(
            api,
            &leader.member,
            "/v3/maintenance/transfer-leadership",
            Some(target),
        )
        .await?;
    }
    Ok(())
}
