//! What add-ons, files and hooks do to a cluster that runs, and what they leave alone.

mod sweep {
    use kbundle_tests::{BUSYBOX, Run};
    use serde_json::{Value, json};

    use crate::{
        scenario::{Cluster, run_all},
        site_release::{Release, claim, definition, object},
    };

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
        cluster.kubectl(r#"patch deployment plain -p '{"spec": {"template": {"spec": {"nodeSelector": null}}}}'"#);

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

    fn objects_of_others_get_their_fields_back(cluster: &Cluster) {
        cluster
            .kubectl("create secret generic theirs --from-literal=own=1 --from-literal=shared=2");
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
        full.apply(cluster, "2.0.0").success();

        let older = with_definitions(&["old"]).build("1.0.0");
        let plan = cluster.lab.run_with("apply --dry-run", &older);
        let data = || {
            cluster.kubectl(
                "get gadgets,widgets,pvc -o 'jsonpath={range .items[*]}{.kind}{.new} {end}'",
            )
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
        let data =
            json!({"data": {"a": "{{ if .Values.refuse }}{{ fail `not like this` }}{{ end }}"}});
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

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn add_ons_files_and_hooks_take_only_what_is_theirs() {
        let bundle = Release::default().build("1.0.0");
        run_all(
            || {
                Cluster::with(&["cp1", "w1"], &bundle, |_, _, inventory| {
                    _ = inventory.set("upgrade.keep = 30")
                })
            },
            &[
                ("support", support_holds_no_value),
                (
                    "an add-on that cannot be rendered",
                    an_add_on_that_cannot_be_rendered_is_a_blocker,
                ),
                (
                    "more overwritten values",
                    a_later_release_that_overwrites_more_gives_all_back,
                ),
                (
                    "a former name",
                    helm_deletes_nothing_that_others_made_under_a_former_name,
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
                ("others' objects", objects_of_others_get_their_fields_back),
                ("a shared object", two_add_ons_share_an_object),
                ("an edited list", the_sites_later_edits_to_a_list_stay),
                (
                    "changing hands",
                    what_changes_hands_or_only_looks_like_its_own_stays,
                ),
                (
                    "an add-on that breaks workers",
                    an_add_on_that_breaks_only_workers_fails,
                ),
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
                    "an add-on's NetworkPolicy",
                    an_add_on_with_a_network_policy_is_a_blocker,
                ),
                ("a bad hook or file", a_bad_hook_or_file_reaches_one_member),
            ],
        );
    }
}
