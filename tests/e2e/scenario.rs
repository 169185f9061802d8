//! Several scenarios on one cluster, since making one takes most of a test's time.

use std::{
    env,
    panic::{self, AssertUnwindSafe},
    path::{Path, PathBuf},
    time::Instant,
};

use kbundle_tests::{BUSYBOX, Host, Inventory, Lab, Output, Run, retry, standard_bundle};
use serde_json::{Value, json};

use crate::upgrade::inventory_of;

pub struct Cluster {
    pub lab: Lab,
    /// The first is a control plane.
    pub hosts: Vec<Host>,
    pub inventory: Inventory,
    pub bundle: PathBuf,
}

/// It must leave the cluster sound, with the first bundle and inventory.
pub type Scenario = (&'static str, fn(&Cluster));

/// Each after the other. One that fails is followed by a new cluster, so that all are tried.
pub fn run_all(start: impl Fn() -> Cluster, scenarios: &[Scenario]) {
    let chosen = env::var("KBUNDLE_SCENARIO").unwrap_or_default();
    let (mut current, mut failed) = (None, Vec::new());
    for (name, scenario) in scenarios
        .iter()
        .filter(|(name, _)| chosen.split(',').any(|it| name.contains(it)))
    {
        let (cluster, began) = (current.take().unwrap_or_else(&start), Instant::now());
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            scenario(&cluster);
            cluster.inventory.write();
            retry("status finds nothing wrong", 60, || {
                cluster.lab.run("status").result()
            });
            cluster
        }));
        eprintln!(
            "scenario {} in {:.0?}: {name}",
            if outcome.is_ok() { "passed" } else { "FAILED" },
            began.elapsed()
        );
        if outcome.is_err() {
            failed.push(name);
        }
        current = outcome.ok();
    }
    assert!(failed.is_empty(), "these scenarios failed: {failed:#?}");
}

impl Cluster {
    pub fn of(names: &[&str]) -> Self {
        Self::with(names, standard_bundle(), |_, _, _| {})
    }

    pub fn with(
        names: &[&str],
        bundle: &Path,
        prepare: impl FnOnce(&Lab, &[Host], &mut Inventory),
    ) -> Self {
        let lab = Lab::new();
        let hosts = Vec::from_iter(names.iter().map(|name| lab.boot(name)));
        let mut inventory = inventory_of(&lab, &hosts);
        prepare(&lab, &hosts, &mut inventory);
        inventory.write();
        lab.run_with("apply", bundle).success();
        // So that a probe that fails does not take five minutes.
        inventory.set("upgrade.return-timeout = '45s'").write();
        Self {
            lab,
            hosts,
            inventory,
            bundle: bundle.to_owned(),
        }
    }

    #[track_caller]
    pub fn apply(&self, flags: &str) -> Output {
        self.lab
            .run_with(format!("apply {flags}").trim_end(), &self.bundle)
    }

    /// For runs whose probe is to fail, and that restart nothing.
    pub fn give_up_soon(&self) {
        self.inventory
            .clone()
            .set("upgrade.return-timeout = '15s'")
            .write();
    }

    /// With these settings besides, and then the first inventory again.
    #[track_caller]
    pub fn run_with_settings(&self, settings: &str, run: impl FnOnce(&Self) -> Output) -> Output {
        self.inventory.clone().set(settings).write();
        let output = run(self);
        self.inventory.write();
        output
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.hosts[0].kubectl(arguments)
    }

    pub fn try_create(&self, object: &Value) -> Output {
        try_create(&self.hosts[0], object)
    }

    #[track_caller]
    pub fn create(&self, object: Value) {
        self.try_create(&object).success();
    }

    /// A Deployment of sleeping pods, with these fields in their spec and in their container.
    #[track_caller]
    pub fn deploy(&self, name: &str, replicas: u32, mut spec: Value, mut container: Value) {
        (container["name"], container["command"]) = ("main".into(), json!(["sleep", "3600"]));
        container["image"] = container["image"].as_str().unwrap_or(BUSYBOX).into();
        (spec["containers"], spec["terminationGracePeriodSeconds"]) =
            (json!([container]), 0.into());
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": spec});
        self.create(json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
            "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template},
        }));
    }

    #[track_caller]
    pub fn await_deployment(&self, name: &str) {
        self.kubectl(&format!("rollout status --timeout 90s deployment {name}"));
    }

    /// Until `status` fails and says this.
    #[track_caller]
    pub fn await_problem(&self, text: &str) -> Output {
        retry(&format!("status says {text:?}"), 90, || {
            let status = self.lab.run("status");
            match !status.succeeded() && status.printed().contains(text) {
                true => Ok(status),
                false => Err(status.printed()),
            }
        })
    }
}

pub fn try_create(control_plane: &Host, object: &Value) -> Output {
    let mut create = control_plane.command("kubectl");
    create
        .args(["create", "-f", "-"])
        .start_with_input(object.to_string().as_bytes())
        .wait()
}
