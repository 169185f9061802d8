//! `restore`: one control plane starts from a backup, the workers turn to it, and `apply`'s sequence joins the others.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Context, Result};
use kbundle_bundles::Bundle;
use kbundle_manifests::inventory::{API_PORT, Inventory, Role};
use kbundle_protocol::{HostFile, OpenPacks, Place, RestartKubelet, SetAside, WritePack};
use serde_json::Value;

use super::{
    Backup, CLEANING_TIME, UNFINISHED_RESTORE, check_confirmation, homes, name_of, refuse,
    reroute::{self, Reroute},
};
use crate::{
    Access, Control, Event, Goal, Options, Problem, Report, Selection, Stop, apply,
    cluster::{self, NODES, SYSTEM_CONFIG_MAPS, objects::ConfigMap},
    execute::{Run, refound, until},
    fleet::Observed,
    plan::{self, Action},
    session::{Session, with_hosts},
    site::{self, Node, RuntimeKind, Site},
    steps::{Limit, Occasion, Performer, Plan, Step, StepId, Work, conduct},
    supply::Supply,
    survey::Surveyed,
};

const PIECE: u64 = 512 << 10;
/// Pieces on their way.
const WINDOW: usize = 6;
const PIECE_TIME: Duration = Duration::from_secs(600);
/// Those that a control plane holds until its pods have been ended.
const PORTS: [u16; 10] = [
    API_PORT, 2379, 2380, 2381, 10248, 10249, 10250, 10256, 10257, 10259,
];

enum Task<'a> {
    /// One of `apply`'s steps.
    Ordinary(&'a Step<plan::Task<'a>>),
    Upload(&'a Node<'a>),
    SetAside(&'a Node<'a>),
    PlaceFiles(&'a Node<'a>),
    Seed(&'a Node<'a>),
    Start(&'a Node<'a>),
    Wake(&'a Reroute),
}

/// How the first half went.
struct Founding<'a> {
    report: Report,
    supply: Supply<'a>,
    /// The hosts for the second half.
    to_apply: Vec<String>,
}

/// `confirmed` is the cluster's name as the operator gave it. A dry run needs none.
pub async fn restore(
    backup: &Backup,
    media: Option<&Bundle>,
    access: &Access<'_>,
    confirmed: Option<&str>,
    control: Control,
) -> Result<Report, Stop> {
    if let Some(problem) = check_confirmation(confirmed, backup.cluster()) {
        return Err(problem.into());
    }
    let first = with_hosts(access, !control.dry_run, async |session| {
        found(backup, media, session, control).await
    });
    let Founding {
        mut report,
        supply,
        to_apply,
    } = first.await?;
    if control.dry_run || to_apply.is_empty() {
        return Ok(report);
    }
    match join_others(&supply, access, to_apply, control).await {
        Ok(second) => {
            report.steps = second.steps;
            report.failures.extend(second.failures);
        }
        // By now something has changed, so this is no refusal.
        Err(Stop::Blocked(problems)) => report.failures.extend(problems),
        Err(stop) => report.failures.push(Problem::new(
            "restore",
            stop,
            "run the same command again: it resumes",
        )),
    }
    Ok(report)
}

/// With fresh facts, as the hosts are no longer what they were.
async fn join_others(
    supply: &Supply<'_>,
    access: &Access<'_>,
    limit: Vec<String>,
    control: Control,
) -> Result<Report, Stop> {
    let access = Access {
        selection: Selection {
            limit,
            exclude: access.selection.exclude.clone(),
        },
        operator: access.operator.clone(),
        ..*access
    };
    let options = Options {
        goal: Goal::Apply,
        repair: false,
        control: Control {
            yes: true,
            expected_plan: None,
            ..control
        },
    };
    with_hosts(&access, true, async |session| {
        // The add-ons are as the backup has them, and changing them is for a run that shows it.
        let report = apply::converge(supply, session, options, false).await?;
        if report.failures.is_empty() {
            super::forget_restore(&session.api).await?;
        }
        Ok(report)
    })
    .await
}

