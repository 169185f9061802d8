//! Add-ons, hooks and files that fail, are refused or break the cluster.

use kbundle_bundles::Bundle;
use kbundle_tests::{BUSYBOX, Run};
use serde_json::json;

use crate::{
    scenario::{Cluster, Scenario},
    site_release::{Release, object},
};

pub const SCENARIOS: &[Scenario] = &[
    ("support", support_holds_no_value),
    (
        "a damaged record",
        old_bundles_stay_while_a_kept_ones_record_is_damaged,
    ),
    (
        "an add-on that cannot be rendered",
        an_add_on_that_cannot_be_rendered_is_a_blocker,
    ),
    (
        "an add-on that breaks DNS",
        an_add_on_that_breaks_dns_fails_until_it_is_gone,
    ),
    (
        "a repeated hook",
        a_hook_that_breaks_pods_goes_no_further_when_the_run_is_repeated,
    ),
    ("lost add-ons", lost_and_failed_add_ons_are_reported),
    (
        "an add-on that breaks workers",
        an_add_on_that_breaks_only_workers_fails,
    ),
    (
        "an add-on's NetworkPolicy",
        an_add_on_with_a_network_policy_is_a_blocker,
    ),
    ("a bad hook or file", a_bad_hook_or_file_reaches_one_member),
];

