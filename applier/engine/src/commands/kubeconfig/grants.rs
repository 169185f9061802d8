//! Gives a person a role, and takes it away.

use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleBinding};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    model::membership,
    plan::{
        Plan, Step, StepId,
        access::{self, Grant, Task, UserName},
    },
};

use super::{Kubeconfig, issue};
use crate::{
    fleet::Access,
    kube::{api::Api, path},
    operator::{Error, Event},
    random::random_hex,
    runner::{Executor, Operation, Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
};

/// A dry run gives no kubeconfig, and nor does a run that fails. No binding changes unless the caller `can_keep` it.
pub async fn grant(
    access: &Access<'_>,
    user: &UserName,
    role: Option<&str>,
    life: Duration,
    control: RunOptions,
    can_keep: impl FnOnce(&Kubeconfig) -> bool,
) -> Result<(Report, Option<Kubeconfig>), Error> {
    with_hosts(access, false, async |session| {
        let cluster = session.cluster().await?;
        let rights = session.guard(Rights::read(&session.api, user)).await?;
        // Without a role, nothing is bound and nothing taken away.
        let present = rights.of(user).filter(|_| role.is_some());
        let wanted = role.map(|role| match present.filter(|it| it.role == role) {
            Some(same) => same.clone(),
            None => Grant::new(user, role, &random_hex(16)),
        });
        if let Some(others) = rights.others(user) {
            access.operator.show(Event::Warning(&others));
        }
        // It comes first, so that no role is replaced where nothing can be signed.
        let (name, group) = (user.to_string(), wanted.as_ref().map(|it| &*it.group));
        let config = match control.dry_run {
            true => None,
            false => Some(
                session
                    .guard(issue(session, &cluster, &name, group, Some(life)))
                    .await?,
            ),
        };
        let plan = match config.as_ref().is_none_or(can_keep) {
            true => access::plan(present, wanted.as_ref()),
            false => Plan::default(),
        };
        let report = run(session, &plan, control).await?;
        let config = config.filter(|_| report.failures.is_empty());
        Ok((report, config))
    })
    .await
}

pub async fn revoke(
    access: &Access<'_>,
    user: &UserName,
    control: RunOptions,
) -> Result<Report, Error> {
    with_hosts(access, false, async |session| {
        session.cluster().await?;
        let rights = session.guard(Rights::read(&session.api, user)).await?;
        let others = rights.others(user).map(|cause| {
            Problem::new(
                Check::Revoke,
                cause,
                "take the user out of those with kubectl",
            )
        });
        // A misspelt name must not pass for a revocation.
        let Some(present) = rights.of(user) else {
            let known = Vec::from_iter(rights.grants.iter().map(|it| &*it.user));
            let cause = format!(
                "{user} has no role from kbundle; those who have: [{}]",
                known.join(", ")
            );
            let unknown = Problem::new(Check::Revoke, cause, "check the name");
            return Err(Error::Blocked(
                [unknown].into_iter().chain(others).collect(),
            ));
        };
        let mut report = run(session, &access::plan(Some(present), None), control).await?;
        report.failures.extend(others);
        Ok(report)
    })
    .await
}

struct Rights {
    /// Everybody's.
    grants: Vec<Grant>,
    /// The other bindings that give the user something.
    direct: Vec<String>,
}

impl Rights {
    async fn read(api: &Api<'_>, user: &UserName) -> Result<Self> {
        let wide: Vec<ClusterRoleBinding> = api.list(&path::all::<ClusterRoleBinding>()).await?;
        let narrow: Vec<RoleBinding> = api.list(&path::all::<RoleBinding>()).await?;
        let grants = Vec::from_iter(wide.iter().filter_map(Grant::of));
        let own = grants.iter().find(|it| it.user == user.to_string());
        let bindings = wide
            .iter()
            .filter(|it| it.metadata.name != own.map(Grant::name))
            .map(|it| (&it.metadata, &it.subjects));
        let bindings = bindings.chain(narrow.iter().map(|it| (&it.metadata, &it.subjects)));
        let direct = bindings
            .filter(|(_, subjects)| user.is_among(subjects.as_deref(), own))
            .map(|(it, _)| {
                let name = it.name.as_deref().unwrap_or_default();
                match &it.namespace {
                    Some(namespace) => format!("RoleBinding {namespace}/{name}"),
                    None => format!("ClusterRoleBinding {name}"),
                }
            });
        Ok(Self {
            direct: direct.collect(),
            grants,
        })
    }

    fn of(&self, user: &UserName) -> Option<&Grant> {
        self.grants.iter().find(|it| it.user == user.to_string())
    }

    fn others(&self, user: &UserName) -> Option<String> {
        (!self.direct.is_empty()).then(|| {
            format!(
                "{user} has rights from bindings that kbundle did not make: {}",
                self.direct.join(", ")
            )
        })
    }
}

async fn run(
    session: &Session<'_>,
    plan: &Plan<Task<'_>>,
    control: RunOptions,
) -> Result<Report, Error> {
    let name = membership::cluster_name(&session.fleet.hosts);
    let run_info = RunInfo {
        command: "kubeconfig",
        cluster: name.unwrap_or("the cluster").to_owned(),
        from: Vec::new(),
        to: None,
        inputs: String::new(),
        hosts: Vec::new(),
    };
    run_plan(session, control, run_info, plan, &Binder(&session.api)).await
}

struct Binder<'a>(&'a Api<'a>);

impl<'a> Executor<Task<'a>> for Binder<'_> {
    fn operation<'s>(&'s self, _: StepId, step: &'s Step<Task<'a>>) -> Operation<'s> {
        let (api, bindings) = (self.0, path::all::<ClusterRoleBinding>());
        match step.task {
            Task::Unbind(grant) => {
                let title = format!("take the role {} from {}", grant.role, grant.user);
                Operation::new("unbind", title, async move {
                    api.delete(&bindings.named(grant.name())).await
                })
            }
            Task::Bind(grant) => {
                let title = format!(
                    "give {} the role {} in all namespaces",
                    grant.user, grant.role
                );
                Operation::new("bind", title, async move {
                    let stored = api.try_create(&bindings, &grant.binding()).await?;
                    stored.map(drop).map_err(|refusal| anyhow!(refusal))
                })
            }
        }
    }
}
