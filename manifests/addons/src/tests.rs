use serde_json::{Value, json};

use super::*;

fn found(kind: &str, spec: Value) -> Found {
    let object = json!({"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "x"}, "spec": spec});
    Found::among(
        &documents(&object.to_string()).unwrap(),
        &["quay.io/unused".to_owned()],
    )
    .unwrap()
}

fn names(sightings: &[kbundle_bundles::ImageReference]) -> Vec<&str> {
    sightings
        .iter()
        .map(|it| {
            it.image
                .trim_start_matches("docker.io/")
                .trim_start_matches("library/")
        })
        .collect()
}

#[test]
fn every_pod_template_gives_its_images() {
    let pod = json!({
        "containers": [{"image": "a:1"}, {"image": "quay.io/unused/b:1"}, {"image": "auto"}, "odd"],
        "initContainers": [{"image": "org/b:2"}],
        "volumes": [{"image": {"reference": "ghcr.io/data/c:3"}}],
    });
    let found = found(
        "CronJob",
        json!({"jobTemplate": {"spec": {"template": {"spec": pod}}}}),
    );
    assert_eq!(names(&found.images), ["a:1", "org/b:2", "ghcr.io/data/c:3"]);
    assert_eq!(
        (
            &*found.images[0].place,
            found.mentions.len(),
            found.pulls.len()
        ),
        ("CronJob/x", 0, 0)
    );
}

#[test]
fn containers_that_always_pull_are_noted() {
    let pinned = format!("a@sha256:{}", "0".repeat(64));
    for (image, policy, pulls) in [
        ("a:1", "Always", 1),
        ("a", "", 1),
        ("a:latest", "", 1),
        ("a:latest", "IfNotPresent", 0),
        ("a:1", "", 0),
        (&pinned, "", 0),
    ] {
        let found = found(
            "Pod",
            json!({"containers": [{"image": image, "imagePullPolicy": policy}]}),
        );
        assert_eq!(found.pulls.len(), pulls, "{image} {policy}");
    }
    for spec in [
        json!({"image": "org/db:latest"}),
        json!({"pod": "image: a:1\nimagePullPolicy: Always\n"}),
    ] {
        assert_eq!(found("Thing", spec.clone()).pulls.len(), 1, "{spec}");
    }
}

#[test]
fn hidden_images_are_guessed() {
    for (spec, image) in [
        (
            json!({"command": ["manager", "--engine", "longhornio/engine:v1.10.1"]}),
            "longhornio/engine:v1.10.1",
        ),
        (
            json!({"args": ["--reloader=quay.io/org/reloader:v0.8"]}),
            "quay.io/org/reloader:v0.8",
        ),
        (
            json!({"args": ["--helper-image", "busybox:1.37"]}),
            "busybox:1.37",
        ),
        (
            json!({"args": ["sh", "-c", "run --image=busybox:1.37 now"]}),
            "busybox:1.37",
        ),
        (
            json!({"env": [{"name": "RELATED_IMAGE_DB", "value": "postgres:16"}]}),
            "postgres:16",
        ),
        (
            json!({"env": [{"name": "AGENT_IMAGE", "value": "quay.io/org/agent"}]}),
            "quay.io/org/agent:latest",
        ),
        (json!({"args": ["--image=alpine"]}), "alpine:latest"),
        (
            json!({"args": ["--image-repository=quay.io/org"]}),
            "quay.io/org",
        ),
        (
            json!({"helper.yaml": "spec:\n  containers:\n  - name: helper\n    image: busybox\n"}),
            "busybox:latest",
        ),
        (
            json!({"ini": "[csi]\nplugin = localhost:5000/csi:v3\n"}),
            "localhost:5000/csi:v3",
        ),
        (
            json!({"cephVersion": {"image": "quay.io/ceph/ceph:v19"}}),
            "quay.io/ceph/ceph:v19",
        ),
        (
            json!({"driver": {"repository": "nvcr.io/nvidia", "image": "driver", "version": "580"}}),
            "nvcr.io/nvidia/driver:580",
        ),
        (
            json!({"image": {"registry": "quay.io", "repository": "org/db", "tag": 16}}),
            "quay.io/org/db:16",
        ),
        (json!({"images": {"proxy": "envoy:1.30"}}), "envoy:1.30"),
    ] {
        assert_eq!(
            names(&found("Thing", spec.clone()).mentions),
            [image],
            "{spec}"
        );
    }
}

#[test]
fn what_only_resembles_an_image_is_not() {
    let spec = json!({
        "args": ["--listen=0.0.0.0:8080", "--peer", "db.default.svc:5432", "https://example.com/a:b", "unix:///run/csi.sock", "/data:/data",
            "--taint=node-role.kubernetes.io/control-plane:NoSchedule", "--image-pull-policy=IfNotPresent", "10.244.0.0/16", "example.com:8080/metrics"],
        "text": "The image is pulled at 12:30.",
        "apiVersion": "apps/v1",
        "imagePullSecrets": [{"name": "org/secret"}],
        "template": {"metadata": {"annotations": {"docs": "org/page:top"}}},
    });
    assert_eq!(names(&found("Thing", spec).mentions), [""; 0]);
    assert_eq!(
        names(&found("Secret", json!({"login": "user/name:password"})).mentions),
        [""; 0]
    );
    let schema = json!({"properties": {"image": {"description": "such as org/example:1", "default": "org/real:2"}}});
    assert_eq!(
        names(&found("CustomResourceDefinition", schema).mentions),
        ["org/real:2"]
    );
}

#[test]
fn documents_keep_their_text_and_bad_ones_name_their_line() {
    let object = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata:\n  80: 0644\n  x: |\n    ---\n";
    let list =
        "kind: List\nitems: [{apiVersion: v1, kind: Pod, metadata: {name: b, namespace: c}}]";
    let read = documents(&format!(
        "---\n# nothing\n--- # a comment\n{object}---\n\n---\n{list}"
    ))
    .unwrap();
    assert_eq!((read.len(), &*read[0].text), (2, object));
    assert_eq!(read[1].names().next().unwrap().to_string(), "Pod/b");
    for bad in ["replicas: 2", "a: [", "<html>"] {
        let error = format!(
            "{:#}",
            documents(&format!("{object}---\n{bad}")).unwrap_err()
        );
        assert!(error.contains("starts at line 9"), "{error}");
    }
}

#[test]
fn facts_are_filled_in_and_a_misspelt_one_is_refused() {
    let facts = ClusterFacts::sample();
    assert_eq!(
        facts
            .fill("${kbundle.pod-cidr-v6} ${HOME} ${kbundle.api-endpoint}/")
            .unwrap(),
        "fd00:10:244::/56 ${HOME} apiserver.cluster.local:6443/"
    );
    let error = facts.fill("${kbundle.pod_cidr}").unwrap_err().to_string();
    assert!(
        error.contains("${kbundle.pod_cidr} is not") && error.contains("pod-cidr"),
        "{error}"
    );
}

#[test]
fn a_registry_and_a_tag_are_shared_with_the_tables_below_and_beside() {
    let settings = json!({
        "global": {"hub": "example.com/mesh", "tag": "2.0", "variant": "slim", "proxy": {"image": "proxy"}},
        "pilot": {"hub": "", "tag": "", "image": "pilot"},
        "gate": {"tag": "3", "image": "gate"},
    });
    let spec = json!({"a": settings.to_string(), "b": {"image": "org/other:1"}});
    let found = found("ConfigMap", spec);
    let mesh =
        ["gate:3", "pilot:2.0-slim", "proxy:2.0-slim"].map(|it| format!("example.com/mesh/{it}"));
    assert_eq!(
        names(&found.mentions),
        ["org/other:1", &mesh[0], &mesh[1], &mesh[2]]
    );
    assert!(found.pulls.is_empty());
}

#[test]
fn a_template_gives_only_the_whole_names_in_it() {
    let text = "{{- if .Wanted }}\n- image: \"{{ choose .Settings }}\"\n- image: org/{{ .Name }}:1\n- image: {{ .It | default \"org/real:1\" }}\n{{- end }}\n";
    assert_eq!(
        names(&found("ConfigMap", json!({"recipe": text})).mentions),
        ["org/real:1"]
    );
    let either = json!({"recipe": "image: {{ if .Debug }}org/a:debug{{- else }}org/a:1{{ end }}"});
    assert_eq!(
        names(&found("ConfigMap", either).mentions),
        ["org/a:1", "org/a:debug"]
    );
}

#[test]
fn a_drivers_image_is_asked_for_once_and_may_end_with_an_os() {
    let schema = json!({"properties": {"image": {"default": "example.com/driver"}}});
    let spec = json!({
        "driver": {"repository": "example.com", "image": "driver", "version": "7.1"},
        "splitter": {"enabled": false, "image": "splitter"},
    });
    let objects = [("CustomResourceDefinition", schema), ("Card", spec)].map(|(kind, spec)| {
        json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "x"}, "spec": spec})
            .to_string()
    });
    let found = Found::among(&documents(&objects.join("\n---\n")).unwrap(), &[]).unwrap();
    assert_eq!(names(&found.mentions), ["example.com/driver:7.1"]);
    let plain = self::found("Thing", json!({"image": "example.com/driver:7.1"}));
    let answered = |found: &Found| {
        ["7.1", "7.1-debian12", "7.1-alpine", "7.10-debian12"]
            .map(|tag| answers(&found.mentions[0], &format!("example.com/driver:{tag}")))
    };
    assert_eq!(answered(&found), [true, true, false, false]);
    assert_eq!(answered(&plain), [true, false, false, false]);
}

