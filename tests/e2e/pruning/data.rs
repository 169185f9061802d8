//! Add-ons' claims, custom resources and CRDs, which are kept.

use serde_json::json;

use crate::{
    scenario::{Cluster, Scenario},
    site_release::{Release, claim, definition, object},
};

pub const SCENARIOS: &[Scenario] = &[
    ("others' CRDs", others_crds_are_never_downgraded),
    (
        "a StatefulSet's claims",
        a_stateful_set_that_would_take_its_claims_along_is_kept,
    ),
    ("kept data", data_is_kept_unless_the_inventory_gives_it_up),
    (
        "a chart's own CRD",
        a_chart_that_would_downgrade_its_own_crd_is_refused,
    ),
    (
        "a renamed field",
        a_crd_stays_ahead_however_often_an_older_chart_is_applied,
    ),
];

fn others_crds_are_never_downgraded(cluster: &Cluster) {
    let has_new = |plural: &str| {
        cluster.kubectl(&format!(
            "get crd {plural}.example.com -o 'jsonpath={{..properties.new.type}}'"
        )) == "string"
    };
    cluster.create(definition("Lever", &["old"]));
    cluster.create(definition("Knob", &["old", "new"]));
    let [knob, dial] = ["Knob", "Dial"].map(|kind| definition(kind, &["old"]).to_string());
    Release {
        plain: vec![definition("Lever", &["old", "new"])],
        files: vec![
            (
                "late/Chart.yaml",
                "apiVersion: v2\nname: late\nversion: 1.0.0\n",
            ),
            ("late/crds/knob.yaml", &knob),
            ("late/crds/dial.yaml", &dial),
        ],
        manifest: "[[addon]]\nname = 'late'\nchart = 'late'\n",
        ..Release::default()
    }
    .apply(cluster, "1.0.0")
    .success();
    cluster.apply("--yes").success();
    cluster.kubectl("get crd dials.example.com");
    assert_eq!([has_new("levers"), has_new("knobs")], [true, true]);
}

fn a_crd_stays_ahead_however_often_an_older_chart_is_applied(cluster: &Cluster) {
    let release = |field, version| {
        Release {
            crds: vec![definition("Valve", &[field])],
            ..Release::default()
        }
        .build(version)
    };
    cluster
        .lab
        .run_with("apply --yes", &release("renamed", "3.0.0"))
        .success();
    let older = release("old", "1.0.0");
    for line in ["apply --yes", "apply --yes --repair"] {
        cluster.lab.run_with(line, &older).success();
        assert_eq!(
            cluster.kubectl("get crd valves.example.com -o 'jsonpath={..properties.renamed.type}'"),
            "string"
        );
    }
    cluster.apply("--yes").success();
}

fn a_stateful_set_that_would_take_its_claims_along_is_kept(cluster: &Cluster) {
    let template = json!({"metadata": {"labels": {"app": "db"}}, "spec": {"containers": [{"name": "main", "image": "busybox:1.37"}]}});
    let set = |name| {
        let spec = json!({"replicas": 0, "selector": {"matchLabels": {"app": "db"}}, "template": template, "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"}});
        vec![object(
            "apps/v1",
            "StatefulSet",
            name,
            json!({"spec": spec}),
        )]
    };
    Release {
        plain: set("one"),
        templates: set("other"),
        ..Release::default()
    }
    .apply(cluster, "1.0.0")
    .success();
    cluster.apply("--yes").success();
    cluster.kubectl("delete statefulset one other");
}

fn data_is_kept_unless_the_inventory_gives_it_up(cluster: &Cluster) {
    let with_definitions = |fields: &[&str]| Release {
        plain: vec![definition("Gadget", fields)],
        crds: vec![definition("Widget", fields)],
        ..Release::default()
    };
    let mut full = with_definitions(&["old", "new"]);
    // Helm waits for a claim to be bound.
    let spec = json!({"capacity": {"storage": "1Mi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/tmp/rows"}});
    cluster.create(object(
        "v1",
        "PersistentVolume",
        "rows",
        json!({"spec": spec}),
    ));
    with_definitions(&["old", "new"])
        .apply(cluster, "1.0.0")
        .success();
    full.plain.push(object(
        "example.com/v1",
        "Gadget",
        "one",
        json!({"new": "value"}),
    ));
    full.templates = vec![
        claim("rows"),
        object("example.com/v1", "Widget", "one", json!({"new": "value"})),
        object("v1", "ConfigMap", "charted", json!({})),
    ];
    cluster
        .lab
        .run_with("apply --yes --skip-check storage", &full.build("2.0.0"))
        .success();

    let older = with_definitions(&["old"]).build("1.0.0");
    let plan = cluster.lab.run_with("apply --dry-run", &older);
    let data = || {
        cluster
            .kubectl("get gadgets,widgets,pvc -o 'jsonpath={range .items[*]}{.kind}{.new} {end}'")
    };
    cluster.lab.run_with("apply --yes", &older).success();
    assert_eq!(data(), "Gadgetvalue Widgetvalue PersistentVolumeClaim ");
    assert_eq!(
        cluster.kubectl("get configmap charted --ignore-not-found"),
        ""
    );
    plan.says("keep Gadget default/one")
        .says("keep PersistentVolumeClaim default/rows")
        .says("delete ConfigMap default/charted")
        .says("leave CustomResourceDefinition widgets.example.com");

    let prune = "addon.plain.prune = ['custom-resources']\naddon.chart.prune = ['claims']";
    cluster
        .run_with_settings(prune, |it| it.lab.run_with("apply", &older))
        .exits(3)
        .says("delete Gadget default/one")
        .says("delete PersistentVolumeClaim default/rows");
    cluster
        .run_with_settings(prune, |it| it.lab.run_with("apply --yes", &older))
        .success();
    kbundle_tests::wait_until("only the widget is left", 30, || data() == "Widgetvalue ");
    cluster.apply("--yes").success();
    cluster.kubectl("get crd gadgets.example.com widgets.example.com");
}

fn a_chart_that_would_downgrade_its_own_crd_is_refused(cluster: &Cluster) {
    let release = |fields: &[&str], version| {
        Release {
            templates: vec![definition("Gizmo", fields)],
            ..Release::default()
        }
        .build(version)
    };
    cluster
        .lab
        .run_with("apply --yes", &release(&["old", "new"], "2.0.0"))
        .success();
    cluster
        .lab
        .run_with("apply --yes", &release(&["old", "renamed"], "1.0.0"))
        .exits(3)
        .says("would downgrade")
        .says("gizmos.example.com");
    // By its ID, so that a control plane renders the chart.
    let first = cluster
        .lab
        .run_with("inspect --json", &cluster.bundle)
        .text();
    let id = &first[first.find("\"id\":\"sha256:").unwrap() + 13..][..12];
    cluster
        .lab
        .run(&format!("apply --dry-run {id}"))
        .success()
        .says("keep CustomResourceDefinition gizmos.example.com");
    cluster.apply("--yes").success();
    cluster.kubectl("get crd gizmos.example.com");
}
