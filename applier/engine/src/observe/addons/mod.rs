//! Which of the bundle's add-ons a cluster lacks, and with which values it is to get them.

mod changes;
pub mod installed;
mod leaving;
pub mod notes;
pub mod pruning;
pub mod rehearsal;
mod storage;
mod values;

use std::collections::BTreeMap;

use anyhow::Result;
use kbundle_bundles::{Addon, Digest};
use kbundle_manifests::{Check, inventory::SiteAddon};
use kbundle_planner::{
    Problem,
    model::{DesiredState, Note, PendingAddon, installs_a_network},
    text::is_lower,
};
use notes::Release;
use pruning::Installer;
use serde_json::json;
pub use values::{facts, filled};

use super::bundles;
use crate::{
    bundle_source::BundleSource,
    kube::resources::Finder,
    operator::{Error, Event},
    session::Session,
};

/// Fills in the site's add-ons, and the problems that they have. With `repair`, unchanged ones are due as well.
/// Returns those that should run once the plan has.
pub async fn examine<'a>(
    desired: &mut DesiredState<'a>,
    source: &BundleSource<'_>,
    earlier: &[BundleSource<'_>],
    session: &Session<'_>,
    repair: bool,
) -> Result<Vec<&'a Addon>, Error> {
    let (lock, api) = (desired.lock, &session.api);
    let warn = |text: String| session.access.operator.show(Event::Warning(&text));
    let is_bundled = |name: &String| lock.addons.iter().any(|addon| addon.name == *name);
    let mut notes = match desired.cluster {
        Some(_) => notes::read(api).await?,
        None => Default::default(),
    };
    for name in desired
        .inventory
        .addons
        .keys()
        .filter(|name| !is_bundled(name) && !notes.contains_key(*name))
    {
        warn(format!(
            "the bundle has no add-on {name}, so [addon.{name}] in the inventory has no effect"
        ));
    }
    let leaving = leaving::take_from(&mut notes, desired);
    let (unmentioned, mut releases) = (SiteAddon::default(), BTreeMap::new());
    for addon in &lock.addons {
        let wanted = desired
            .inventory
            .addons
            .get(&addon.name)
            .unwrap_or(&unmentioned);
        if !wanted.enabled || wanted.hold {
            continue;
        }
        let values = match values::gather(addon, wanted, desired, session.fleet).await {
            Ok(values) => values,
            Err(problem) => {
                desired.problems.push(problem);
                continue;
            }
        };
        let was_begun = notes.get(&addon.name).is_some_and(Note::is_installed);
        let former = notes.get(&addon.name).cloned().unwrap_or_default();
        let release = match desired.cluster.and(addon.chart.as_ref()) {
            Some(_) => Release::latest(api, &addon.name, addon.namespace()).await?,
            None => None,
        };
        desired
            .problems
            .extend(moved(addon, &former, session).await?);
        let files: Vec<_> = addon.files().map(|it| it.digest).collect();
        let mut inputs = vec![
            json!(files),
            json!(addon.namespace),
            json!(facts(desired).fingerprinted()),
            json!(values.texts),
        ];
        inputs.extend((!wanted.prune.is_empty()).then(|| json!(wanted.prune)));
        let fingerprint = Digest::of(json!(inputs).to_string());
        let is_deployed = release.as_ref().is_some_and(Release::is_deployed);
        let is_current = !repair
            && former.fingerprint == Some(fingerprint)
            && (addon.chart.is_none() || is_deployed);
        if is_current {
            let objects = installed::objects(addon, &former, release.as_ref())?;
            if installed::workloads(api, &objects)
                .await?
                .iter()
                .all(|(_, found)| found.is_some())
            {
                continue;
            }
        }
        let mut installed = release
            .as_ref()
            .map(|it| it.objects(addon.namespace(), true))
            .transpose()?
            .unwrap_or_default();
        installed.extend(former.all_objects().cloned());
        let is_running = match &release {
            Some(_) => is_deployed || former.has_run,
            None => former.has_run && former.release.is_none(),
        };
        if addon.pod_network && !is_running && !was_begun {
            desired.problems.extend(rival_network(addon, desired));
        }
        desired.addons.push(PendingAddon {
            addon,
            values,
            timeout: wanted.timeout,
            fingerprint,
            is_running,
            is_repair: is_current,
            former,
            is_unrehearsed: false,
            has_values: wanted.has_values(),
            installed,
            prune: wanted.prune.clone(),
            pruning: Default::default(),
            changes: Vec::new(),
            pulls: false,
            objects: Default::default(),
        });
        releases.extend(release.map(|it| (&*addon.name, it)));
    }
    // One that has failed or lost a workload is trouble even while it waits.
    let is_broken = |due: &&PendingAddon| {
        due.is_repair || (due.former.is_installed() && due.former.fingerprint.is_none())
    };
    let broken = Vec::from_iter(
        desired
            .addons
            .iter()
            .filter(is_broken)
            .map(|due| &*due.addon.name),
    );
    let mut held = hold_back(desired, warn);
    held.retain(|name| !broken.contains(name));
    notes.retain(|name, _| desired.addons.iter().all(|due| due.addon.name != *name));
    let objects = notes.values().flat_map(|note| {
        note.all_objects()
            .map(|key| (key.clone(), Installer::of(note.release.is_some())))
    });
    let mut wanted = objects.collect();
    if !desired.addons.is_empty() {
        let past = changes::Past { earlier, releases };
        rehearse(desired, source, session, &past, &mut wanted).await?;
    }
    leaving::plan(leaving, desired, earlier, &wanted, api, warn).await?;
    let is_there = |addon: &&Addon| {
        !desired.holds_addon(&addon.name) || notes.get(&addon.name).is_some_and(Note::is_installed)
    };
    Ok(desired
        .enabled_addons()
        .filter(|addon| !held.contains(&&*addon.name))
        .filter(is_there)
        .collect())
}

