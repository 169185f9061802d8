//! Finds, among the cluster's other hosts, what a host lacks and the media do not hold.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use kbundle_bundles::{Blob, Bundle};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    diff::NodeDiff,
    model::{DesiredState, ObservedHost},
};
use kbundle_protocol::FindBlobs;

use crate::{bundle_source::BundleSource, operator::Event, session::Session};

/// Fills in each host's copies. Returns a blocker for each that still cannot get the whole bundle.
pub async fn find(
    source: &BundleSource<'_>,
    desired: &DesiredState<'_>,
    diffs: &mut [NodeDiff<'_>],
    session: &Session<'_>,
) -> Vec<Problem> {
    let carried = source.media.map(Bundle::carried).unwrap_or_default();
    let lacking = |diff: &NodeDiff| {
        let missing = &diff.findings.missing_blobs;
        let mut blobs = if missing.is_empty() {
            Vec::new()
        } else {
            diff.artifacts.blobs()
        };
        blobs.retain(|it| missing.contains_key(&it.digest) && !carried.contains(it));
        blobs
    };
    let lacking = Vec::from_iter(diffs.iter().map(lacking));
    let spare = diffs.iter().flat_map(|diff| &diff.spare_blobs);
    let bases = diffs.iter().flat_map(|diff| diff.patched().into_values());
    let blobs = Vec::from_iter(BTreeSet::from_iter(
        lacking.iter().flatten().chain(spare).copied().chain(bases),
    ));
    if blobs.is_empty() {
        return Vec::new();
    }
    let ask = async |host: &ObservedHost| {
        // One that does not answer is no source.
        let found = session
            .fleet
            .agent(host.id)
            .call(FindBlobs {
                blobs: blobs.clone(),
            })
            .await;
        (host.id, BTreeSet::from_iter(found.unwrap_or_default()))
    };
    let stores = join_all(session.fleet.hosts.iter().map(ask)).await;

    let (mut problems, mut lost) = (Vec::new(), BTreeSet::new());
    for (diff, mut lacking) in diffs.iter_mut().zip(lacking) {
        let own = diff.node.id();
        let holders = |blob: &Blob| {
            let others = stores
                .iter()
                .filter(|(host, held)| *host != own && held.contains(&blob.digest));
            Vec::from_iter(others.map(|(host, _)| *host))
        };
        let has = |blob: &Blob| {
            stores
                .iter()
                .any(|(host, held)| *host == own && held.contains(&blob.digest))
        };
        // A patch is the smallest way. Without its base, it is less work to copy what it gives.
        for (blob, base) in diff.patched() {
            if !has(&base) && (!holders(&blob).is_empty() || holders(&base).is_empty()) {
                diff.packs
                    .retain(|pack| pack.patches() != Some((blob, base)));
                continue;
            }
            lacking.retain(|it| *it != blob);
            if !has(&base) && diff.patch_bases.iter().all(|it| it.0 != base) {
                diff.patch_bases.push((base, holders(&base)));
            }
        }
        lacking.retain(|blob| diff.patch_bases.iter().all(|it| it.0 != *blob));
        let copies = lacking
            .iter()
            .chain(&diff.spare_blobs)
            .map(|blob| (*blob, holders(blob)));
        diff.copies = copies.filter(|(_, holders)| !holders.is_empty()).collect();
        let unheld =
            BTreeSet::from_iter(lacking.into_iter().filter(|blob| holders(blob).is_empty()));
        for image in desired
            .loaded_images()
            .filter(|it| it.platform == diff.node.host.platform)
        {
            if image
                .carried_layers()
                .chain([image.config.clone()])
                .any(|it| unheld.contains(&it.blob()))
            {
                diff.do_without(&image.name());
                lost.insert(image.name());
            }
        }
        if unheld
            .iter()
            .any(|it| diff.findings.missing_blobs.contains_key(&it.digest))
        {
            problems.push(blocker(source).on(&diff.node.name));
        }
    }
    for name in lost {
        session.access.operator.show(Event::Warning(&format!(
            "no host in this run holds the loaded image {name}, so some nodes go without it: load it again, or run `kbundle load --forget {name}`"
        )));
    }
    problems
}

fn blocker(source: &BundleSource) -> Problem {
    match source.media.and_then(Bundle::base) {
        Some(base) => Problem::new(
            Check::Base,
            format!(
                "this bundle is a delta, and no host in the run has all that this one needs of its base {base}"
            ),
            "include a host like it in the run, deliver the base first with `kbundle stage`, or make the full bundle with `kbundle merge`",
        ),
        None => Problem::new(
            Check::Bundle,
            format!(
                "its store lacks the bundle {}, and no host in the run has all that it needs",
                source.id.short()
            ),
            "apply the bundle's file, or leave this host out with --exclude",
        ),
    }
}
