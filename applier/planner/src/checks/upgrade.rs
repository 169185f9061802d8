//! Whether the cluster can get from what it runs to the bundle and the inventory.

use kbundle_manifests::Check;
use kbundle_protocol::{Flag, Unfinished};
use semver::Version;

use crate::{
    diff::{
        NodeDiff,
        change::{self, API_SERVER, Change, ETCD},
    },
    kube::{ClusterState, Overlay},
    model::{DesiredState, JoinState, Minor},
    problem::Problem,
};

/// The earliest etcd of each minor from which the next minor is a safe step.
const MIN_ETCD_TO_UPGRADE: [Version; 2] = [Version::new(3, 5, 26), Version::new(3, 6, 11)];

/// How many minors a kubelet may be behind the API servers.
const KUBELET_SKEW: u64 = 3;

pub fn check(desired: &DesiredState, diffs: &[NodeDiff]) -> Vec<Problem> {
    let Some(cluster) = desired.cluster else {
        return Vec::new();
    };
    let mut problems = settings(desired, cluster);
    let changes: Vec<_> = diffs
        .iter()
        .map(|diff| (diff.node, Change::of(desired, diff)))
        .collect();
    let upgraded: Vec<_> = changes
        .iter()
        .filter(|(_, change)| change.control_plane)
        .map(|(node, _)| node.name.as_str())
        .collect();
    let switched: Vec<_> = changes
        .iter()
        .filter(|(_, change)| change.programs)
        .map(|(node, _)| *node)
        .collect();
    if upgraded.is_empty() && switched.is_empty() {
        return problems;
    } else if let Some(problem) = path(desired, cluster) {
        problems.push(problem);
        return problems;
    }

    let target = &desired.lock.kubernetes;
    // One that joins anew has left only a mirror pod.
    let joins = |name: &str| desired.joining().any(|node| node.name.as_str() == name);
    let behind = cluster
        .versions_of(API_SERVER)
        .into_iter()
        .filter(|(name, version)| {
            version.minor < target.minor && !upgraded.contains(name) && !joins(name)
        });
    let behind: Vec<_> = behind.map(|(name, _)| name).collect();
    for worker in switched
        .iter()
        .filter(|node| !node.is_control_plane() && !behind.is_empty())
    {
        let cause = format!(
            "its kubelet would be a minor ahead of the API server on {}",
            behind.join(", ")
        );
        problems.push(
            Problem::new(
                Check::Upgrade,
                cause,
                "upgrade every control plane first, or in the same run",
            )
            .on(&worker.name),
        );
    }
    if !upgraded.is_empty() {
        problems.extend(control_planes(desired, cluster));
        problems.extend(etcd(desired, cluster));
    }
    problems
}

pub fn check_node(diff: &NodeDiff) -> Option<Problem> {
    let (node, receipt) = (diff.node, &diff.node.facts().receipt);
    let was_begun_otherwise = node.is_prepared()
        && receipt
            .generation
            .is_some_and(|id| id != diff.artifacts.generation.id());
    let begun_with = receipt.bundle.map(|id| id.short()).unwrap_or_default();
    let remedy = format!("finish that first, with the bundle that began it ({begun_with})");
    was_begun_otherwise.then(|| {
        Problem::new(
            Check::Upgrade,
            "it has half joined, with other programs than this bundle has",
            remedy,
        )
    })
}

/// A blocker for each adoption that was cut off. Only `adopt` finishes what it began.
pub fn unfinished_adoptions(desired: &DesiredState) -> impl Iterator<Item = Problem> {
    let midway = desired
        .selected()
        .filter(|node| node.join_state == JoinState::Member && node.is_being_adopted());
    midway.map(|node| {
        Problem::new(
            Check::Adopt,
            "its adoption was cut off",
            "run `kbundle adopt` again",
        )
        .on(&node.name)
    })
}

fn settings(desired: &DesiredState, cluster: &ClusterState) -> Vec<Problem> {
    let (wanted, applied) = (Overlay::wanted(desired), &desired.settings.record.applied);
    if !desired.settings.ours && wanted != *applied {
        let cause = "the inventory has SANs, component arguments, mounted files or merged cluster settings, and kbundle did not create this cluster";
        return vec![Problem::new(
            Check::ChangedSettings,
            cause,
            "take the cluster over with `kbundle adopt`, or take those out of the inventory",
        )];
    }
    let problem = |key| {
        let remedy = "this cannot change once a cluster exists: remove the key, or give it the cluster's value";
        Problem::new(
            Check::FixedSetting,
            format!("the inventory changes merge.cluster.{key}"),
            remedy,
        )
    };
    wanted
        .contradictions(applied, &cluster.config)
        .into_iter()
        .map(problem)
        .collect()
}