/// The site's add-ons that the cluster has been given.
pub async fn begun<'a>(
    desired: &DesiredState<'a>,
    session: &Session<'_>,
) -> Result<Vec<&'a Addon>> {
    let notes = notes::read(&session.api).await?;
    Ok(desired
        .enabled_addons()
        .filter(|it| notes.get(&it.name).is_some_and(Note::is_installed))
        .collect())
}

/// `wanted` starts as the objects of the add-ons that are not due.
async fn rehearse(
    desired: &mut DesiredState<'_>,
    source: &BundleSource<'_>,
    session: &Session<'_>,
    past: &changes::Past<'_>,
    wanted: &mut pruning::Wanted,
) -> Result<()> {
    let renderer = rehearsal::Renderer::new(desired, source, session.fleet);
    let (mut renderings, mut changes, mut problems) = (Vec::new(), Vec::new(), Vec::new());
    for due in &desired.addons {
        let rendered = renderer.render(due).await;
        if matches!(rendered, Ok(None)) && !due.installed.is_empty() {
            let mut cause = format!(
                "add-on {} cannot be rendered before the run, so the plan cannot say what it would delete",
                due.addon.name
            );
            cause.extend(
                renderer
                    .refusal
                    .take()
                    .map(|error| due.values.scrub(&format!("\n{error:#}"))),
            );
            problems.push(Problem::new(Check::Addon, cause, "set TMPDIR to a directory that has room and lets programs run, and check the bundle with `kbundle verify`"));
        }
        let rendered = rendered.unwrap_or_else(|error| {
            let cause = due
                .values
                .scrub(&format!("add-on {}: {error:#}", due.addon.name));
            problems.push(Problem::new(
                Check::Addon,
                cause,
                "correct its values in the inventory",
            ));
            None
        });
        let by = |key| (key, Installer::of(due.addon.chart.is_some()));
        match &rendered {
            Some(documents) => {
                problems.extend(rehearsal::problems(desired, due, documents));
                wanted.extend(pruning::objects(due, documents).into_keys().map(by));
            }
            None => wanted.extend(due.installed.iter().cloned().map(by)),
        }
        let mut lines = Vec::new();
        if let Some(documents) = rendered.as_ref().filter(|_| due.is_running) {
            lines = changes::describe(due, documents, past, &renderer, session.fleet).await?;
        }
        changes.push(lines);
        renderings.push(rendered);
    }
    problems.extend(storage::check(desired, &renderings, &session.api).await?);
    let running = bundles::running(session.fleet, source).await?;
    let goes_back = running.iter().any(|former| {
        former.name == desired.lock.name && is_lower(&desired.lock.version, &former.version)
    });
    let (finder, refuses_policies) = (
        Finder::new(&session.api),
        desired.refuses_network_policies(),
    );
    for ((due, rendered), changes) in desired.addons.iter_mut().zip(renderings).zip(changes) {
        due.changes = changes;
        due.objects = pruning::objects(due, rendered.as_deref().unwrap_or_default())
            .into_keys()
            .collect();
        due.pulls = rendered
            .as_ref()
            .is_some_and(|it| !rehearsal::pulls(due, it).is_empty());
        due.is_unrehearsed = rendered.is_none() && (due.has_values || refuses_policies);
        if let Some(documents) = rendered.filter(|_| desired.cluster.is_some()) {
            let (pruning, problem) =
                pruning::plan(due, &documents, wanted, goes_back, desired.lock, &finder).await?;
            due.pruning = pruning;
            problems.extend(problem);
        }
    }
    desired.problems.extend(problems);
    Ok(())
}

