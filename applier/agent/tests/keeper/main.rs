//! The real keeper against the real kernel, judged by who answers connections to the VIP.

mod backend;
mod namespace;
mod site;
mod sweep;

use std::io::ErrorKind;

use site::{Site, eventually, on_ipvs};

fn drops_and_restores(site: &Site) {
    let _keeper = site.keep("abc");
    assert_eq!(site.answers(), "aabbcc");
    assert!("abc".chars().all(|name| site.has_rule_for(name)));
    let (to_dead, to_live) = (site.connection_to('a'), site.connection_to('b'));

    site.power_off('a');
    eventually("a is out of the rules", || !site.has_rule_for('a'));
    assert_eq!(site.answers(), "bbbccc");
    assert_eq!(
        to_dead.ask().unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(to_live.ask().unwrap(), 'b');

    site.power_on();
    eventually("a serves again", || site.answers() == "aabbcc");
    assert_eq!(to_live.ask().unwrap(), 'b');
}

#[test]
#[ignore = "needs root: run tests/run"]
fn balances_drops_a_dead_backend_and_restores_it() {
    drops_and_restores(&Site::ipv4());
}

#[test]
#[ignore = "needs root: run tests/run"]
fn every_scheduler_spares_a_backend_that_fails() {
    let site = Site::ipv4();
    site.backend('a').answer_probes_with(500);
    let all = ["rr", "wrr", "lc", "wlc", "sh", "dh", "sed", "nq"];
    for scheduler in &all[..if on_ipvs() { all.len() } else { 1 }] {
        // The hashing ones refuse a connection that falls to a backend of weight 0, so it must be gone.
        let _keeper = site.keep_with("abc", &["--scheduler", scheduler, "--interval", "300ms"]);
        eventually("a is out of the rules", || !site.has_rule_for('a'));
        assert!(!on_ipvs() || site.rules().contains(&format!("-s {scheduler}")));
        let answers = site.answers();
        assert!(
            answers.len() == 6 && !answers.contains('a'),
            "{scheduler}: {answers}"
        );
    }
}

#[test]
#[ignore = "needs root: run tests/run"]
fn does_the_same_over_ipv6() {
    drops_and_restores(&Site::ipv6());
}

#[test]
#[ignore = "needs root: run tests/run"]
fn works_behind_a_stateful_firewall_with_the_vip_in_the_service_range() {
    let site = Site::ipv4();
    // What firewalld does to input, and kube-proxy to unallocated Service addresses.
    site.worker.shell(
        "nft -f - <<END
        table ip others {
            chain input { type filter hook input priority 10; policy drop; ct state established,related accept; iif lo accept; }
            chain nat { type nat hook output priority -100; ip daddr 198.51.100.2 dnat to 192.0.2.99; }
            chain output { type filter hook output priority -90; ct state new ip daddr 198.51.100.0/24 reject; }
        }\nEND",
    );
    let others = site.worker.shell("nft list table ip others");
    drops_and_restores(&site);
    assert_eq!(site.worker.shell("nft list table ip others"), others);
}

#[test]
#[ignore = "needs root: run tests/run"]
fn one_failure_spares_existing_connections() {
    let site = Site::ipv4();
    site.run("abc", &["--run-once"]);
    let held = site.connection_to('a');

    site.backend('a').answer_probes_with(500);
    site.run("abc", &["--run-once"]);
    assert_eq!(site.backend('a').probes(), 2);
    assert_eq!(site.answers(), "bbbccc");
    assert_eq!(held.ask().unwrap(), 'a');

    site.run("abc", &["--run-once", "--health-status", "500"]);
    assert_eq!(site.answers(), "aabbcc");
}

#[test]
#[ignore = "needs root: run tests/run"]
fn a_slow_backend_keeps_its_connections_and_a_hung_one_loses_them() {
    let site = Site::ipv4();
    let keeper = site.keep_with("abc", &["--interval", "300ms", "--health-timeout", "1s"]);
    let (held, slow) = (site.connection_to('a'), site.backend('a'));
    slow.delay_probes(1200);
    let before = slow.probes();
    eventually("several probes are late", || slow.probes() > before + 4);
    assert!(!keeper.log().contains("dropping"));
    assert_eq!(held.ask().unwrap(), 'a');

    slow.delay_probes(60_000);
    eventually("its connection is reset", || {
        held.ask()
            .is_err_and(|it| it.kind() == ErrorKind::ConnectionReset)
    });
}

#[test]
#[ignore = "needs root: run tests/run"]
fn keeps_all_backends_when_all_fail() {
    let site = Site::ipv4();
    let keeper = site.keep("ab");
    "ab".chars()
        .for_each(|name| site.backend(name).answer_probes_with(500));
    eventually("both fail twice", || {
        keeper.log().matches("failed again").count() == 2
    });
    eventually("both serve", || site.answers() == "aaabbb");

    site.backend('b').answer_probes_with(200);
    eventually("only b serves", || site.answers() == "bbbbbb");
}

#[test]
#[ignore = "needs root: run tests/run"]
fn a_restart_drops_nothing_but_the_removed_backend() {
    let site = Site::ipv4();
    let keeper = site.keep("abc");
    let (to_kept, to_removed) = (site.connection_to('a'), site.connection_to('c'));
    drop(keeper);
    assert_eq!(site.answers(), "aabbcc");

    let _keeper = site.keep("ab");
    assert!(!site.has_rule_for('c'));
    assert_eq!(site.answers(), "aaabbb");
    assert_eq!(to_kept.ask().unwrap(), 'a');
    assert_eq!(
        to_removed.ask().unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
#[ignore = "needs root: run tests/run"]
fn repairs_what_was_flushed_and_is_otherwise_silent() {
    let site = Site::ipv4();
    let keeper = site.keep("abc");
    let log = keeper.log();
    eventually("several rounds pass", || site.backend('a').probes() > 4);
    assert_eq!(keeper.log(), log);

    let damages = if on_ipvs() {
        [
            "ipvsadm --clear",
            "ipvsadm -e -t 198.51.100.1:6443 -r 192.0.2.97:7443 -m -w 0",
        ]
    } else {
        [
            "nft flush ruleset",
            "nft flush chain ip kbundle-vip-198_51_100_1-6443 balance",
        ]
    };
    for (earlier, damage) in damages.into_iter().enumerate() {
        site.worker.shell(damage);
        eventually("the repair is logged", || {
            keeper.log().matches("repaired").count() > earlier
        });
        assert_eq!(site.answers(), "aabbcc");
    }

    site.worker.shell("ip route del 198.51.100.1");
    eventually("the route is back", || site.answers() == "aabbcc");
}

#[test]
#[ignore = "needs root: run tests/run"]
fn clean_removes_its_own_and_nothing_else() {
    let site = Site::ipv4();
    site.worker.shell(if on_ipvs() {
        "ipvsadm -A -t 198.51.100.2:443 -s rr; ipvsadm -a -t 198.51.100.2:443 -r 192.0.2.50:443 -m"
    } else {
        "nft add table ip others"
    });
    let state = || (site.rules(), site.worker.shell("ip route"));
    let before = state();
    site.run("abc", &["--run-once"]);
    assert_ne!(state(), before);
    for _ in 0..2 {
        site.run("", &["--clean"]);
        assert_eq!(state(), before);
    }
}
