//! Getting a bundle's bytes onto hosts, whole.

use std::fs;

use kbundle_tests::{Lab, Run, standard_bundle, wait_until};

/// A command that lists the packs that have arrived in part, without what they unpack to, which lies among them.
fn partial_packs(lab: &Lab) -> String {
    let mut tar = lab.command("tar");
    let entries = tar.arg("-tf").arg(standard_bundle()).run().text();
    let names: Vec<_> = entries
        .lines()
        .filter_map(|entry| entry.strip_prefix("packs/")?.strip_suffix(".zst"))
        .collect();
    format!(
        "find /var/lib/kbundle/store-v1/incoming -type f -size +2k | grep -E '{}'",
        names.join("|")
    )
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn a_damaged_bundle_is_refused_before_any_change() {
    let lab = Lab::new();
    let cp1 = lab.boot("cp1");
    lab.inventory().control_plane(&cp1).write();
    let before = cp1.files();
    let mut bytes = fs::read(standard_bundle()).unwrap();
    let apply = |bytes: &[u8]| {
        lab.write("damaged.kb", bytes);
        lab.kbundle(["apply", "damaged.kb", "--hosts", "hosts.toml"])
    };
    apply(&bytes[..bytes.len() - 4096])
        .exits(3)
        .says("truncated");
    bytes[1_000_000] ^= 1;
    apply(&bytes).exits(3).says("damaged").says("pack");
    cp1.files().assert_same_as(&before);
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn a_cut_transfer_resumes_and_the_host_checks_what_it_holds() {
    let lab = Lab::new();
    let cp1 = lab.boot("cp1");
    lab.inventory().control_plane(&cp1).write();
    let partial_packs = partial_packs(&lab);
    let stage = || {
        let mut command = lab.kbundle_command(["stage", "--hosts", "hosts.toml"]);
        command.arg(standard_bundle());
        command
    };
    let kill_a_stage = || {
        let tc = |arguments: &str| lab.command("tc").args(arguments.split(' ')).run().text();
        tc("qdisc add dev lab root tbf rate 16mbit burst 256kb latency 50ms");
        let run = stage().start();
        let await_a_pack = || {
            wait_until("a pack to arrive in part", 60, || {
                cp1.try_sh(&partial_packs).succeeded()
            })
        };
        await_a_pack();
        lab.apply(&[])
            .exits(3)
            .says("another run holds it")
            .says(&format!("process {}", run.id()));
        await_a_pack();
        drop(run.kill());
        wait_until("the killed run's ssh and agent to end", 20, || {
            !cp1.command_lines()
                .iter()
                .any(|line| line.contains("agent"))
                && !lab
                    .command("ss")
                    .arg("-Htn")
                    .arg("state")
                    .arg("established")
                    .run()
                    .text()
                    .contains(":22")
        });
        tc("qdisc del dev lab root");
    };
    // A kill can land between two packs.
    let cut_a_transfer = || {
        wait_until("a kill to leave part of a pack", 120, || {
            kill_a_stage();
            cp1.try_sh(&partial_packs).succeeded()
        });
    };

    // The bundle is sound, so only the host's own check can catch this.
    cut_a_transfer();
    cp1.sh(&format!(
        "printf rot | dd of=$({partial_packs} | sed -n 1p) bs=1 seek=999 conv=notrunc"
    ));
    lab.apply(&["--timings"])
        .exits(1)
        .says("START  SECONDS  HOST")
        .says("  deliver and verify")
        .says("cp1: deliver")
        .says("arrived damaged");
    cp1.sh("test ! -e /opt/kbundle; test ! -e /usr/local/bin/kubelet");

    cp1.sh("rm -r /var/lib/kbundle");
    cut_a_transfer();
    stage().run().success().says("Resuming pack");
    stage().run().success().says("Nothing to do");
    cp1.sh("test ! -e /opt/kbundle");
    lab.apply(&["--dry-run"])
        .success()
        .says("install the programs")
        .never_says("deliver");
}

mod sweep {
    use kbundle_tests::{Stepped, bench::with_image, prove_cluster};

    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_blank_host_installs_what_has_arrived_and_starts_no_node_without_the_rest() {
        let lab = Lab::new();
        let cp1 = lab.boot("cp1");
        lab.inventory().control_plane(&cp1).write();
        // This image comes last, and takes twenty seconds.
        with_image(lab.path("large.kb"), 250_000_000, None);
        lab.limit_link(100);
        let apply = lab.kbundle_command(["apply", "large.kb", "--json"]);
        let mut run = Stepped::start(apply, Vec::new());
        let imported = "ctr -n k8s.io images list --quiet | grep kube-proxy";
        wait_until("an image is imported", 120, || {
            cp1.try_sh(imported).succeeded()
        });
        run.freeze();
        assert!(
            run.is_in("deliver"),
            "nothing came before the delivery's end"
        );

        let reject = "INPUT -p tcp --dport 22 -j REJECT --reject-with tcp-reset";
        cp1.sh(&format!("iptables -I {reject}"));
        let (status, errors) = run.wait();
        assert!(
            status == Some(1) && errors.contains("cp1: deliver"),
            "{errors}"
        );
        cp1.sh(&format!("iptables -D {reject}"));
        cp1.sh("test ! -e /etc/kubernetes/pki; test ! -e /etc/systemd/system/kubelet.service");

        wait_until("the agent to let go", 60, || {
            cp1.try_sh("flock --nonblock /run/kbundle.lock true")
                .succeeded()
        });
        lab.run("apply large.kb").success();
        prove_cluster(&cp1, &["cp1"]);
        lab.run("apply large.kb").success().says("Nothing to do");
    }
}