#[test]
fn known_operators_give_the_images_that_they_have_compiled_in() {
    let started = |image: &str, chart: Value| {
        let addon =
            json!({"name": "a", "chart": chart, "excluded": ["ghcr.io/cloudnative-pg/pgbouncer"]});
        let found = found("Pod", json!({"containers": [{"image": image}]}));
        let all = operators::started(&serde_json::from_value(addon).unwrap(), &found);
        Vec::from_iter(all.into_iter().map(|it| it.image))
    };
    let archive =
        json!({"source": "file:chart", "size": 0, "digest": kbundle_bundles::Digest::of("")});
    let chart = json!({"name": "tigera-operator", "version": "v3.32.1", "archive": archive});
    for (operator, chart, image) in [
        ("v1.42.0", chart.clone(), "quay.io/calico/whisker:v3.32.0"),
        ("v1.42.99", chart, "quay.io/calico/whisker:v3.32.1"),
        ("v1.36.5", Value::Null, "docker.io/calico/node"),
        ("v1.50.0", Value::Null, "quay.io/calico"),
    ] {
        let all = started(&format!("quay.io/tigera/operator:{operator}"), chart);
        assert!(all.iter().any(|it| it == image), "{all:?}");
    }
    for (operator, tag) in [("1.30.0", ":18.4-system-trixie"), ("9.0.0", "")] {
        assert_eq!(
            started(
                &format!("ghcr.io/cloudnative-pg/cloudnative-pg:{operator}"),
                Value::Null
            ),
            [format!("ghcr.io/cloudnative-pg/postgresql{tag}")]
        );
    }
}

#[test]
fn images_that_an_operator_starts_only_on_request_get_a_warning() {
    let warnings = |image: &str| {
        operators::on_request(&found("Pod", json!({"containers": [{"image": image}]})))
    };
    assert!(
        warnings("rook/ceph:v1.20.6")
            .concat()
            .contains("CephCOSIDriver")
    );
    assert!(warnings("quay.io/ceph/ceph:v19").is_empty());
}

#[test]
fn fingerprints_take_the_facts_that_clusters_have_stored_them_with() {
    let names = Vec::from_iter(
        ClusterFacts::sample()
            .fingerprinted()
            .into_iter()
            .map(|it| it.0),
    );
    assert_eq!(
        names.join(" "),
        "api-endpoint api-host api-port cluster-name dns-domain pod-cidr pod-cidr-v4 pod-cidr-v6 service-cidr"
    );
}
