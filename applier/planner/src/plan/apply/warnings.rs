//! What the operator should know about a plan, and that stops nothing.

use kbundle_protocol::{NODE_REGISTRY, PartKind};

use super::planner::{Lane, Planner};
use crate::{
    model::RuntimeKind,
    render::{extras, mirrors},
};

impl Planner<'_> {
    pub(super) fn warn_of_hosts(&mut self) {
        let (desired, warnings) = (self.desired, &mut self.plan.warnings);
        for Lane { diff, entry, .. } in &self.lanes {
            let name = &diff.node.name;
            let is_new = entry.is_some() || diff.node.is_being_adopted();
            for (part, drift) in &diff.findings.drift {
                let fate = match part {
                    PartKind::RootKubeconfig if entry.is_none() => continue,
                    PartKind::RootKubeconfig => "stays as it is",
                    _ => "is replaced; a copy stays in /var/lib/kbundle/replaced",
                };
                warnings.extend(drift.foreign.iter().map(|path| {
                    format!("{name}: {} is not kbundle's, and {fate}", path.display())
                }));
            }
            if extras::lacks_distribution(desired, diff.node) {
                warnings.push(format!(
                    "{name}: the bundle has no packages for {}, so it gets none",
                    diff.node.facts().distribution
                ));
            }
            let obstacle = mirrors::obstacle(diff.node)
                .filter(|_| is_new && diff.node.runtime.kind != RuntimeKind::Named);
            warnings.extend(obstacle.map(|why| {
                format!("{name}: its pods cannot pull the bundle's images again, as {why}")
            }));
            if diff.drifted(PartKind::Registry).is_some() {
                warnings.extend(mirrors::bypassing(desired, diff.node).iter().map(|path| format!("{name}: pulls that {} governs do not ask the node's own registry: put http://{NODE_REGISTRY} first in it", path.display())));
            }
            match diff.node.runtime.kind {
                RuntimeKind::Adopted if is_new => warnings.push(format!(
                    "{name}: its own containerd is used, as it is configured"
                )),
                RuntimeKind::Named if is_new => warnings.push(format!(
                    "{name}: its runtime gets no images from the bundle, and must pull them"
                )),
                _ => {}
            }
        }
    }

    pub(super) fn warn(&mut self) {
        self.warn_of_hosts();
        let (desired, warnings) = (self.desired, &mut self.plan.warnings);
        // Hosts outside the run may have names that only they know.
        let knows_all = desired.nodes.len() == desired.inventory.hosts.len()
            || desired
                .inventory
                .hosts
                .iter()
                .all(|diff| diff.name.is_some());
        let is_listed = |name: &str| {
            desired
                .nodes
                .iter()
                .map(|node| &node.name)
                .chain(desired.inventory.hosts.iter().flat_map(|diff| &diff.name))
                .any(|listed| listed.as_str() == name)
        };
        let objects = desired
            .cluster
            .into_iter()
            .flat_map(|cluster| &cluster.nodes);
        let unlisted: Vec<_> = objects
            .map(|object| &*object.name)
            .filter(|name| !is_listed(name))
            .collect();
        if knows_all && desired.settings.ours && !unlisted.is_empty() {
            warnings.push(format!("the inventory lacks {}, which stay in the cluster as they are: list them, or run `kbundle remove`", unlisted.join(", ")));
        }
        let Some(first) = desired.joining().next() else {
            return;
        };
        if !desired.can_run_pods() {
            warnings.push("the nodes stay NotReady until a pod network is installed".to_owned());
        }
        let in_run = |name: &str| desired.selected().any(|node| node.name.as_str() == name);
        let outside = desired
            .cluster
            .into_iter()
            .flat_map(|cluster| &cluster.nodes)
            .map(|object| &*object.name);
        let outside: Vec<_> = outside.filter(|name| !in_run(name)).collect();
        if !outside.is_empty()
            && ((desired.settings.has_default_network() && !desired.all_learn_routes())
                || (first.is_control_plane() && desired.settings.record.vip.is_some()))
        {
            warnings.push(format!(
                "this run does not change {}, so they get no word of a new control plane, and may get no route to the new nodes' pods: \
                 apply to them later or, where they are not managed, add the routes yourself",
                outside.join(", ")
            ));
        }
    }
}