async fn found<'m>(
    backup: &Backup,
    media: Option<&'m Bundle>,
    session: &Session<'_>,
    control: Control,
) -> Result<Founding<'m>, Stop> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let silent = fleet
        .absent
        .iter()
        .filter(|absent| absent.host.role == Role::ControlPlane && absent.unreachable.is_some());
    let silent = silent.map(|absent| {
        let remedy = "bring it up; or leave it out with --exclude, and keep it off until `kbundle remove` can clean it";
        Problem::new("connect", "it does not answer, and may come back with the cluster's former data", remedy).on(absent.host.label())
    });
    refuse(
        session,
        silent.chain(strangers(&fleet.hosts, inventory, backup.ca())),
    )?;
    let supply = session.guard(supply(backup, media, session)).await?;
    let password = session.guard(fleet.registry_password(inventory)).await?;

    let (saved, hosts) = (backup.state(), once_set_aside(&fleet.hosts, inventory));
    let mut site = Site::new(
        &supply.lock,
        inventory,
        password.as_ref(),
        &hosts,
        Some(&saved),
    );
    // To `apply`'s checks and steps these are blank hosts, about to create a cluster with the backup's settings.
    site.cluster = None;
    site.nodes.retain(Node::is_control_plane);
    let resumes = session
        .guard(async { Ok(was_begun(backup, session).await?) })
        .await?;
    let mut surveyed = Vec::new();
    if !resumes {
        (0..hosts.len()).for_each(|host| session.api.forget(host));
        surveyed = session
            .guard(crate::preflight::inspect(
                &supply,
                session,
                &site,
                Goal::Apply,
                false,
            ))
            .await?;
        refuse(session, shortcoming(&surveyed))?;
    }
    let mut workers = session
        .guard(async { Ok(reroute::work_out(session, &hosts, &saved).await?) })
        .await?;
    // The restored cluster has yet to say which pod ranges there are.
    workers.iter_mut().for_each(|worker| worker.routes = None);

    let ordinary = plan::apply(&site, &surveyed[..surveyed.len().min(1)]);
    let mut plan = plan(
        &surveyed,
        &ordinary,
        &workers,
        session.fleet.hosts.as_slice(),
        backup,
    );
    if resumes {
        plan.warnings.push(
            "this finishes an earlier restore of the same backup, and keeps what was written since"
                .to_owned(),
        );
    } else if supply.id != backup.saved.bundle {
        plan.warnings.push(format!(
            "the cluster ran the bundle {}, not this one",
            backup.saved.bundle.short()
        ));
    }
    let is_other = |host: &&Observed| {
        host.host.role == Role::Worker
            && host.facts.receipt.bundle.is_some_and(|id| id != supply.id)
    };
    let others: Vec<_> = fleet
        .hosts
        .iter()
        .filter(is_other)
        .map(|host| name_of(host, inventory))
        .collect();
    if !others.is_empty() {
        plan.warnings.push(format!("{} keep another bundle than the control planes get, and no kubelet may be a minor ahead of them: afterwards, apply this one", others.join(", ")));
    }
    let selected = || {
        fleet
            .hosts
            .iter()
            .enumerate()
            .filter(|(_, host)| host.selected)
    };
    let occasion = Occasion {
        command: "restore",
        cluster: backup.cluster().to_owned(),
        bundle: Some(supply.id),
        inputs: backup.snapshot.digest.to_string(),
        hosts: selected()
            .map(|(index, host)| (name_of(host, inventory), Some(index)))
            .collect(),
    };
    let restorer = Restorer {
        session,
        backup,
        run: Run::new(&site, session, &supply, control.verbosity),
    };
    let mut report = conduct(session, control, occasion, &plan, &restorer).await?;

    // A worker that does not come back holds up nothing else. One that runs another bundle is not upgraded by the way.
    let serves = report.failures.iter().all(|failure| failure.name == WAKE);
    let takes_part = |host: &Observed| {
        let is_blank = host.facts.receipt.membership.is_none() && media.is_some();
        let failed = report
            .failures
            .iter()
            .any(|failure| failure.hosts.contains(&name_of(host, inventory)));
        host.host.role == Role::ControlPlane
            || (!failed && (is_blank || host.facts.receipt.bundle == Some(supply.id)))
    };
    let to_apply = selected()
        .filter(|(_, host)| serves && takes_part(host))
        .map(|(_, host)| host.host.label())
        .collect();
    report
        .failures
        .splice(..0, Problem::merged(fleet.unreachable()));
    Ok(Founding {
        report,
        supply,
        to_apply,
    })
}