/// Kubernetes goes up a minor at a time, and never down one.
fn path(desired: &DesiredState, cluster: &ClusterState) -> Option<Problem> {
    let target = &desired.lock.kubernetes;
    let running = cluster
        .versions_of(API_SERVER)
        .into_iter()
        .map(|(_, version)| version);
    let running: Vec<_> = running.chain(cluster.version()).collect();
    kubernetes_step(running.iter().min()?, running.iter().max()?, target)
}

fn kubernetes_step(oldest: &Version, newest: &Version, target: &Version) -> Option<Problem> {
    let (cause, remedy) = if newest.minor > target.minor {
        (
            format!("the cluster runs Kubernetes {newest}, and cannot go back to {target}"),
            format!(
                "apply a bundle of 1.{}; only `kbundle restore` with a backup from before the upgrade returns to 1.{}",
                newest.minor, target.minor
            ),
        )
    } else if oldest.minor + 1 < target.minor {
        let path: Vec<_> = (oldest.minor + 1..target.minor)
            .map(|minor| format!("1.{minor}"))
            .collect();
        (
            format!("the cluster runs Kubernetes {oldest}, and {target} skips a minor"),
            format!("first apply a bundle of {}", path.join(", then of ")),
        )
    } else {
        return None;
    };
    Some(Problem::new(Check::Upgrade, cause, remedy))
}

fn control_planes(desired: &DesiredState, cluster: &ClusterState) -> Vec<Problem> {
    if !desired.settings.ours {
        let cause =
            "the bundle would upgrade control planes of a cluster that kbundle did not create";
        return vec![Problem::new(
            Check::Upgrade,
            cause,
            "take the cluster over with `kbundle adopt` and a bundle of its version",
        )];
    }
    let target = &desired.lock.kubernetes;
    let mut problems = Vec::new();
    for object in &cluster.nodes {
        let name = &object.name;
        let node = desired.nodes.iter().find(|node| node.name.as_str() == name);
        let is_resumed = node.is_some_and(|node| node.is_midway(Unfinished::Programs));
        let (cause, remedy) = if object.is_control_plane() && !object.is_ready() && !is_resumed {
            (
                "it is not ready, and an upgrade needs every control plane".to_owned(),
                format!("bring it back, or run `kbundle remove {name}`"),
            )
        } else if let Some(old) = object
            .kubelet_version()
            .filter(|version| version.minor + KUBELET_SKEW < target.minor)
        {
            (
                format!("its kubelet, {old}, would be more than {KUBELET_SKEW} minors behind"),
                "first apply the cluster's present bundle to it".to_owned(),
            )
        } else if let Some(old) = object.kubelet_version()
            && let Some(stop) = Minor::of(&old).stop_before(desired.minor())
        {
            (
                format!("its kubelet, {old}, cannot skip 1.{stop}"),
                format!("first apply a bundle of 1.{stop} to it"),
            )
        } else if !desired.minor().has_addon_phase() && !node.is_some_and(|node| node.selected) {
            ("before 1.32, kubeadm replaces kube-proxy on every node, and this one would lack the image".to_owned(), "upgrade all nodes in one run".to_owned())
        } else {
            continue;
        };
        problems.push(Problem::new(Check::Upgrade, cause, remedy).on(name));
    }
    problems
}

fn etcd(desired: &DesiredState, cluster: &ClusterState) -> Option<Problem> {
    let target = change::bundled_etcd(desired)?;
    let running: Vec<_> = cluster
        .versions_of(ETCD)
        .into_iter()
        .map(|(_, version)| version)
        .collect();
    let flags = Flag::listed(&change::cluster_config(desired, cluster, true), ETCD);
    etcd_step(running.iter().min()?, running.iter().max()?, &target)
        .or_else(|| etcd_flags(&flags, &target))
}

fn etcd_flags(flags: &[Flag], target: &Version) -> Option<Problem> {
    let is_gone = |name: &&str| {
        name.starts_with("experimental-") || ["discovery", "discovery-proxy"].contains(name)
    };
    let gone = Vec::from_iter(flags.iter().map(|flag| &*flag.name).filter(is_gone));
    (target.minor >= 7 && !gone.is_empty()).then(|| {
        Problem::new(
            Check::Upgrade,
            format!("etcd {target} would not start with --{}", gone.join(", --")),
            "take that out of [cluster.etcd.args], or out of the ConfigMap kubeadm-config if it stands only there. etcd has most of them without `experimental-`, or as `feature-gates`",
        )
    })
}

