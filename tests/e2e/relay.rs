//! Hosts passing a bundle on to each other, and deltas.
//!
//! With four hosts that lack the same pack, h1 gets it over SSH, h2 and h3 from h1, and h4 from h2.

use std::fs;

use kbundle_tests::{Host, Lab, Output, Run, bench::small_delta, standard_bundle, wait_until};
use serde_json::Value;

const STORE: &str = "/var/lib/kbundle/store-v1";

/// What a host got over SSH and by relay, and all that is reported of it.
fn delivered(output: &Output, host: &Host) -> (u64, u64, Value) {
    let report = output.json("staged").pop().unwrap_or_default();
    let mut rows = report["deliveries"].as_array().into_iter().flatten();
    let row = rows.find(|row| row["host"] == *host.name);
    let row = row.unwrap_or_else(|| panic!("{} got nothing\n{output}", host.name));
    let bytes = |way: &str| row[way].as_u64().unwrap();
    (bytes("ssh-bytes"), bytes("relay-bytes"), row.clone())
}

fn listeners(host: &Host) -> String {
    host.sh("ss -Hltn 'not sport = 22' | awk '{print $4}'")
}

fn await_part_of_a_pack(host: &Host) {
    wait_until("a pack to arrive in part", 60, || {
        host.try_sh(&format!("find {STORE}/incoming -size +2M | grep ."))
            .succeeded()
    });
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn a_bundle_and_its_delta_cross_the_operators_link_once() {
    let (bundle, lab) = (standard_bundle(), Lab::new());
    let delta = small_delta(&lab, 8_000_000);
    let hosts = lab.boot_bare(4, 1);
    let [h1, h2, h3, h4] = &hosts[..] else {
        unreachable!()
    };
    lab.stage_command(&delta, &[])
        .run()
        .exits(3)
        .says("needs of its base sha256:")
        .says("kbundle merge");

    let before = lab.bytes_sent();
    let staged = lab.stage_command(bundle, &["--relay", "--json"]).run();
    staged.success().never_says("over SSH");
    let (sent, size) = (
        lab.bytes_sent() - before,
        fs::metadata(bundle).unwrap().len(),
    );
    assert!(
        (size * 9 / 10..size * 12 / 10).contains(&sent),
        "{sent} bytes for {size}"
    );
    let (whole, relayed, _) = delivered(&staged, h1);
    assert_eq!(relayed, 0);
    for (worker, source) in [(h2, "h1"), (h3, "h1"), (h4, "h2")] {
        let (ssh, relayed, row) = delivered(&staged, worker);
        assert!(
            ssh == 0 && (1..whole).contains(&relayed) && row["sources"][0] == source,
            "{staged}"
        );
    }
    h4.sh(&format!("cd {STORE}/blobs; for name in *; do echo \"$name  $name\"; done | sha256sum --check --quiet"));
    for host in &hosts {
        assert_eq!(listeners(host), "");
        assert_eq!(host.sh(&format!("ls {STORE}/incoming")), "");
    }

    // A staged agent is not sent again, unless it has changed on the host.
    let nothing_to_do = || {
        let before = lab.bytes_sent();
        lab.stage_command(bundle, &[])
            .run()
            .success()
            .says("Nothing to do");
        lab.bytes_sent() - before
    };
    assert!(nothing_to_do() < 1_000_000);
    h3.sh(&format!(
        "printf rot | dd of={STORE}/agent bs=1 seek=99999 conv=notrunc"
    ));
    assert!((1_000_000..4_000_000).contains(&nothing_to_do()));

    let inventory = fs::read_to_string(lab.path("hosts.toml")).unwrap();
    lab.write(
        "hosts.toml",
        inventory + "[relay]\nenabled = true\nport = 4567\n",
    );
    lab.limit_link(10);
    let run = lab.stage_command(&delta, &[]).start();
    await_part_of_a_pack(h4);
    assert_eq!(
        [h1, h2, h3, h4].map(listeners),
        [
            &*format!("{}:4567", h1.ip),
            &format!("{}:4567", h2.ip),
            "",
            ""
        ]
    );
    h3.try_sh(&format!(
        "curl --silent --show-error --insecure https://{}:4567",
        h1.ip
    ))
    .says("certificate required");
    lab.limit_link(1000);
    run.wait()
        .success()
        .says("MB BY RELAY")
        .says("0.0          8.0  h2")
        .never_says("over SSH");
    lab.stage_command(&delta, &[])
        .run()
        .success()
        .says("Nothing to do");
}

mod sweep {
    use serde_json::json;

    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_slow_link_is_pointed_out_and_a_relay_resumes_its_transfer() {
        let (bundle, lab) = (standard_bundle(), Lab::new());
        let hosts = lab.boot_bare(3, 3);
        // Without gzip, the agent comes as it is.
        hosts[2].sh("rm /bin/gzip");
        lab.limit_link(100);
        let run = lab.stage_command(bundle, &[]).start();
        wait_until("the advice", 60, || run.printed().contains("With --relay"));
        drop(run.kill());
        lab.limit_link(10_000);
        let staged = lab.stage_command(bundle, &["--relay", "--json"]).run();
        staged.success().never_says("over SSH");
        assert!(
            delivered(&staged, &hosts[0]).0 < delivered(&staged, &hosts[2]).1,
            "{staged}"
        );
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn hosts_turn_to_ssh_when_their_source_is_unreachable_or_dies_or_stalls_or_errs() {
        let lab = Lab::new();
        let delta = small_delta(&lab, 15_000_000);
        let hosts = lab.boot_bare(5, 1);
        let [h1, h2, h3, h4, base] = &hosts[..] else {
            unreachable!()
        };
        lab.list(&hosts[4..], 1);
        lab.stage_command(standard_bundle(), &[]).run().success();
        lab.list(&hosts[..4], 1);
        let afresh = || hosts[..4].iter().for_each(|host| host.share_blobs_of(base));
        let stage = || lab.stage_command(&delta, &["--relay", "--json"]).start();
        let assert_resumed = |output: &Output, cause: &str| {
            let (ssh, relayed, row) = delivered(output, h4);
            assert!(
                ssh > 0 && relayed > 0 && ssh + relayed == delivered(output, h1).0,
                "{output}"
            );
            assert!(
                row["fallback"].as_str().unwrap().contains(cause),
                "{output}"
            );
        };

        afresh();
        h1.sh("nft 'add table ip site; add chain ip site in { type filter hook input priority 0; }; add rule ip site in tcp dport 10444 drop'");
        let blocked = stage().wait();
        blocked
            .success()
            .says("h2: going on over SSH")
            .says("cannot connect to");
        assert_eq!([h2, h3].map(|host| delivered(&blocked, host).1), [0, 0]);
        assert_eq!(delivered(&blocked, h4).0, 0, "{blocked}");
        h1.sh("nft delete table ip site");

        afresh();
        lab.limit_link(50);
        let run = stage();
        await_part_of_a_pack(h4);
        h2.sh("kill -KILL $(pidof kbundle-agent)");
        let died = run.wait();
        assert_eq!(died.exits(1).json("failure").len(), 1, "{died}");
        assert_resumed(&died, "the relay from h2 failed");

        // What h2 kept has rotted, and it passes that on before it can know.
        h2.sh(&format!("for file in {STORE}/incoming/*; do printf rot | dd of=$file bs=1 seek=9999 conv=notrunc; done"));
        lab.limit_link(10_000);
        h4.share_blobs_of(base);
        stage().wait().success().says("arrived damaged");
        let again = stage().wait();
        let report = again.success().json("staged").remove(0);
        assert_eq!(report["steps"], json!([]), "{again}");
        assert_eq!(report["deliveries"], json!([]), "{again}");

        afresh();
        lab.limit_link(50);
        let run = stage();
        await_part_of_a_pack(h4);
        let agent = h2.sh("pidof kbundle-agent");
        h2.sh(&format!("kill -STOP {agent}"));
        wait_until("h4 to finish without h2", 40, || {
            h4.try_sh(&format!("test -e {STORE}/agent")).succeeded()
        });
        h2.sh(&format!("kill -CONT {agent}"));
        assert_resumed(run.wait().success(), "stalled");
    }
}