fn rival_network(addon: &Addon, desired: &DesiredState) -> Option<Problem> {
    let rival = desired
        .cluster?
        .daemon_sets
        .iter()
        .find(|set| installs_a_network(set))?["metadata"]["name"]
        .as_str()?;
    let cause = format!(
        "add-on {} is a pod network, and the cluster has one: the DaemonSet {rival}",
        addon.name
    );
    let remedy = format!(
        "set `enabled = false` under [addon.{}]; skip this check only if it is that same network",
        addon.name
    );
    Some(Problem::new(Check::PodNetwork, cause, remedy))
}

/// A second release would fight the first over its objects.
async fn moved(addon: &Addon, former: &Note, session: &Session<'_>) -> Result<Option<Problem>> {
    let stays = |namespace: &&String| addon.chart.is_some() && addon.namespace() == *namespace;
    let Some(namespace) = former.release.as_ref().filter(|it| !stays(it)) else {
        return Ok(None);
    };
    let cause = format!(
        "add-on {} is a Helm release in the namespace {namespace}, and in this bundle it is not",
        addon.name
    );
    let remedy = format!(
        "restore that in the manifest, or run `helm uninstall --namespace {namespace} {}` first",
        addon.name
    );
    Ok(Release::latest(&session.api, &addon.name, namespace)
        .await?
        .map(|_| Problem::new(Check::Addon, cause, remedy)))
}

/// An add-on's pods start anywhere, so it waits for a run that gives every working node its images.
fn hold_back<'a>(desired: &mut DesiredState<'a>, warn: impl Fn(String)) -> Vec<&'a str> {
    let mut awaited = desired.nodes_left_out();
    if awaited.is_empty() && !desired.selected().any(|node| node.is_control_plane()) {
        awaited.push("a control plane");
    }
    if !awaited.is_empty() && !desired.addons.is_empty() {
        let names: Vec<_> = desired
            .addons
            .drain(..)
            .map(|due| &*due.addon.name)
            .collect();
        warn(format!(
            "these add-ons wait for a run that also includes {}: {}",
            awaited.join(", "),
            names.join(", ")
        ));
        return names;
    }
    Vec::new()
}
