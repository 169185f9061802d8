//! `rotate secrets-key`: turns encryption at rest on, or changes its key.

use kbundle_manifests::Check;
use kbundle_planner::{
    Problem, checks,
    model::{DesiredState, Intent, Node},
    plan::rotate::{self, Rotation},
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
    session.refuse(checks::rotate::blockers(&desired, &cluster))?;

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
        session.refuse(checks::rotate::behind(&desired))?;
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
