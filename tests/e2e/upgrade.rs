//! `apply` with another bundle than the cluster runs.

use std::path::Path;

use kbundle_tests::{
    Host, Inventory, KUBERNETES, Lab, Traffic, bundle_of, bundle_with, prove_cluster, retry,
    standard_bundle,
};

const NODES: [&str; 5] = ["cp1", "cp2", "cp3", "w1", "w2"];

pub fn inventory_of(lab: &Lab, hosts: &[Host]) -> Inventory {
    let mut inventory = lab.inventory();
    for host in hosts {
        match host.name.starts_with("cp") {
            true => inventory.control_plane(host),
            false => inventory.worker(host),
        };
    }
    inventory.write();
    inventory
}

/// By what runs, and by what the cluster says.
#[track_caller]
pub fn assert_runs(version: &str, lab: &Lab, hosts: &[Host]) {
    let tag = format!("v{version}");
    for host in hosts {
        assert_eq!(
            host.sh("/proc/$(pgrep -x kubelet)/exe --version"),
            format!("Kubernetes {tag}")
        );
        assert_eq!(
            hosts[0].node_field(&host.name, ".status.nodeInfo.kubeletVersion"),
            tag
        );
    }
    let images =
        hosts[0].kubectl("get pods -n kube-system -o 'jsonpath={..spec.containers[*].image}'");
    let stale: Vec<_> = images
        .split(' ')
        .filter(|image| image.contains("/kube-") && !image.ends_with(&tag))
        .collect();
    assert!(
        images.contains("kube-proxy") && stale.is_empty(),
        "{images}"
    );
    assert!(hosts[0].kubectl("get --raw /version").contains(&tag));
    retry("status finds nothing wrong", 60, || {
        lab.run("status").result()
    });
}

pub fn cordoned(control_plane: &Host) -> String {
    control_plane.kubectl(
        "get nodes --field-selector spec.unschedulable=true -o 'jsonpath={..metadata.name}'",
    )
}