/// The control planes that a restore may not take apart.
pub(super) fn strangers(hosts: &[Observed], inventory: &Inventory, ca: &str) -> Vec<Problem> {
    let problem = |host: &Observed| {
        let own = cluster::ca_of(host);
        let problem = if own.is_some_and(|own| !cluster::same_ca(own, ca)) {
            Problem::new(
                "other-cluster",
                "it belongs to another cluster than the backup's",
                "check the backup and the inventory; to end that cluster, use `kbundle reset`",
            )
        } else if !host.host.managed
            || (host.facts.kubernetes.kubelet_kubeconfig && host.facts.receipt.membership.is_none())
        {
            Problem::new(
                "not-managed",
                "kbundle does not manage it, and a restore replaces every control plane",
                "turn it off and take it out of the inventory",
            )
        } else {
            return None;
        };
        Some(problem.on(name_of(host, inventory)))
    };
    hosts
        .iter()
        .filter(|host| host.host.role == Role::ControlPlane)
        .filter_map(problem)
        .collect()
}

async fn supply<'m>(
    backup: &Backup,
    media: Option<&'m Bundle>,
    session: &Session<'_>,
) -> Result<Supply<'m>, Stop> {
    let id = backup.saved.bundle;
    let supply = match media {
        Some(bundle) => Some(Supply::of(bundle)),
        None => Supply::stored(session.fleet, id).await?,
    };
    let remedy = format!("pass --bundle with the bundle that the cluster ran, {id}");
    let supply = supply
        .ok_or_else(|| Problem::new("bundle", "no host keeps the cluster's bundle", &remedy))?;
    let version = backup.saved.cluster_configuration["kubernetesVersion"]
        .as_str()
        .unwrap_or_default();
    if version != format!("v{}", supply.lock.kubernetes) {
        let cause = format!(
            "the backup is of Kubernetes {version}, and the bundle has v{}",
            supply.lock.kubernetes
        );
        return Err(Problem::new(
            "bundle",
            cause,
            format!("pass --bundle with a bundle of {version}"),
        )
        .into());
    }
    let etcd = backup.saved.cluster_configuration["etcd"]["local"]["imageTag"].as_str();
    if let Some(tag) = etcd.filter(|&tag| {
        Some(tag) != crate::change::bundled_tag(&supply.lock, kbundle_bundles::Purpose::Etcd)
    }) {
        let remedy = format!(
            "pass --bundle with a bundle of {version} that has etcd = \"{tag}\" under [kubernetes]"
        );
        return Err(Problem::new(
            "bundle",
            format!("the backup's cluster ran etcd {tag}, which the bundle lacks"),
            remedy,
        )
        .into());
    }
    Ok(supply)
}

/// The hosts as they will be when the control planes have left their former cluster.
fn once_set_aside(hosts: &[Observed], inventory: &Inventory) -> Vec<Observed> {
    let mut hosts = hosts.to_vec();
    for host in hosts.iter_mut().filter(|host| has_former_life(host)) {
        // It keeps its name, whatever its hostname has become.
        host.host.name = site::node_name(host, inventory);
        let facts = &mut host.facts;
        facts.receipt.membership = None;
        facts.kubernetes = Default::default();
        facts.listening_ports.retain(|port| !PORTS.contains(port));
        let etcd = site::etcd_directory(&inventory.cluster);
        facts
            .directories
            .iter_mut()
            .filter(|it| it.path == etcd)
            .for_each(|it| it.has_content = false);
    }
    hosts
}

fn has_former_life(host: &Observed) -> bool {
    host.host.role == Role::ControlPlane && host.facts.receipt.membership.is_some()
}

/// Whether the cluster that serves now is this backup, restored by a run that did not finish.
async fn was_begun(backup: &Backup, session: &Session<'_>) -> Result<bool> {
    let is_down = async || session.api.wait_until_ready(Duration::ZERO).await.is_err();
    if is_down().await {
        return Ok(false);
    }
    let mark = session
        .api
        .find::<ConfigMap>(&format!("{SYSTEM_CONFIG_MAPS}/{UNFINISHED_RESTORE}"))
        .await;
    // An API server calls itself ready for some seconds after etcd has lost its quorum.
    if mark.is_err() && is_down().await {
        return Ok(false);
    }
    Ok(mark?
        .is_some_and(|mark| mark.data.get("snapshot") == Some(&backup.snapshot.digest.to_string())))
}

