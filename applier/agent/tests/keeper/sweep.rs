//! How long a backend's death is felt. Run with `--nocapture` to see the times, which are not judged.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use crate::site::{PATIENCE, Site, eventually};

const DEATHS: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);

#[test]
#[ignore = "needs root: run tests/run --all"]
fn recovers_from_a_death_at_any_moment_between_probes() {
    let site = Site::ipv4();
    let _keeper = site.keep_with("abc", &["--interval", "1s", "--health-timeout", "1s"]);
    let mut times = Vec::new();
    for death in 0..DEATHS {
        let probes = site.backend('a').probes();
        while site.backend('a').probes() == probes {
            sleep(Duration::from_millis(2));
        }
        sleep(INTERVAL * death / DEATHS);
        let died = Instant::now();
        site.power_off('a');
        times.push(end_of_last_failure(&site, died));
        assert_eq!(site.answers(), "bbbccc");
        site.power_on();
        eventually("a serves again", || site.answers() == "aabbcc");
    }
    times.sort();
    println!("from a death until every new connection succeeds: {times:.2?}");
}

fn end_of_last_failure(site: &Site, died: Instant) -> Duration {
    let (mut last_failure, mut successes) = (Duration::ZERO, 0);
    while successes < 12 {
        assert!(died.elapsed() < PATIENCE, "connections keep failing");
        if site.connect(CONNECT_TIMEOUT).is_ok() {
            successes += 1;
        } else {
            (last_failure, successes) = (died.elapsed(), 0);
        }
    }
    last_failure
}
