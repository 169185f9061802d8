//! Finds the bundles that hosts run, and checks the next one's signature.

use std::{collections::BTreeSet, io::Write, path::Path};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use kbundle_bundles::Bundle;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    diff::bundle::BundleInUse,
    model::{DesiredState, HostId},
};

use crate::{bundle_source::BundleSource, fleet::Fleet, operator::Error, session::Session};

/// The bundles that the members in the run's reach have. There are several while a cluster is partly upgraded.
pub async fn running(fleet: &Fleet<'_>, source: &BundleSource<'_>) -> Result<Vec<BundleInUse>> {
    let receipts = fleet.hosts.iter().map(|host| &host.facts.receipt);
    let ids = BTreeSet::from_iter(
        receipts
            .filter(|it| it.membership.is_some())
            .filter_map(|it| it.bundle),
    );
    let mut bundles = Vec::new();
    for id in ids {
        match id == source.id {
            true => bundles.push(source.summary()),
            false => bundles.extend(
                BundleSource::stored(fleet, id)
                    .await?
                    .map(|it| it.summary()),
            ),
        }
    }
    Ok(bundles)
}

/// The other bundles that members have run and still keep.
pub async fn earlier(
    fleet: &Fleet<'_>,
    source: &BundleSource<'_>,
) -> Result<Vec<BundleSource<'static>>> {
    let receipts = fleet
        .hosts
        .iter()
        .map(|host| &host.facts.receipt)
        .filter(|it| it.membership.is_some());
    let ids = BTreeSet::from_iter(
        receipts
            .flat_map(|it| it.bundle.iter().chain(&it.earlier))
            .filter(|&&id| id != source.id),
    );
    let found = try_join_all(ids.into_iter().map(|&id| BundleSource::stored(fleet, id))).await?;
    Ok(found.into_iter().flatten().collect())
}

/// The allowed signers that the command line has checked the bundle against.
pub fn signers(desired: &DesiredState) -> Result<Option<String>> {
    let read = |path: &Path| {
        let bytes = std::fs::read(path).with_context(|| format!("reading {}", path.display()))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    desired.inventory.signers.as_deref().map(read).transpose()
}

/// Checks the bundle's signature.
/// Where the run names no signers, those that the cluster remembers must have signed the bundle.
pub async fn check_signature(
    desired: &DesiredState<'_>,
    source: &BundleSource<'_>,
    fleet: &Fleet<'_>,
) -> Result<Option<Problem>> {
    let is_its_own = fleet
        .hosts
        .iter()
        .any(|host| host.facts.receipt.has_run(source.id));
    let remembered = desired.settings.record.signers.as_ref();
    let Some(remembered) =
        remembered.filter(|_| desired.inventory.signers.is_none() && !is_its_own)
    else {
        return Ok(None);
    };
    let why = match source.media {
        None => {
            "it has not run here, and without its file the signature cannot be checked".to_owned()
        }
        Some(media) => {
            let mut file = tempfile::NamedTempFile::new()?;
            file.write_all(remembered.as_bytes())?;
            let (path, name) = (media.path().to_owned(), file.path().display().to_string());
            // On a thread of its own, so that heartbeats go on.
            match tokio::task::spawn_blocking(move || Bundle::open_signed(&path, file.path()))
                .await?
            {
                Ok((bundle, _)) if bundle.id() == source.id => return Ok(None),
                Ok(_) => "its file has changed since it was opened".to_owned(),
                Err(error) => error
                    .to_string()
                    .replace(&name, "the cluster's list of signers"),
            }
        }
    };
    let remedy = "give a bundle that one of the cluster's signers signed, or name the new ones with `signers` in the inventory";
    Ok(Some(Problem::new(
        Check::Signature,
        format!("this cluster takes only signed bundles: {why}"),
        remedy,
    )))
}

/// The one bundle that the selected nodes run, and those nodes.
pub async fn of_members(
    session: &Session<'_>,
) -> Result<(BundleSource<'static>, Vec<HostId>), Error> {
    let members = || {
        session
            .fleet
            .hosts
            .iter()
            .filter(|it| it.selected && it.has_joined())
    };
    let bundles = BTreeSet::from_iter(members().map(|it| it.facts.receipt.bundle));
    let running = match Vec::from_iter(bundles)[..] {
        [Some(id)] => {
            session
                .guard(BundleSource::stored(session.fleet, id))
                .await?
        }
        _ => None,
    };
    let Some(running) = running else {
        let (cause, remedy) = (
            "the hosts in this run are not nodes of one bundle",
            "finish `kbundle apply` first",
        );
        return Err(session.blocked(vec![Problem::new(Check::Bundle, cause, remedy)]));
    };
    Ok((running, members().map(|it| it.id).collect()))
}