fn shortcoming(control_planes: &[Surveyed]) -> Option<Problem> {
    let first = control_planes
        .first()
        .filter(|host| host.node.runtime.kind == RuntimeKind::Named);
    first.map(|host| {
        let cause = "the first control plane runs etcd's tools through containerd, and this one has another runtime";
        Problem::new("runtime", cause, "list one with containerd first").on(&host.node.name)
    })
}

/// What can fail for lack of room comes before the first step that ends anything.
fn plan<'a>(
    control_planes: &'a [Surveyed<'a>],
    ordinary: &'a Plan<plan::Task<'a>>,
    workers: &'a [Reroute],
    as_they_are: &[Observed],
    backup: &Backup,
) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    let mut last = None;
    if let Some(founder) = control_planes.first().map(|host| host.node) {
        let steps = || {
            ordinary
                .steps
                .iter()
                .take_while(|step| !matches!(step.task, plan::Task::OnHost(_, Action::Init)))
        };
        for step in
            steps().filter(|step| matches!(step.task, plan::Task::OnHost(_, Action::Deliver)))
        {
            last = Some(plan.add(Task::Ordinary(step), [last]));
        }
        let uploaded = plan.add(Task::Upload(founder), [last]);
        let mut cleared = vec![Some(uploaded)];
        for node in control_planes.iter().map(|host| host.node) {
            let mut before = Some(uploaded);
            if has_former_life(&as_they_are[node.index]) {
                let step = plan.add(Task::SetAside(node), [before]);
                plan.steps[step].disruptive = true;
                plan.steps[step].details = vec![format!(
                    "the cluster goes back to how it was at {}",
                    backup.created()
                )];
                before = Some(step);
            }
            if !backup.mounted_files().is_empty() {
                before = Some(plan.add(Task::PlaceFiles(node), [before]));
            }
            cleared.push(before);
        }
        let prepares = |step: &&Step<plan::Task>| {
            matches!(
                step.task,
                plan::Task::OnHost(
                    _,
                    Action::SetHostname
                        | Action::InstallPackages
                        | Action::PlaceFiles
                        | Action::SiteHook(_)
                        | Action::Install
                        | Action::Configure(_)
                        | Action::Import
                )
            )
        };
        for task in steps()
            .filter(prepares)
            .map(Task::Ordinary)
            .chain([Task::Seed(founder), Task::Start(founder)])
        {
            last = Some(plan.add(task, std::mem::take(&mut cleared).into_iter().chain([last])));
        }
        let others: Vec<_> = control_planes[1..]
            .iter()
            .map(|host| host.node.name.as_str())
            .collect();
        if let Some(start) = last.filter(|_| !others.is_empty()) {
            plan.steps[start].details = vec![format!(
                "then these join it, as with `apply`: {}",
                others.join(", ")
            )];
        }
    }
    for worker in workers {
        let step = plan.add(Task::Wake(worker), [last]);
        plan.steps[step].details = vec!["pods that the backup does not have are ended".to_owned()];
        plan.steps[step].disruptive = true;
    }
    plan
}

const WAKE: &str = "reconnect";

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        match self {
            Self::Ordinary(step) => step.task.host(),
            Self::Upload(node)
            | Self::SetAside(node)
            | Self::PlaceFiles(node)
            | Self::Seed(node)
            | Self::Start(node) => Some(node.name.to_string()),
            Self::Wake(worker) => Some(worker.name.clone()),
        }
    }

    fn describe(&self) -> (&'static str, String) {
        let (name, title) = match self {
            Self::Ordinary(step) => return step.task.describe(),
            Self::Upload(_) => ("upload-snapshot", "deliver etcd's snapshot"),
            Self::SetAside(_) => (
                "set-aside",
                "end its pods, and move its etcd data and certificates aside",
            ),
            Self::PlaceFiles(_) => (
                "place-files",
                "write the backup's encryption key and mounted files",
            ),
            Self::Seed(_) => ("restore-etcd", "restore etcd's data and the certificates"),
            Self::Start(_) => ("init", "start the control plane (kubeadm init)"),
            Self::Wake(_) => (
                WAKE,
                "point it at the restored cluster, and restart its kubelet",
            ),
        };
        (name, title.to_owned())
    }

    fn limit(&self) -> Option<Limit> {
        Some(Limit::Batch)
    }
}