fn lost_and_failed_add_ons_are_reported(cluster: &Cluster) {
    for name in ["plain", "chart"] {
        cluster.kubectl(&format!("delete deployment {name}"));
        _ = cluster.await_problem(&format!(
            "add-on {name} has lost its Deployment default/{name}"
        ));
        cluster
            .apply("--skip-check health")
            .success()
            .says("Left for a later run");
        cluster.apply("--yes").success();
        cluster.await_deployment(name);
    }
    cluster.kubectl(r#"patch deployment plain -p '{"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}, "template": {"spec": {"nodeSelector": {"no": "where"}}}}}'"#);
    _ = cluster.await_problem("add-on plain has no ready pod");
    cluster
        .apply("")
        .exits(1)
        .says("add-on plain has no ready pod");
    cluster.kubectl(
        r#"patch deployment plain -p '{"spec": {"template": {"spec": {"nodeSelector": null}}}}'"#,
    );

    let invalid = object(
        "v1",
        "Service",
        "invalid",
        json!({"spec": {"ports": [{"port": 0}]}}),
    );
    let failing = Release {
        templates: vec![invalid],
        ..Release::default()
    }
    .build("1.0.0");
    cluster.lab.run_with("apply --yes", &failing).exits(1);
    _ = cluster.await_problem("add-on chart has failed");
    cluster.apply("--yes").success();
}

fn an_add_on_that_breaks_dns_fails_until_it_is_gone(cluster: &Cluster) {
    let plain = vec![object(
        "v1",
        "Service",
        "kube-dns",
        json!({"metadata": {"namespace": "kube-system"}, "spec": {"selector": {"k8s-app": "none"}}}),
    )];
    let bundle = Release {
        plain,
        ..Release::default()
    }
    .build("1.0.0");
    cluster.give_up_soon();
    for _ in 0..2 {
        cluster
            .lab
            .run_with("apply --yes", &bundle)
            .exits(1)
            .says("cannot resolve a Service's name");
    }
    cluster.apply("--yes").success();

    let data = json!({"Corefile": ".:53 {\n health\n ready\n whoami\n}\n"});
    let plain = vec![object(
        "v1",
        "ConfigMap",
        "coredns",
        json!({"metadata": {"namespace": "kube-system"}, "data": data}),
    )];
    cluster.inventory.write();
    Release {
        plain,
        ..Release::default()
    }
    .apply(cluster, "1.0.0")
    .exits(1)
    .says("CoreDNS went back");
    cluster.apply("--yes").success();
}

fn a_hook_that_breaks_pods_goes_no_further_when_the_run_is_repeated(cluster: &Cluster) {
    let ([cp1, w1], path) = (
        [&cluster.hosts[0], &cluster.hosts[1]],
        "/etc/cni/net.d/00-bad.conflist",
    );
    // The second also makes the Node unready.
    let no_plugin = r#"{"cniVersion": "0.4.0", "name": "bad", "plugins": [{"type": "gone"}]}"#;
    for (when, config, ready) in [
        ("after-join", no_plugin, "true"),
        ("before-prepare", "broken", "false"),
    ] {
        let script = format!("echo '{config}' >{path}");
        let manifest = &format!("[[hook]]\nscript = 'bad.sh'\nwhen = '{when}'\n");
        let bundle = Release {
            files: vec![("bad.sh", &script)],
            manifest,
            ..Release::default()
        }
        .build("1.0.0");
        cluster.give_up_soon();
        for _ in 0..2 {
            cluster
                .lab
                .run_with("apply --yes", &bundle)
                .exits(1)
                .says("cp1: probe");
            cluster.kubectl(&format!(
                "wait --timeout 60s --for condition=Ready={ready} node/cp1"
            ));
        }
        w1.try_sh(&format!("test -e {path}")).exits(1);
        cp1.sh(&format!("rm {path}"));
        cluster.inventory.write();
        cluster.apply("--yes").success();
    }
}

fn an_add_on_that_breaks_only_workers_fails(cluster: &Cluster) {
    let path = "/etc/cni/net.d/00-bad.conflist";
    let config = r#"{"cniVersion": "0.4.0", "name": "bad", "plugins": [{"type": "gone"}]}"#;
    let container = json!({
        "name": "main", "image": BUSYBOX, "command": ["sh", "-c", format!("echo '{config}' >{path}; sleep 3600")],
        "volumeMounts": [{"name": "cni", "mountPath": "/etc/cni"}],
    });
    let spec = json!({"containers": [container], "terminationGracePeriodSeconds": 0, "volumes": [{"name": "cni", "hostPath": {"path": "/etc/cni"}}]});
    let labels = json!({"app": "bad"});
    let set = json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}});
    let bundle = Release {
        files: vec![(
            "bad.yaml",
            &object("apps/v1", "DaemonSet", "bad", set).to_string(),
        )],
        manifest: "[[addon]]\nname = 'bad'\nmanifests = 'bad.yaml'\n",
        ..Release::default()
    }
    .build("1.0.0");
    let apply = |cluster: &Cluster| cluster.lab.run_with("apply --yes", &bundle);
    // So that the add-on is all that changes, and no step is the worker's.
    cluster
        .run_with_settings("addon.bad.enabled = false", apply)
        .success();
    cluster.give_up_soon();
    apply(cluster).exits(1).says("w1: probe");
    cluster.kubectl("delete daemonset bad --cascade=foreground");
    cluster.hosts[1].sh(&format!("rm {path}"));
    cluster.inventory.write();
    cluster.apply("--yes").success();
}

fn an_add_on_with_a_network_policy_is_a_blocker(cluster: &Cluster) {
    let policy = || {
        vec![object(
            "networking.k8s.io/v1",
            "NetworkPolicy",
            "deny",
            json!({"spec": {"podSelector": {}}}),
        )]
    };
    for release in [
        Release {
            plain: policy(),
            ..Release::default()
        },
        Release {
            templates: policy(),
            ..Release::default()
        },
    ] {
        assert_eq!(
            cluster
                .lab
                .run_with("apply --yes --json", &release.build("1.0.0"))
                .exits(3)
                .blockers(),
            ["network-policy:"]
        );
    }
    let enforcing = Release {
        templates: policy(),
        manifest: "network-policy = true\n",
        ..Release::default()
    };
    enforcing.apply(cluster, "1.0.0").success();
    cluster.apply("--yes").success();
}

