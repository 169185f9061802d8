//! What add-ons, files and hooks do to a cluster that runs, and what they leave alone.

mod data;
mod failures;
mod ownership;

mod sweep {
    use super::*;
    use crate::{
        scenario::{Cluster, run_all},
        site_release::Release,
    };

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn add_ons_files_and_hooks_take_only_what_is_theirs() {
        let bundle = Release::default().build("1.0.0");
        let start = || {
            Cluster::with(&["cp1", "w1"], &bundle, |_, _, inventory| {
                _ = inventory.set("upgrade.keep = 30")
            })
        };
        run_all(
            start,
            &[ownership::SCENARIOS, data::SCENARIOS, failures::SCENARIOS].concat(),
        );
    }
}