struct Restorer<'a> {
    session: &'a Session<'a>,
    backup: &'a Backup,
    run: Run<'a>,
}

impl Restorer<'_> {
    /// As a pack is, so a transfer that was cut off goes on from its last byte.
    async fn upload(&self, step: StepId, node: &Node<'_>) -> Result<()> {
        let (agent, pack) = (self.session.fleet.agent(node.index), self.backup.snapshot);
        let mut in_flight = VecDeque::new();
        let held = agent.call(OpenPacks { packs: vec![pack] }).await?;
        for offset in (held.first().copied().unwrap_or(0)..pack.size).step_by(PIECE as usize) {
            let piece = self
                .backup
                .snapshot_piece(offset, PIECE)
                .context("reading the backup")?;
            in_flight.push_back(agent.send(WritePack { pack, offset }, &piece, PIECE_TIME));
            if in_flight.len() > WINDOW
                && let Some(written) = in_flight.pop_front()
            {
                written.await?;
            }
            self.session.access.operator.show(Event::Sent {
                step,
                bytes: offset,
                total: pack.size,
            });
        }
        for written in in_flight {
            written.await?;
        }
        Ok(())
    }

    async fn set_aside(&self, node: &Node<'_>) -> Result<()> {
        let Session { fleet, access, .. } = self.session;
        let homes = homes(&fleet.hosts[node.index], access.inventory);
        let aside = fleet
            .agent(node.index)
            .send(SetAside { homes }, &[], CLEANING_TIME)
            .await?;
        let note = format!(
            "{}: its former etcd data and certificates are in {}",
            node.name,
            aside.display()
        );
        access.operator.show(Event::Note(&note));
        Ok(())
    }

    /// Those that the inventory has too are `apply`'s to write.
    fn files(&self) -> Vec<HostFile> {
        let cluster = &self.session.access.inventory.cluster;
        let listed = || {
            [
                &cluster.api_server,
                &cluster.controller_manager,
                &cluster.scheduler,
            ]
            .into_iter()
            .flat_map(|it| &it.files)
        };
        let mut files = self.backup.mounted_files();
        files.retain(|file| {
            !listed().any(|listed| file.path == std::path::Path::new(listed.to.as_str()))
        });
        files
    }

    /// A kubelet registers only as it starts, and its Node may be newer than the backup.
    async fn wake(&self, worker: &Reroute) -> Result<()> {
        let Session { fleet, api, .. } = self.session;
        worker.perform(fleet).await?;
        fleet
            .agent(worker.index)
            .call(RestartKubelet {
                serving: false,
                token: None,
            })
            .await?;
        let renewed = || cluster::lease_renewal(api, &worker.name);
        let before = renewed().await?;
        until(async || {
            let is_back = renewed().await? != before
                && api
                    .find::<Value>(&format!("{NODES}/{}", worker.name))
                    .await?
                    .is_some();
            Ok(is_back
                .then_some(())
                .ok_or_else(|| "its kubelet has not reached the restored cluster".to_owned()))
        })
        .await
    }
}

impl<'a> Performer<Task<'a>> for Restorer<'a> {
    async fn perform(&self, id: StepId, step: &Step<Task<'a>>) -> Result<()> {
        match step.task {
            Task::Ordinary(step) => self.run.perform(id, step).await,
            Task::Upload(node) => self.upload(id, node).await,
            Task::SetAside(node) => self.set_aside(node).await,
            Task::PlaceFiles(node) => {
                self.session
                    .fleet
                    .agent(node.index)
                    .call(Place {
                        files: self.files(),
                    })
                    .await
            }
            Task::Seed(node) => refound::seed(&self.run, node, self.backup).await,
            Task::Start(node) => refound::start(&self.run, node, self.backup).await,
            Task::Wake(worker) => self.wake(worker).await,
        }
    }

    fn remedy(&self, task: &Task<'a>, error: &anyhow::Error) -> Option<&'static str> {
        match task {
            Task::Ordinary(step) => self.run.remedy(&step.task, error),
            Task::Wake(_) => Some(
                "see `journalctl -u kubelet` there and, with a load balancer of the site's, its backends; then run `kbundle apply`",
            ),
            _ => None,
        }
    }
}
