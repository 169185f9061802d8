//! Power cuts that lose what was not synced, on a virtual machine that is the whole cluster.

mod sweep {
    use std::time::{Duration, Instant};

    use kbundle_tests::{Host, KUBERNETES, Lab, Manner, Stepped, prove_cluster, retry, wait_until};

    use crate::{
        faults::seeded,
        servers::{EMULATED, bundle_with_containerd_2},
    };

    /// Cuts the power in one step of each group, which have about so many seconds when emulated. Then runs `line` to its end.
    fn cut(lab: &Lab, vm: &Host, line: &str, groups: &[&[(&str, u64)]]) {
        for group in groups {
            let (step, seconds) = group[seeded(group, group.len() as u64) as usize];
            let moment = Duration::from_millis(seeded(step, seconds * 1000));
            let mut run = Stepped::start(
                lab.kbundle_command(line.split(' ').chain(["--json"])),
                Vec::new(),
            );
            run.await_step(step);
            let began = Instant::now();
            wait_until("the moment", 600, || {
                began.elapsed() > moment || !run.is_in(step)
            });
            vm.power_off();
            eprintln!("cut {:.1?} into {step}", began.elapsed());
            assert!(!run.has_ended(), "the cut came after the run");
            drop(run);
            vm.power_on();
        }
        // Emulated, the API can take longer to return than a run waits for it.
        let run = retry("the API is back", 400, || {
            let run = lab.run(line);
            match run.printed().contains("the cluster exists, but") {
                true => Err(run),
                false => Ok(run),
            }
        });
        run.success();
        prove_cluster(vm, &["cp1"]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn an_install_an_upgrade_and_a_restore_carry_on() {
        let lab = Lab::new();
        let [old, new] =
            ["1.34.0", KUBERNETES].map(|version| bundle_with_containerd_2(&lab, version, ""));
        let vm = &lab.boot_vm("cp1", Manner::Ubuntu);
        lab.inventory().control_plane(vm).set(EMULATED).write();
        let apply = |bundle: &std::path::Path| format!("apply --yes {}", bundle.display());

        cut(
            &lab,
            vm,
            &apply(&old),
            &[
                &[("deliver", 10), ("install", 5)],
                &[("import", 25)],
                &[("init", 60)],
            ],
        );
        assert_eq!(
            vm.sh(
                "find /var/lib/containerd/*.overlayfs/snapshots/*/fs -path '*/bin/*' -type f -empty"
            ),
            ""
        );
        vm.kubectl("create configmap before");
        cut(
            &lab,
            vm,
            &apply(&new),
            &[&[("upgrade-control-plane", 120), ("switch", 20)]],
        );
        vm.try_sh("/proc/$(pgrep -x kubelet)/exe --version")
            .says(KUBERNETES);
        assert!(vm.kubectl("get --raw /version").contains(KUBERNETES));
        // Emulated, a pod may take longer to start than `status` waits.
        retry("status finds nothing wrong", 600, || {
            lab.run("status").result()
        });

        lab.run("backup -o lab.backup").success();
        vm.kubectl("create configmap after");
        cut(
            &lab,
            vm,
            "restore lab.backup --confirm lab --yes",
            &[&[("set-aside", 10), ("restore-etcd", 10), ("init", 60)]],
        );
        assert_eq!(
            vm.kubectl("get configmaps before after --ignore-not-found -o name"),
            "configmap/before"
        );

        lab.run("reset --confirm lab").success();
        vm.sh("test ! -e /etc/kubernetes; test ! -e /var/lib/etcd; test ! -e /opt/kbundle; ! pgrep 'etcd|kube|containerd'");
    }
}
