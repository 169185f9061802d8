//! Asks each selected host how it differs from what it should be.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use kbundle_bundles::Blob;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    diff::{NodeDiff, damage, mounted_by_others},
    model::{DesiredState, Node},
    render::artifacts::Artifacts,
};
use kbundle_protocol::{Damage, Generation, Part, Rehash, Survey};

use crate::{bundle_source::BundleSource, fleet::Fleet, transport::Agent};

/// Has the host hash its files, and returns the damage. `plugins` includes the CNI plugins, which a network add-on may overwrite.
pub async fn find(
    agent: &Agent,
    generation: Generation,
    plugins: bool,
    blobs: Vec<Blob>,
) -> Result<Damage> {
    let megabytes = blobs.iter().map(|blob| blob.size).sum::<u64>() >> 20;
    let call = Rehash {
        generation,
        plugins,
        blobs,
    };
    agent
        .send(call, &[], Duration::from_secs(180 + megabytes))
        .await
}

/// How closely hosts look at their files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Sizes,
    /// Hash what is installed.
    Programs,
    /// And the store.
    Everything,
}

/// The hosts that answered, and a problem for each that did not.
pub async fn survey<'a>(
    depth: Depth,
    desired: &'a DesiredState<'a>,
    fleet: &Fleet<'_>,
    source: &'a BundleSource<'a>,
) -> (Vec<NodeDiff<'a>>, Vec<Problem>) {
    let ask = async |node: &'a Node<'a>| -> Result<NodeDiff<'a>, Problem> {
        let mut wanted = NodeDiff::wanted(desired, node);
        let Artifacts {
            generation,
            images,
            extras,
        } = wanted.artifacts.clone();
        if depth != Depth::Sizes {
            let mut blobs = wanted.artifacts.blobs();
            blobs.retain(|_| depth == Depth::Everything);
            let plugins = desired.settings.has_default_network();
            let found = find(fleet.agent(node.id()), generation.clone(), plugins, blobs);
            let unhashed =
                |error| Problem::new(Check::Inspect, error, "check the host's disk").on(&node.name);
            wanted.damage = found.await.map_err(unhashed)?;
        }
        let images = images.filter(|_| !damage::includes_ctr(&wanted.damage));
        // Without systemd there are no units to ask about, and the checks say so.
        let parts = if node.facts().systemd {
            wanted.parts.iter().map(Part::for_survey).collect()
        } else {
            Vec::new()
        };
        match fleet
            .agent(node.id())
            .call(Survey {
                bundle: source.id,
                blobs: wanted.artifacts.blobs(),
                generation,
                images,
                parts,
                paths: mounted_by_others(desired, node),
                files: extras.files,
                packages: extras.packages,
            })
            .await
        {
            Ok(findings) => {
                let receipt = &node.facts().receipt;
                wanted.runs_bundle = receipt.bundle == Some(source.id);
                wanted.earlier_bundles = receipt
                    .bundle
                    .iter()
                    .chain(&receipt.earlier)
                    .copied()
                    .filter(|&id| id != source.id)
                    .collect();
                Ok(wanted.with(findings, source.packs()))
            }
            Err(error) => Err(Problem::new(
                Check::Inspect,
                error,
                format!(
                    "put that right on the host, or leave it out with --exclude {}",
                    node.name
                ),
            )
            .on(&node.name)),
        }
    };
    let (mut diffs, mut problems) = (Vec::new(), Vec::new());
    for result in join_all(desired.selected().map(ask)).await {
        match result {
            Ok(host) => diffs.push(host),
            Err(problem) => problems.push(problem),
        }
    }
    (diffs, problems)
}
