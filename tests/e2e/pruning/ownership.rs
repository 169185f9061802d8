//! Which objects and fields an add-on deletes or gives back.

use serde_json::{Value, json};

use crate::{
    scenario::{Cluster, Scenario},
    site_release::{Release, object},
};

pub const SCENARIOS: &[Scenario] = &[
    (
        "more overwritten values",
        a_later_release_that_overwrites_more_gives_all_back,
    ),
    (
        "a former name",
        helm_deletes_nothing_that_others_made_under_a_former_name,
    ),
    ("others' objects", objects_of_others_get_their_fields_back),
    ("a shared object", two_add_ons_share_an_object),
    ("an edited list", the_sites_later_edits_to_a_list_stay),
    (
        "changing hands",
        what_changes_hands_or_only_looks_like_its_own_stays,
    ),
];

fn objects_of_others_get_their_fields_back(cluster: &Cluster) {
    cluster.kubectl("create secret generic theirs --from-literal=own=1 --from-literal=shared=2");
    let state = || {
        cluster.kubectl("get secret theirs -o 'jsonpath={.data}'; kubectl get -n kube-system deployment coredns -o 'jsonpath={.spec}'")
    };
    let before = state();
    let plain = vec![
        object(
            "v1",
            "Secret",
            "theirs",
            json!({"stringData": {"shared": "3", "added": "4"}}),
        ),
        object(
            "apps/v1",
            "Deployment",
            "coredns",
            json!({"metadata": {"namespace": "kube-system"}, "spec": {"replicas": 1}}),
        ),
        object("v1", "ConfigMap", "passing", json!({"data": {"a": "b"}})),
    ];
    Release {
        plain,
        ..Release::default()
    }
    .apply(cluster, "1.0.0")
    .success();
    assert_ne!(state(), before);
    let plan = cluster.apply("--dry-run");
    cluster.apply("--yes").success();
    assert_eq!(state(), before);
    assert_eq!(
        cluster.kubectl("get configmap passing --ignore-not-found"),
        ""
    );
    plan.says("delete ConfigMap default/passing")
        .says("give up its fields of Secret default/theirs");
}

fn a_later_release_that_overwrites_more_gives_all_back(cluster: &Cluster) {
    cluster.kubectl("create configmap site --from-literal=a=site --from-literal=b=site");
    let apply = |data: Value| {
        let plain = vec![object("v1", "ConfigMap", "site", json!({"data": data}))];
        Release {
            plain,
            ..Release::default()
        }
        .apply(cluster, "1.0.0")
        .success();
    };
    let state = || cluster.kubectl("get configmap site -o 'jsonpath={.data.a} {.data.b}'");
    apply(json!({"a": "one"}));
    apply(json!({"a": "two", "b": "two"}));
    apply(json!({"a": "one"}));
    assert_eq!(state(), "one site");
    cluster.apply("--yes").success();
    assert_eq!(state(), "site site");
}

fn helm_deletes_nothing_that_others_made_under_a_former_name(cluster: &Cluster) {
    let templates = vec![object("v1", "Secret", "db", json!({}))];
    Release {
        templates,
        ..Release::default()
    }
    .apply(cluster, "1.0.0")
    .success();
    cluster.kubectl("delete secret db");
    cluster.kubectl("create secret generic db");
    cluster.apply("--yes").success();
    cluster.kubectl("get secret db");
}

fn two_add_ons_share_an_object(cluster: &Cluster) {
    let map = |data: Value| object("v1", "ConfigMap", "shared", json!({"data": data}));
    let apply = |second: Value| {
        Release {
            plain: vec![map(json!({"a": "first", "b": "first"}))],
            files: vec![("second.yaml", &second.to_string())],
            manifest: "[[addon]]\nname = 'second'\nmanifests = 'second.yaml'\n",
            ..Release::default()
        }
        .apply(cluster, "1.0.0")
        .success();
        cluster.kubectl("get configmap shared -o 'jsonpath={.data.a} {.data.b} {.data.c}.'")
    };
    assert_eq!(
        apply(map(json!({"b": "second", "c": "second"}))),
        "first second second."
    );
    assert_eq!(
        apply(object("v1", "ConfigMap", "unshared", json!({}))),
        "first first ."
    );
    cluster.apply("--yes").success();
}

fn the_sites_later_edits_to_a_list_stay(cluster: &Cluster) {
    cluster.deploy(
        "edited",
        0,
        json!({}),
        json!({"env": [{"name": "A", "value": "1"}, {"name": "B", "value": "site"}]}),
    );
    let container = json!({"name": "main", "env": [{"name": "B", "value": "add-on"}, {"name": "C", "value": "add-on"}]});
    let plain = vec![object(
        "apps/v1",
        "Deployment",
        "edited",
        json!({"spec": {"template": {"spec": {"containers": [container]}}}}),
    )];
    Release {
        plain,
        ..Release::default()
    }
    .apply(cluster, "1.0.0")
    .success();
    cluster.kubectl("set env deployment/edited A=2");
    cluster.apply("--yes").success();
    assert_eq!(
        cluster.kubectl("get deployment edited -o 'jsonpath={..env[*].value}'"),
        "2 site"
    );
}

fn what_changes_hands_or_only_looks_like_its_own_stays(cluster: &Cluster) {
    cluster.deploy(
        "placed",
        0,
        json!({"nodeSelector": {"disk": "ssd"}}),
        json!({}),
    );
    cluster.kubectl("create configmap released");
    cluster.kubectl("annotate configmap released meta.helm.sh/release-name=plain meta.helm.sh/release-namespace=default");
    let moving = || vec![object("v1", "Secret", "moving", json!({}))];
    let plain = vec![
        object(
            "apps/v1",
            "Deployment",
            "placed",
            json!({"spec": {"template": {"spec": {"nodeSelector": {"role": "infra"}}}}}),
        ),
        object("v1", "ConfigMap", "released", json!({"data": {"a": "b"}})),
    ];
    Release {
        plain,
        templates: moving(),
        ..Release::default()
    }
    .apply(cluster, "1.0.0")
    .success();
    Release {
        plain: moving(),
        ..Release::default()
    }
    .apply(cluster, "1.0.0")
    .success();
    let left = [
        "get deployment placed -o 'jsonpath={..nodeSelector}'",
        "get configmap released --ignore-not-found -o name",
        "get secret moving --ignore-not-found -o name",
    ];
    assert_eq!(
        left.map(|it| cluster.kubectl(it)),
        [r#"{"disk":"ssd"}"#, "configmap/released", "secret/moving"]
    );
    cluster.apply("--yes").success();
}
