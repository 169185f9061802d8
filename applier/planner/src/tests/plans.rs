//! What a run does, and in which order.

use super::*;

#[test]
fn workers_wait_for_the_first_control_plane_and_no_other() {
    let world = World::new(HOSTS);
    let desired = world.desired();
    let hosts = blank(&desired);
    let steps =
        apply::apply(&desired, &hosts).summaries(|_, step| (name(&step.task), String::new()));
    let mut waited_for = vec![
        steps
            .iter()
            .position(|step| step.name == "join-worker")
            .unwrap(),
    ];
    let mut names = std::collections::BTreeSet::new();
    while let Some(id) = waited_for.pop() {
        waited_for.extend(steps[id].needs.iter().chain(&steps[id].after));
        names.insert((steps[id].host.as_deref(), steps[id].name));
    }
    assert!(names.contains(&(Some("cp1"), "init")) && names.contains(&(None, "issue-token")));
    assert!(!names.iter().any(|(host, _)| *host == Some("cp2")));
}

#[test]
fn what_releases_leave_in_a_cluster_is_read_whole() {
    fn assert_read<T: serde::Serialize + serde::de::DeserializeOwned>(name: &str) {
        let root = env!("CARGO_MANIFEST_DIR");
        let path = format!("{root}/../../tests/fixtures/formats/cluster-v1/{name}");
        let text = std::fs::read_to_string(path).unwrap();
        let stored: serde_json::Value = serde_json::from_str(&text).unwrap();
        let read: kbundle_protocol::Versioned<T> = serde_json::from_str(&text).unwrap();
        let read = serde_json::json!(read.content);
        for (key, value) in stored["content"].as_object().unwrap() {
            assert_eq!(read[key], *value, "{name}: {key}");
        }
    }
    assert_read::<Record>("record.json");
    assert_read::<Note>("addon.json");
    assert_read::<Owned>("owned.json");
    assert_read::<crate::kube::Loaded>("loaded.json");
}

#[test]
fn the_init_node_installs_first_unless_the_bundle_is_large() {
    let waits = |world: &World| {
        let desired = world.desired();
        let mut hosts = blank(&desired);
        for diff in &mut hosts {
            diff.findings.missing_images = vec!["pause".to_owned()];
        }
        let plan = apply::apply(&desired, &hosts);
        let label = |id: usize| {
            let task = &plan.steps[id].task;
            format!("{} {}", task.host().unwrap_or_default(), name(task))
        };
        let installs = (0..plan.steps.len()).filter(|&id| label(id).ends_with(" install"));
        let pairs = installs.flat_map(|id| plan.steps[id].after.iter().map(move |&it| (id, it)));
        Vec::from_iter(pairs.map(|(id, other)| format!("{} after {}", label(id), label(other))))
    };
    let mut world = World::new(HOSTS);
    assert_eq!(
        waits(&world),
        [
            "cp2 install after cp1 import",
            "w1 install after cp1 import"
        ]
    );
    world.lock.binaries[0].files[0].size = 2_000_000_000;
    assert!(waits(&world).is_empty());
}

#[test]
fn a_new_host_gets_rules_for_its_guards_by_consent_unless_it_waives_them() {
    let mut world = World::new(HOSTS);
    world.hosts[2].facts.active_units = [render::guards::FIREWALLD, render::guards::FAPOLICYD]
        .map(String::from)
        .into();
    let asked = |world: &World| {
        let desired = world.desired();
        let mut hosts = blank(&desired);
        for diff in &mut hosts {
            let kinds = render::parts(&desired, diff.node)
                .into_iter()
                .map(|it| it.kind);
            diff.findings.drift = kinds.map(|kind| (kind, Default::default())).collect();
        }
        let steps = apply::apply(&desired, &hosts).steps;
        steps
            .iter()
            .filter(|it| it.disruptive)
            .flat_map(|it| it.details.clone())
            .collect::<String>()
    };
    assert_eq!(world.blockers(), [""; 0]);
    assert!(asked(&world).contains("open 10250/tcp") && asked(&world).contains("/opt/kbundle"));
    let policy = world
        .file(2, kbundle_protocol::paths::FIREWALLD_POLICIES[1])
        .unwrap();
    assert!(policy.contains(r#"<destination address="10.244.0.0/16"/>"#));
    world.hosts[2].config.skip_checks = [Check::Firewalld, Check::Fapolicyd].into();
    assert_eq!(asked(&world), "");
    world.hosts[1].facts.active_units = [render::guards::FIREWALLD.to_owned()].into();
    let opened = asked(&world);
    assert!(
        ["6443", "2379", "2380", "10250"]
            .iter()
            .all(|port| opened.contains(port)),
        "{opened}"
    );
}

#[test]
fn a_restore_warns_of_a_sites_file_that_it_replaces() {
    use crate::plan::restore;
    let world = World::new(HOSTS);
    let desired = world.desired();
    let mut hosts = blank(&desired);
    let drift = kbundle_protocol::Drift {
        foreign: vec!["/etc/containerd/config.toml".into()],
        ..Default::default()
    };
    hosts[0].findings.drift.insert(PartKind::Containerd, drift);
    let contents = restore::Contents::default();
    let warnings = restore::plan(&desired, &hosts[..2], &[], &contents).warnings;
    assert!(warnings.concat().contains("config.toml is not kbundle's"));
}
