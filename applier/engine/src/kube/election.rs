//! Makes one control plane's controller manager or scheduler the leader. Only a leader works, so no other can be judged.
//!
//! For a moment the API refuses the lease to all others. The leader then gives up as if it had been cut off, so two never lead.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kbundle_planner::{model::Node, render::overlay::Aspect, text};
use serde_json::json;

use super::{
    admission,
    api::Api,
    path::{self, ApiPath, SYSTEM},
    watch,
};
use crate::clock;

/// What an election may take besides two lengths of the lease.
const MARGIN: Duration = Duration::from_secs(60);

/// One process's time as the leader.
pub struct Term {
    component: &'static str,
    holder: Option<String>,
}

fn policy_name(component: &str) -> String {
    format!("kbundle-elect-{component}")
}

fn lease_path(component: &str) -> ApiPath {
    path::system::<Lease>().named(component)
}

async fn lease(api: &Api<'_>, component: &str) -> Result<Option<LeaseSpec>> {
    let found = api.find::<Lease>(&lease_path(component)).await?;
    Ok(found.and_then(|lease| lease.spec))
}

/// Returns once the node's `component` leads. `None` if it has no lease to compete for.
pub async fn elect(
    api: &Api<'_>,
    node: &Node<'_>,
    component: &'static str,
    limit: Duration,
) -> Result<Option<Term>> {
    let Some(before) = lease(api, component).await? else {
        return Ok(None);
    };
    let limit = limit.min(MARGIN + 2 * length(&before));
    // A holder is named `HOSTNAME_UUID`.
    let own = format!("{}_", node.hostname());
    // The policy lapses by itself, in case this run is killed.
    let end = text::timestamp(clock::now_ahead_by(node.host.clock.0) + limit);
    let allowed = format!(
        "request.namespace != '{SYSTEM}' || object.spec.holderIdentity == '' || object.spec.holderIdentity.lowerAscii().startsWith({}) \
         || timestamp(object.spec.renewTime) > timestamp('{end}')",
        json!(own)
    );
    let rule = json!({
        "apiGroups": ["coordination.k8s.io"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["leases"], "resourceNames": [component],
    });
    let mut policy = admission::refusal(
        rule,
        &allowed,
        &format!(
            "kbundle is trying new settings on {} until {end}",
            node.name
        ),
    );
    policy["failurePolicy"] = "Ignore".into();
    admission::enforce(api, &policy_name(component), policy).await?;

    let elected = watch::until(api, &[lease_path(component)], limit, async || {
        let now = lease(api, component).await?.unwrap_or_default();
        let holder = now.holder_identity;
        // The process that had the former settings may still be named, and renews nothing.
        let leads = now.renew_time != before.renew_time
            && holder
                .as_ref()
                .is_some_and(|it| it.to_ascii_lowercase().starts_with(&own));
        Ok(leads
            .then_some(Term { component, holder })
            .ok_or_else(|| format!("its {component} has not become the leader")))
    })
    .await;
    let lifted = admission::lift(api, &policy_name(component)).await;
    let term = elected?;
    lifted.context("ending the election")?;
    Ok(Some(term))
}

/// For a restored cluster, which has one control plane. It would wait out the leases of leaders that are long gone.
pub async fn forget_leaders(api: &Api<'_>) -> Result<()> {
    for component in Aspect::ALL.into_iter().filter_map(Aspect::electing) {
        api.delete(&lease_path(component)).await?;
    }
    Ok(())
}

/// Whether the lease ran out so long ago that any working candidate would have taken it.
pub async fn is_vacant(api: &Api<'_>, component: &str, now: SystemTime) -> Result<bool> {
    let lease = lease(api, component).await?.unwrap_or_default();
    let renewed = lease.renew_time.as_ref().map(|it| SystemTime::from(it.0));
    Ok(renewed.is_some_and(|renewed| {
        now.duration_since(renewed)
            .is_ok_and(|age| age > MARGIN + length(&lease))
    }))
}

fn length(lease: &LeaseSpec) -> Duration {
    Duration::from_secs(
        lease
            .lease_duration_seconds
            .unwrap_or(0)
            .unsigned_abs()
            .into(),
    )
}

impl Term {
    /// Waits for the next renewal. One that crashes as it starts work has been replaced by then, or renews no more.
    pub async fn confirm(&self, api: &Api<'_>, limit: Duration) -> Result<()> {
        let component = self.component;
        let before = lease(api, component).await?.unwrap_or_default();
        watch::until(api, &[lease_path(component)], limit, async || {
            let now = lease(api, component).await?.unwrap_or_default();
            ensure!(
                now.holder_identity == self.holder,
                "its {component} stopped once it had become the leader"
            );
            Ok((now.renew_time != before.renew_time)
                .then_some(())
                .ok_or_else(|| format!("its {component} has not renewed its lease")))
        })
        .await
    }
}

/// Deletes the policies of elections that were cut off.
pub async fn sweep(api: &Api<'_>) -> Result<()> {
    let left = admission::names(api).await?;
    for name in Aspect::ALL
        .into_iter()
        .filter_map(Aspect::electing)
        .map(policy_name)
    {
        if left.contains(&name) {
            admission::lift(api, &name).await?;
        }
    }
    Ok(())
}
