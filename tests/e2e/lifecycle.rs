//! One cluster's life, on real hosts and in the simulator, whose plans must agree.

use kbundle_sim::{Command, Release, Simulation};
use kbundle_tests::{KUBERNETES, Lab, bundle_of, prove_cluster, retry, standard_bundle};

use crate::{
    probing::dead_webhook,
    scenario::try_create,
    upgrade::{assert_runs, inventory_of},
};

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn a_cluster_is_upgraded_restored_shrunk_and_reset_as_the_simulator_plans_it() {
    let (old, lab) = (bundle_of("1.34.0"), Lab::new());
    let hosts = lab.boot_all(["cp1", "w1"]);
    let [cp1, w1] = &hosts;
    let mut inventory = inventory_of(&lab, &hosts);
    let mut simulation = Simulation::of(&["cp1", "w1"]);
    simulation.settings = format!("cluster.corefile = {:?}", lab.path("Corefile"));

    let (mut real, mut simulated) = (String::new(), String::new());
    let mut both = |line: &str, command: Command| {
        // A restore's report has only its second half, and its dry run the first.
        let dry_run = (command == Command::Restore)
            .then(|| (format!("{line} --dry-run"), simulation.plan(command)));
        for (line, outcome) in dry_run
            .into_iter()
            .chain([(line.to_owned(), simulation.run(command))])
        {
            let reports = lab.run(&format!("{line} --json")).success().stdout.clone();
            let report: serde_json::Value =
                serde_json::from_str(reports.lines().last().unwrap()).unwrap();
            for step in report["steps"].as_array().into_iter().flatten() {
                let host = step["host"].as_str().unwrap_or("cluster");
                real += &format!(
                    "{command:?}: {host} {} {} {}\n",
                    step["name"], step["needs"], step["disruptive"]
                );
            }
            for step in outcome.success().steps {
                let (host, needs) = (
                    step.host.as_deref().unwrap_or("cluster"),
                    serde_json::json!(step.needs),
                );
                simulated += &format!(
                    "{command:?}: {host} {:?} {needs} {}\n",
                    step.name, step.disruptive
                );
            }
        }
    };

    both(
        &format!("apply {}", old.display()),
        Command::Apply(Release::First),
    );
    try_create(cp1, &dead_webhook()).success();
    retry("the upgrade is refused", 20, || {
        let plan = lab.run_with("apply --dry-run", standard_bundle());
        plan.result().err().ok_or("it is planned")
    });
    lab.run_with("apply --yes", standard_bundle())
        .exits(3)
        .says("the API takes no pod");
    cp1.kubectl("delete validatingwebhookconfiguration site");
    both(
        &format!("apply --yes {}", standard_bundle().display()),
        Command::Apply(Release::Patch),
    );
    assert_runs(KUBERNETES, &lab, &hosts);

    cp1.kubectl("create configmap before");
    both("backup -o lab.backup", Command::Backup);
    cp1.kubectl("create configmap after");
    both("restore lab.backup --confirm lab --yes", Command::Restore);
    let maps = cp1.kubectl("get configmaps -o name");
    assert!(maps.contains("before") && !maps.contains("after"), "{maps}");
    prove_cluster(cp1, &["cp1", "w1"]);

    both("remove w1 --yes", Command::Remove("w1"));
    assert_eq!(cp1.kubectl("get nodes -o name"), "node/cp1");
    inventory.remove(w1).write();
    cp1.sh("truncate -s0 /var/lib/kbundle/receipt.json");
    both("reset --confirm lab", Command::Reset);
    for host in &hosts {
        host.sh("test ! -e /etc/kubernetes; test ! -e /var/lib/etcd; test ! -e /var/lib/kbundle; ! pgrep 'etcd|kube'");
    }
    assert!(
        real.contains("switch") && real == simulated,
        "on real hosts:\n{real}\nsimulated:\n{simulated}"
    );
}