fn a_bad_hook_or_file_reaches_one_member(cluster: &Cluster) {
    let having = |path: &str| {
        cluster
            .hosts
            .iter()
            .filter(|host| host.try_sh(&format!("test -e {path}")).succeeded())
            .count()
    };
    for (when, manifest) in [
        (
            "before",
            "[[hook]]\nscript = 'bad.sh'\nwhen = 'before-prepare'\n",
        ),
        (
            "after",
            "[[hook]]\nscript = 'bad.sh'\nwhen = 'after-join'\n",
        ),
    ] {
        let bundle = Release {
            files: vec![("bad.sh", "touch /root/hook-${KBUNDLE_HOOK%-*}; exit 1")],
            manifest,
            ..Release::default()
        }
        .build("1.0.0");
        cluster
            .lab
            .run_with("apply", &bundle)
            .exits(3)
            .says("consent")
            .says("run the hook");
        cluster.lab.run_with("apply --yes", &bundle).exits(1);
        assert_eq!(having(&format!("/root/hook-{when}")), 1);
    }
    let files = vec![(
        "cni",
        r#"{"cniVersion": "0.4.0", "name": "bad", "plugins": [{"type": "gone"}]}"#,
    )];
    let bundle = Release {
        files,
        manifest: "[[file]]\nfrom = 'cni'\nto = '/etc/cni/net.d/00-bad.conflist'\n",
        ..Release::default()
    }
    .build("1.0.0");
    cluster
        .lab
        .run_with("apply --yes", &bundle)
        .exits(1)
        .says("a pod does not start there")
        .says("went back to its former files")
        .never_says("w1: probe");
    assert_eq!(having("/etc/cni/net.d/00-bad.conflist"), 0);
    cluster.apply("--yes").success();
}

fn an_add_on_that_cannot_be_rendered_is_a_blocker(cluster: &Cluster) {
    let data = json!({"data": {"a": "{{ if .Values.refuse }}{{ fail `not like this` }}{{ end }}"}});
    let templates = vec![object("v1", "ConfigMap", "picky", data)];
    let bundle = Release {
        templates,
        ..Release::default()
    }
    .build("1.0.0");
    cluster
        .run_with_settings("addon.chart.values.refuse = true", |it| {
            it.lab.run_with("apply --yes", &bundle)
        })
        .exits(3)
        .says("not like this");
}

fn support_holds_no_value(cluster: &Cluster) {
    cluster
        .run_with_settings("addon.chart.values.adminPass = 'open-sesame'", |it| {
            it.lab.run("support -o support.tgz")
        })
        .success();
    let search = |text| {
        cluster
            .lab
            .command("sh")
            .args(["-c", &format!("tar -xzOf support.tgz | grep -c {text}")])
            .run()
            .succeeded()
    };
    assert!(search("adminPass") && !search("open-sesame"));
}

fn old_bundles_stay_while_a_kept_ones_record_is_damaged(cluster: &Cluster) {
    let [kept, last] = ["1.1.0", "1.2.0"].map(|it| Release::default().build(it));
    for bundle in [&kept, &last] {
        cluster.lab.run_with("apply --yes", bundle).success();
    }
    let [id, old] = [&kept, &cluster.bundle].map(|it| Bundle::open(it).unwrap().id());
    let (worker, records) = (&cluster.hosts[1], "/var/lib/kbundle/store-v1/bundles");
    worker.sh(&format!("truncate -s0 {records}/{}.share.json", id.hex()));
    let collect = || {
        cluster.run_with_settings("upgrade.keep = 1", |it| {
            it.lab.run_with("apply --yes", &last)
        })
    };

    let warning = format!(
        "w1 keeps its old bundles, because its record of bundle {} is damaged",
        id.short()
    );
    collect().success().says(&warning).says("kbundle stage");
    worker.sh(&format!("test -e {records}/{}", old.hex()));
    cluster.lab.run_with("stage", &kept).success();
    collect().success().never_says("is damaged");
    worker.sh(&format!("test ! -e {records}/{}", old.hex()));
    cluster.apply("--yes").success();
}