fn id_of(host: &Host) -> String {
    host.sh(r#"grep -o '"bundle": *"[^"]*' /var/lib/kbundle/receipt.json | cut -d: -f3"#)
}

mod sweep {
    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_minor_upgrade_loses_no_request() {
        let (old, lab) = (bundle_of("1.33.4"), Lab::new());
        let hosts = lab.boot_all(NODES);
        let [cp1, _, _, w1, _] = &hosts;
        let mut inventory = inventory_of(&lab, &hosts);
        lab.run_with("apply", &old).success();
        cp1.kubectl("cordon cp3");
        lab.write(
            "hook",
            "echo $KBUNDLE_HOOK $(hostname) $KBUNDLE_NODE $(kubelet --version) >>/root/hooks",
        );
        inventory.set("[upgrade]\nbefore-drain = { script = 'hook', on = 'node' }\nafter-return = { script = 'hook', on = 'node' }").write();

        let traffic = Traffic::start(cp1, w1);
        assert_eq!(
            lab.apply(&["--json", "--limit", "w1"]).exits(3).blockers(),
            ["upgrade: w1"]
        );
        lab.apply(&[])
            .exits(3)
            .says("--yes")
            .says("kube-apiserver 1.33.4 → 1.34.3");
        eprintln!("{}", lab.apply(&["--yes", "--timings"]).success().printed());
        traffic.assert_nothing_was_lost();

        assert_runs(KUBERNETES, &lab, &hosts);
        assert_eq!(cordoned(cp1), "cp3");
        assert_eq!(
            w1.sh("cat /root/hooks"),
            "before-drain w1 w1 Kubernetes v1.33.4\nafter-return w1 w1 Kubernetes v1.34.3"
        );
        cp1.sh("test -s /var/lib/kbundle/store-v1/backups/*_before-v1.34.3.backup");
        prove_cluster(cp1, &NODES);
        lab.apply(&[]).success().says("Nothing to do");
        lab.run_with("apply --yes", &old)
            .exits(3)
            .says("cannot go back to 1.33.4");
    }

    /// Kills the operator a while into the first step of this name.
    fn kill_during(lab: &Lab, step: &'static str, seconds: f64) {
        kbundle_tests::kill_during(lab.apply_command(&["--yes", "--json"]), step, seconds);
        retry("a dry run gives a plan", 60, || {
            lab.apply(&["--dry-run"]).result()
        });
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn an_upgrade_whose_operator_is_killed_resumes_and_loses_no_request() {
        let (old, lab) = (bundle_of("1.33.4"), Lab::new());
        let hosts = lab.boot_all(NODES);
        inventory_of(&lab, &hosts);
        lab.run_with("apply", &old).success();
        let traffic = Traffic::start(&hosts[0], &hosts[3]);
        for (step, seconds) in [
            ("upgrade-control-plane", 12.0),
            ("switch", 1.0),
            ("upgrade-addons", 2.0),
            ("drain", 1.0),
            ("switch", 1.0),
        ] {
            kill_during(&lab, step, seconds);
            for host in &hosts {
                retry("its kubelet has its own API server again", 30, || {
                    host.try_sh("! pgrep -ax kubelet | grep detour").result()
                });
            }
        }
        lab.apply(&["--yes"]).success();
        traffic.assert_nothing_was_lost();
        assert_runs(KUBERNETES, &lab, &hosts);
        assert_eq!(cordoned(&hosts[0]), "");
        lab.apply(&[]).success().says("Nothing to do");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_patch_comes_as_a_delta_a_canary_first_and_is_rolled_back_without_media() {
        let old = bundle_of("1.34.0");
        let delta = bundle_with(
            KUBERNETES,
            |manifest| manifest,
            &["--since", old.to_str().unwrap()],
        );
        let lab = Lab::new();
        let hosts = lab.boot_all(NODES);
        let [cp1, cp2, _, w1, _] = &hosts;
        inventory_of(&lab, &hosts);
        lab.run_with("apply", &old).success();
        let former = id_of(cp1);

        let traffic = Traffic::start(cp1, w1);
        lab.run_with("apply --yes --limit cp2", &delta)
            .success()
            .says("stay as they are until a run includes cp1, cp3, w1, w2");
        assert_eq!(
            [cp1, cp2].map(|host| host.sh("kubelet --version")),
            ["Kubernetes v1.34.0", "Kubernetes v1.34.3"]
        );
        lab.run_with("apply --yes", &delta)
            .success()
            .says(&format!("kbundle apply {}", &former[..12]));
        assert_runs(KUBERNETES, &lab, &hosts);

        std::fs::remove_file(old).unwrap();
        lab.run("apply --yes 000000000000")
            .exits(3)
            .says(&former[..12]);
        lab.run(&format!("apply --yes {}", &former[..12])).success();
        traffic.assert_nothing_was_lost();
        assert_runs("1.34.0", &lab, &hosts);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_failure_stops_the_rollout_and_old_bundles_are_collected() {
        let (old, lab) = (bundle_of("1.34.0"), Lab::new());
        let hosts = lab.boot_all(["cp1", "w1", "w2"]);
        let [cp1, w1, w2] = &hosts;
        let mut inventory = inventory_of(&lab, &hosts);
        inventory.set("cluster.profile = 'cis'").write();
        lab.run_with("apply", &old).success();
        let untouched = w2.processes("^kubelet$");

        // A budget that allows nothing.
        let pod = kbundle_tests::Pod::create(cp1, "w1", kbundle_tests::BUSYBOX);
        pod.wait_until_running();
        cp1.kubectl(&format!("label pod {} app=stuck", pod.name));
        cp1.kubectl("create pdb stuck --selector app=stuck --min-available 1");
        // cp1 is drained first, while its new scheduler waits out the former one's lease of 15 seconds.
        inventory
            .clone()
            .set("upgrade.drain-timeout = '40s'")
            .write();
        kbundle_tests::retry("the budget is a blocker", 30, || {
            let refused = lab.apply(&["--dry-run"]);
            let is_named = refused.printed().contains("default/stuck lets no pod go");
            is_named.then_some(()).ok_or(refused)
        });
        lab.apply(&["--dry-run", "--skip-check=budgets"])
            .success()
            .says(&format!(
                "end default/{}, which nothing will start again",
                pod.name
            ));
        lab.apply(&["--yes", "--skip-check=budgets"])
            .exits(1)
            .says("w1: drain")
            .says("disruption budget")
            .says("drain-timeout");
        assert_eq!(
            (cordoned(cp1), w1.sh("kubelet --version")),
            (String::new(), "Kubernetes v1.34.0".to_owned())
        );
        cp1.kubectl("delete pdb stuck");

        lab.write(
            "refuse",
            "kubectl get node $KBUNDLE_NODE -o name; echo storage is not ready; exit 1",
        );
        inventory
            .clone()
            .set("upgrade.before-drain.script = 'refuse'")
            .write();
        lab.apply(&["--yes"])
            .exits(1)
            .says("node/w1")
            .says("storage is not ready");
        pod.try_sh("true").success();

        let files = "cat /var/lib/kubelet/{config.yaml,kubeadm-flags.env} /etc/systemd/system/kubelet.service";
        w1.sh("echo '# as it was' >>/var/lib/kubelet/config.yaml");
        let before = w1.sh(files);
        inventory
            .clone()
            .set("upgrade.return-timeout = '30s'")
            .set_host(w1, "kubelet-args.no-such-flag = '1'")
            .write();
        lab.apply(&["--yes"])
            .exits(1)
            .says("w1: switch")
            .says("unknown flag")
            .says("went back");
        assert_eq!(
            (w1.sh(files), w1.sh("kubelet --version"), cordoned(cp1)),
            (before, "Kubernetes v1.34.0".to_owned(), String::new())
        );
        assert_eq!(w2.processes("^kubelet$"), untouched);
        prove_cluster(cp1, &["w1"]);

        inventory.set("upgrade.batch = 2").write();
        let digest = lab.apply(&["--dry-run", "--json"]).success().json("plan")[0]["digest"]
            .as_str()
            .unwrap()
            .to_owned();
        lab.apply(&["--yes", "--limit", "w1", "--expect-plan", &digest])
            .exits(3)
            .says("the plan is now");
        lab.apply(&["--yes", "--expect-plan", &digest]).success();
        assert_runs(KUBERNETES, &lab, &hosts);
        assert_eq!(cp1.sh("find /etc/kubernetes -type f -perm /077"), "");
        lab.run("status --json")
            .says("failed")
            .says(&id_of(cp1)[..12]);

        only_images_change(&lab, &hosts, standard_bundle());
    }

    fn only_images_change(lab: &Lab, hosts: &[Host; 3], former: &Path) {
        let kept = |host: &Host| {
            host.sh("ls /opt/kbundle/generations | wc -l; ctr -n k8s.io images list -q | grep -c kube-proxy:")
        };
        let lives = || {
            hosts
                .each_ref()
                .map(|host| host.processes("^(kubelet|containerd|kube-apiserver)$"))
        };
        let (before, third) = (
            lives(),
            bundle_with(
                KUBERNETES,
                |manifest| manifest.replace(r#""busybox:1.37""#, ""),
                &[],
            ),
        );
        assert_eq!(kept(&hosts[1]), "2\n2");
        // Nothing is disruptive, so nothing is asked.
        lab.run_with("apply", &third).success().never_says("drain");
        assert_eq!(kept(&hosts[1]), "1\n1");
        lab.run_with("apply", former).success().never_says("drain");
        assert_eq!(lives(), before);
        prove_cluster(&hosts[0], &["cp1", "w1", "w2"]);
    }
}
