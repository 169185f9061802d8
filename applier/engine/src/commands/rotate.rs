//! `rotate secrets-key`: turns encryption at rest on, or changes its key.

use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    diff::change::{self, API_SERVER},
    kube::{ClusterState, Overlay},
    model::{DesiredState, Intent, Node, has_own_encryption},
    plan::{
        reboot,
        rotate::{self, Rotation},
    },
    render::encryption::Keyring,
};
use kbundle_protocol::{ReadFile, paths};

use super::apply::run_info;
use crate::{
    fleet::Access,
    observe::{
        bundles, preflight,
        survey::{Depth, survey},
    },
    operator::Error,
    random::random_bytes,
    runner::{Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
    steps::{ApplyContext, rotate::Rotator},
};

pub async fn rotate_secrets_key(access: &Access<'_>, control: RunOptions) -> Result<Report, Error> {
    with_hosts(access, !control.dry_run, async |session| {
        run(session, control).await
    })
    .await
}

async fn run(session: &Session<'_>, control: RunOptions) -> Result<Report, Error> {
    let (inventory, fleet) = (session.access.inventory, session.fleet);
    let cluster = session.cluster().await?;
    let (source, mut ids) = bundles::of_members(session).await?;
    ids.retain(|&id| fleet.hosts[id].is_control_plane());
    let mut desired = DesiredState::new(
        &source.lock,
        inventory,
        None,
        &fleet.hosts,
        Some(&cluster),
        Intent::InspectOnly(&ids),
    );
    session.refuse(blockers(&desired, &cluster))?;

    let is_on = desired.settings.has_encryption_key();
    let mut present = Vec::new();
    for node in desired.selected() {
        present.push(if is_on {
            Some(session.guard(keyring(session, node)).await?)
        } else {
            None
        });
    }
    let rotation = Rotation::new(present, random_bytes())?;
    // Those that an earlier run has not reached are behind by its own change.
    if !(rotation.resumes && rotation.turns_on()) {
        let wanted = Overlay::wanted(&desired);
        let behind = desired
            .selected()
            .filter(|node| !change::aspects_behind(&desired, node, &wanted).is_empty());
        let problem = |node: &Node| {
            Problem::new(
                Check::Drift,
                "it does not run with the inventory's settings",
                "run `kbundle apply` first",
            )
            .on(&node.name)
        };
        session.refuse(behind.map(problem))?;
    }
    desired.settings.record.encrypted = true;
    let (diffs, mut blockers) = session
        .look(survey(Depth::Sizes, &desired, fleet, &source))
        .await?;
    blockers.extend(
        session
            .look(preflight::hand_edits(&desired, &diffs, fleet))
            .await?,
    );
    session.refuse(blockers)?;

    let plan = rotate::plan(&desired, &diffs, &rotation);
    let run_info = RunInfo {
        to: None,
        ..run_info("rotate secrets-key", &source, &desired, &diffs)
    };
    let run = &ApplyContext::new(&desired, &diffs, session, &source, control.verbosity);
    run_plan(
        session,
        control,
        run_info,
        &plan,
        &Rotator {
            run,
            key: &rotation.new,
        },
    )
    .await
}

fn blockers(desired: &DesiredState, cluster: &ClusterState) -> Vec<Problem> {
    let mut found = desired.problems.clone();
    let problem = |cause: &str, remedy: &str| Problem::new(Check::Encryption, cause, remedy);
    let is_foreign = |node: &Node| {
        let flag = node
            .facts()
            .kubernetes
            .components
            .get(API_SERVER)
            .and_then(|it| it.flag("encryption-provider-config"));
        flag.is_some_and(|path| {
            path != paths::ENCRYPTION_CONFIG || !desired.settings.has_encryption_key()
        })
    };
    if !desired.settings.ours {
        found.push(problem(
            "kbundle does not manage this cluster",
            "take it over with `kbundle adopt`",
        ));
    } else if has_own_encryption(&desired.inventory.cluster) || desired.selected().any(is_foreign) {
        found.push(problem(
            "the site has an encryption configuration of its own",
            "change the keys in that file, as Kubernetes' documentation describes",
        ));
    } else if cluster.etcd.is_none() {
        found.push(Problem::new(
            Check::ExternalEtcd,
            "kbundle cannot see into an external etcd, to check that every Secret has the new key",
            "rotate it by hand",
        ));
    } else if cluster.etcd_is_full {
        found.push(Problem::new(
            Check::Etcd,
            "etcd is out of quota",
            crate::kube::etcd::RELIEVE,
        ));
    }
    let is_left_out = |name: &str| {
        !desired
            .selected()
            .any(|it| it.name.as_str() == name && it.serves_api())
    };
    let nodes = cluster
        .nodes
        .iter()
        .filter(|it| it.is_control_plane())
        .map(|it| &*it.name);
    for name in nodes
        .chain(desired.etcd_members().map(|it| &*it.name))
        .filter(|name| is_left_out(name))
    {
        let remedy = "bring it up and include it, or take it out with `kbundle remove`";
        found.push(
            problem(
                "this control plane would not get the new key, and could then read no Secret",
                remedy,
            )
            .on(name),
        );
    }
    found.extend(desired.selected().filter_map(reboot::blocker));
    found
}

async fn keyring(session: &Session<'_>, node: &Node<'_>) -> Result<Keyring, Error> {
    let text = session
        .fleet
        .agent(node.id())
        .call(ReadFile {
            path: paths::ENCRYPTION_CONFIG.into(),
        })
        .await?;
    text.and_then(|it| Keyring::parse(it.expose())).ok_or_else(|| {
        let cause = format!("its {} is missing, or was edited", paths::ENCRYPTION_CONFIG);
        Problem::new(Check::Encryption, cause, "put kbundle's back from another control plane or a backup, or change the keys by hand").on(&node.name).into()
    })
}
