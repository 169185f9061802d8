//! The keeper on real IPVS, in the QEMU guest.

use std::{
    env,
    path::{Path, PathBuf},
};

use kbundle_tests::{Guest, GuestFiles, Output};

/// The program that cargo makes of `applier/agent/tests/keeper`.
fn keeper_tests() -> PathBuf {
    env::var_os("KBUNDLE_KEEPER_TESTS")
        .expect("KBUNDLE_KEEPER_TESTS is not set: run tests/run")
        .into()
}

/// The agent that those tests run.
pub fn agent() -> PathBuf {
    keeper_tests()
        .parent()
        .and_then(Path::parent)
        .unwrap()
        .join("kbundle-agent")
}

fn run_keeper_tests(arguments: &str) -> Output {
    let files = GuestFiles::new();
    files.copy_program(&keeper_tests());
    files.copy_program(&agent());
    Guest::boot(files).try_sh(&format!(
        "KBUNDLE_TEST_BALANCER=ipvs '{}' --ignored --test-threads 1 {arguments}",
        keeper_tests().display()
    ))
}

mod sweep {
    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_keeper_passes_its_tests_on_ipvs() {
        run_keeper_tests("--skip sweep::")
            .success()
            .says("balances_drops_a_dead_backend_and_restores_it ... ok");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn recovers_from_a_death_at_any_moment_on_ipvs() {
        let run = run_keeper_tests("--nocapture sweep::");
        println!("{}", run.success().says("1 passed").stdout);
    }
}