fn etcd_step(oldest: &Version, newest: &Version, target: &Version) -> Option<Problem> {
    let build = |version: String| {
        format!("first apply a bundle with `etcd` under [kubernetes] set to {version}")
    };
    if newest.minor > target.minor {
        let remedy = format!("build the bundle with etcd = \"{newest}\" under [kubernetes]");
        Some(Problem::new(
            Check::Upgrade,
            format!("the cluster runs etcd {newest}, whose data {target} cannot read"),
            remedy,
        ))
    } else if oldest.minor + 1 < target.minor {
        Some(Problem::new(
            Check::Upgrade,
            format!("etcd {oldest} to {target} skips a minor"),
            build(format!("a 3.{}", oldest.minor + 1)),
        ))
    } else {
        let least = MIN_ETCD_TO_UPGRADE.into_iter().find(|least| {
            least.minor == oldest.minor && oldest.patch < least.patch && least.minor < target.minor
        })?;
        Some(Problem::new(
            Check::EtcdUpgrade,
            format!("etcd {oldest} to {target} is not a safe step, and can cost the quorum"),
            // The tags of kubeadm's images end so.
            build(format!("\"{least}-0\" or a later 3.{}", least.minor)),
        ))
    }
}

#[cfg(test)]
mod tests {
    use kbundle_manifests::Check;

    #[test]
    fn etcd_3_7_is_refused_the_flags_that_it_lacks() {
        let args = serde_json::json!([{"name": "snapshot-count", "value": "1"}, {"name": "experimental-max-learners", "value": "2"}]);
        let flags: Vec<super::Flag> = serde_json::from_value(args).unwrap();
        let cause = |flags, target: &str| {
            super::etcd_flags(flags, &target.parse().unwrap()).map(|it| it.cause)
        };
        assert_eq!(
            cause(&flags, "3.7.0").unwrap(),
            "etcd 3.7.0 would not start with --experimental-max-learners"
        );
        assert_eq!(
            (cause(&flags, "3.6.11"), cause(&flags[..1], "3.7.0")),
            (None, None)
        );
    }

    #[test]
    fn kubernetes_goes_up_a_minor_at_a_time() {
        let remedy = |oldest: &str, newest: &str, target: &str| {
            let [oldest, newest, target] = [oldest, newest, target].map(|it| it.parse().unwrap());
            super::kubernetes_step(&oldest, &newest, &target).map(|problem| problem.remedy)
        };
        assert_eq!(remedy("1.33.4", "1.34.3", "1.34.0"), None);
        assert_eq!(
            remedy("1.31.4", "1.31.4", "1.34.3").unwrap(),
            "first apply a bundle of 1.32, then of 1.33"
        );
        assert!(
            remedy("1.33.4", "1.34.3", "1.33.4")
                .unwrap()
                .contains("kbundle restore")
        );
    }

    #[test]
    fn the_default_etcd_of_each_minor_is_a_safe_step_to_the_next() {
        let asked = [
            "3.5.15-0", "3.5.16-0", "3.5.21-0", "3.6.4-0", "3.6.6-0", "3.6.8-0", "3.7.0-0",
        ];
        let default = |(minor, tag): (u64, &str)| {
            kbundle_manifests::manifest::etcd::raised(minor, tag)
                .unwrap_or(tag.to_owned())
                .parse()
                .unwrap()
        };
        for pair in Vec::from_iter((31..).zip(asked).map(default)).windows(2) {
            assert_eq!(super::etcd_step(&pair[0], &pair[0], &pair[1]), None);
        }
    }

    #[test]
    fn etcd_takes_only_safe_steps() {
        let step = |from: &str, to: &str| {
            let from = from.parse().unwrap();
            super::etcd_step(&from, &from, &to.parse().unwrap()).and_then(|problem| problem.check())
        };
        assert_eq!(step("3.5.16-0", "3.5.21-0"), None);
        assert_eq!(step("3.5.21-0", "3.5.16-0"), None);
        assert_eq!(step("3.5.26-0", "3.6.5-0"), None);
        assert_eq!(step("3.5.21-0", "3.6.5-0"), Some(Check::EtcdUpgrade));
        assert_eq!(step("3.6.8-0", "3.7.0-0"), Some(Check::EtcdUpgrade));
        assert_eq!(step("3.6.11-0", "3.7.0-0"), None);
        let [old, new] = ["3.6.8-0", "3.7.0-0"].map(|it| it.parse().unwrap());
        assert!(
            super::etcd_step(&old, &old, &new)
                .unwrap()
                .remedy
                .contains("\"3.6.11-0\"")
        );
        assert_eq!(step("3.6.4-0", "3.5.26-0"), Some(Check::Upgrade));
        assert_eq!(step("3.5.26-0", "3.7.0-0"), Some(Check::Upgrade));
    }
}
