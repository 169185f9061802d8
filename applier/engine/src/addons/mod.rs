//! Which of the bundle's add-ons a cluster lacks, and with which values it is to get them.

pub mod notes;
pub mod rehearsal;
mod values;

use anyhow::Result;
use kbundle_bundles::{Addon, Digest};
use kbundle_manifests::inventory::SiteAddon;
use serde_json::json;

pub use values::{facts, filled};

use crate::{
    Event, Problem, Stop,
    session::Session,
    site::{Due, Note, Site, installs_a_network},
    supply::Supply,
};
use notes::Release;

/// Fills in the site's add-ons, and the problems that they have. With `repair`, unchanged ones are due as well.
pub async fn examine<'a>(
    site: &mut Site<'a>,
    supply: &Supply<'_>,
    session: &Session<'_>,
    repair: bool,
) -> Result<(), Stop> {
    let (lock, api) = (site.lock, &session.api);
    let warn = |text: String| session.access.operator.show(Event::Warning(&text));
    let is_bundled = |name: &String| lock.addons.iter().any(|addon| addon.name == *name);
    let mut notes = match site.cluster {
        Some(_) => notes::read(api).await?,
        None => Default::default(),
    };
    for name in site
        .inventory
        .addons
        .keys()
        .filter(|name| !is_bundled(name))
    {
        warn(format!(
            "the bundle has no add-on {name}, so [addon.{name}] in the inventory has no effect"
        ));
    }
    for name in notes.keys().filter(|name| !is_bundled(name)) {
        warn(format!(
            "the bundle has no add-on {name}, which stays in the cluster as it is"
        ));
    }
    let unmentioned = SiteAddon::default();
    for addon in &lock.addons {
        let wanted = site
            .inventory
            .addons
            .get(&addon.name)
            .unwrap_or(&unmentioned);
        if !wanted.enabled {
            continue;
        }
        let values = match values::gather(addon, wanted, site, session.fleet).await {
            Ok(values) => values,
            Err(problem) => {
                site.problems.push(problem);
                continue;
            }
        };
        let was_begun = notes.contains_key(&addon.name);
        let former = notes.remove(&addon.name).unwrap_or_default();
        let release = match site.cluster.and(addon.chart.as_ref()) {
            Some(_) => Release::latest(api, &addon.name, addon.namespace()).await?,
            None => None,
        };
        site.problems.extend(moved(addon, &former, session).await?);
        let files: Vec<_> = addon.files().map(|it| it.digest).collect();
        let fingerprint = Digest::of(
            json!([files, addon.namespace, facts(site).by_name(), values.texts]).to_string(),
        );
        let is_deployed = release.as_ref().is_some_and(Release::is_deployed);
        if !repair
            && former.fingerprint == Some(fingerprint)
            && (addon.chart.is_none() || is_deployed)
        {
            continue;
        }
        let is_running = match &release {
            Some(_) => is_deployed || former.has_run,
            None => former.has_run && former.release.is_none(),
        };
        if addon.pod_network && !is_running && !was_begun {
            site.problems.extend(rival_network(addon, site));
        }
        site.addons.push(Due {
            addon,
            values,
            timeout: wanted.timeout,
            fingerprint,
            is_running,
            former,
            is_unrehearsed: wanted.has_values(),
        });
    }
    hold_back(site, warn);
    rehearsal::here(site, supply).await;
    Ok(())
}

fn rival_network(addon: &Addon, site: &Site) -> Option<Problem> {
    let rival = site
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
    Some(Problem::new("pod-network", cause, remedy))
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
        .map(|_| Problem::new("addon", cause, remedy)))
}

/// An add-on's pods start anywhere, so it waits for a run that gives every working node its images.
fn hold_back(site: &mut Site, warn: impl Fn(String)) {
    let managed = site
        .inventory
        .hosts
        .iter()
        .filter(|host| host.managed)
        .count();
    let is_partial = site.selected().count() < managed;
    let nodes = site
        .cluster
        .into_iter()
        .flat_map(|cluster| &cluster.nodes)
        .filter(|it| is_partial && it.is_ready());
    let mut awaited: Vec<_> = nodes
        .map(|it| &*it.metadata.name)
        .filter(|name| site.selected().all(|node| node.name.as_str() != *name))
        .collect();
    if awaited.is_empty() && !site.selected().any(|node| node.is_control_plane()) {
        awaited.push("a control plane");
    }
    if !awaited.is_empty() && !site.addons.is_empty() {
        let names: Vec<_> = site.addons.drain(..).map(|due| &*due.addon.name).collect();
        warn(format!(
            "these add-ons wait for a run that also includes {}: {}",
            awaited.join(", "),
            names.join(", ")
        ));
    }
}
