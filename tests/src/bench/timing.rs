//! The time and memory that one program takes.

use std::{fs, process::Command, time::Instant};

use tempfile::NamedTempFile;

use crate::Run;

pub struct Usage {
    pub seconds: f64,
    /// The most bytes that were resident in any one of its processes.
    pub peak: u64,
}

/// Runs a command of this machine's, which must succeed, for as long as it takes. It is run anew under
/// GNU time, so it must not be one that enters a lab: [`super::MemoryWatch`] is for those.
#[track_caller]
pub fn measure(command: &mut Command) -> Usage {
    let report = NamedTempFile::new().unwrap();
    let mut timed = Command::new("time");
    timed.args(["--format=%M", "--output"]).arg(report.path());
    timed.arg(command.get_program()).args(command.get_args());
    timed.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    if let Some(directory) = command.get_current_dir() {
        timed.current_dir(directory);
    }
    // Or it would pay for what was written before it.
    Command::new("sync").run().success();
    let started = Instant::now();
    let output = timed
        .output()
        .expect("GNU time is missing: run tests/bench");
    let seconds = started.elapsed().as_secs_f64();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?}: {}\n{said}",
        output.status
    );
    let kibibytes: u64 = fs::read_to_string(report).unwrap().trim().parse().unwrap();
    Usage {
        seconds,
        peak: kibibytes << 10,
    }
}

/// The median of an odd number of runs.
pub fn median_seconds(runs: usize, run: impl FnMut() -> f64) -> f64 {
    let mut seconds: Vec<_> = std::iter::repeat_with(run).take(runs).collect();
    seconds.sort_by(f64::total_cmp);
    seconds[runs / 2]
}
