//! `test`: applies a bundle to a virtual machine that has no route out, and says what fails and which images are missing.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kbundle_bundles::Bundle;
use kbundle_manifests::{Check, manifest::ImageName};
use kbundle_planner::{
    Problem,
    checks::health::unpulled_images,
    kube::objects::{controller, full_name, is_ready, items, text, trouble},
};
use kbundle_protocol::{Script, paths};
use serde::Serialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::apply::{Goal, Options, Origin, apply};
use crate::{
    fleet::Access,
    kube::path,
    machine::Machine,
    observe::misses,
    operator::{Error, Event},
    runner::RunOptions,
    session::{Interrupts, Session, with_hosts},
    transport::Denial,
};

const BOOT_TIME: Duration = Duration::from_secs(600);
/// Beyond the quiet time, for pods to turn ready.
const PATIENCE: Duration = Duration::from_secs(300);
const SCRIPT_TIME: Duration = Duration::from_secs(3600);

pub struct TrialOptions {
    /// It runs on the node as root, once the pods are ready.
    pub script: Option<String>,
    /// For so long no pod may change, since an operator starts its pods after it is ready itself.
    pub quiet_time: Duration,
    pub verbosity: u8,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Trial {
    pub failures: Vec<Problem>,
    pub missing_images: BTreeSet<String>,
    /// What the script printed.
    pub output: Option<String>,
}

/// The inventory must be the machine's.
pub async fn trial(
    bundle: &Bundle,
    machine: &Machine,
    access: &Access<'_>,
    options: &TrialOptions,
) -> Result<Trial, Error> {
    let interrupts = Interrupts::listen()?;
    let how = machine
        .accelerator()
        .map_or("emulated, which is slow".to_owned(), |it| {
            format!("with {}", it.to_uppercase())
        });
    access
        .operator
        .show(Event::Note(&format!("Booting the image, {how}")));
    let mut qemu = machine.start()?;
    let work = async {
        await_boot(machine, access).await?;
        machine.unlink_disk()?;
        on_machine(bundle, access, options).await
    };
    let either = async {
        tokio::select! {
        result = Box::pin(work) => result,
        _ = qemu.wait() => Err(anyhow!("QEMU has ended:\n{}", machine.console_tail()).into()),
        }
    };
    let result = interrupts.race(either).await;
    // It fails only for a QEMU that has ended.
    qemu.kill().await.ok();
    result.context("interrupted")?
}

async fn await_boot(machine: &Machine, access: &Access<'_>) -> Result<()> {
    let (host, start) = (
        access.inventory.hosts.first().context("there is no host")?,
        Instant::now(),
    );
    loop {
        let why = match access.transport.connect(host).await {
            Ok(connection) => {
                connection.close().await;
                return Ok(());
            }
            Err(Denial::Unreachable(cause)) => cause,
            Err(Denial::Refused(refusal)) => refusal.cause,
            Err(Denial::UnknownKey(_)) => "it has another host key than it was given".to_owned(),
        };
        anyhow::ensure!(
            start.elapsed() < BOOT_TIME,
            "the machine did not let kbundle in within {} seconds: {why}\nThe image needs cloud-init, sshd and sudo; for one that boots only from UEFI, give --firmware. Its console ends:\n{}",
            BOOT_TIME.as_secs(),
            machine.console_tail()
        );
        sleep(Duration::from_secs(2)).await;
    }
}

async fn on_machine(
    bundle: &Bundle,
    access: &Access<'_>,
    options: &TrialOptions,
) -> Result<Trial, Error> {
    let control = RunOptions {
        yes: true,
        verbosity: options.verbosity,
        ..RunOptions::default()
    };
    let mut trial = Trial::default();
    match apply(
        Origin::Media(bundle, None),
        access,
        Options {
            goal: Goal::Apply,
            repair: false,
            control,
        },
    )
    .await
    {
        Ok((report, _)) => {
            trial.failures = report.failures;
            trial.failures.extend(report.left.iter().map(|left| {
                Problem::new(
                    Check::Probe,
                    left,
                    "give the machine more with --memory or --cpus",
                )
            }));
        }
        Err(Error::Blocked(failures)) => return Ok(Trial { failures, ..trial }),
        Err(other) => return Err(other),
    }
    let examined = with_hosts(access, true, async |session| {
        Ok(examine(session, options, &mut trial).await?)
    })
    .await;
    match examined {
        Err(error) if trial.failures.is_empty() => Err(error),
        _ => Ok(trial),
    }
}

async fn examine(session: &Session<'_>, options: &TrialOptions, trial: &mut Trial) -> Result<()> {
    let host = session
        .fleet
        .hosts
        .first()
        .context("the machine no longer answers")?;
    if session.api.wait_until_ready(Duration::ZERO).await.is_ok() || trial.failures.is_empty() {
        let only_images_fail = trial.failures.iter().all(|it| it.is(Check::Images));
        let mut pods =
            settled_pods(session, only_images_fail.then_some(options.quiet_time)).await?;
        if let Some(script) = options
            .script
            .clone()
            .filter(|_| trial.failures.is_empty() && failing(&pods).is_empty())
        {
            session
                .access
                .operator
                .show(Event::Note("Running the script"));
            let environment =
                [("KUBECONFIG".to_owned(), paths::ADMIN_KUBECONFIG.to_owned())].into();
            let call = Script {
                text: script.into(),
                environment,
                limit: SCRIPT_TIME,
            };
            let finished = session
                .fleet
                .agent(host.id)
                .call_at_length(call)
                .await
                .context("running the script")?;
            trial.output = Some(finished.output.expose().to_owned());
            trial.failures.extend(
                (!finished.success).then(|| {
                    Problem::new(Check::Script, "the script failed", "see what it printed")
                }),
            );
            pods = settled_pods(session, finished.success.then_some(options.quiet_time)).await?;
        }
        for pod in failing(&pods) {
            let unpulled =
                Vec::from_iter(unpulled_images(pod).filter_map(|it| it.parse::<ImageName>().ok()));
            if unpulled.is_empty()
                && trial
                    .failures
                    .iter()
                    .all(|it| it.is(Check::Pods) || it.is(Check::Images) || it.is(Check::Script))
            {
                let cause = format!(
                    "the pod {}/{}",
                    text(&pod["metadata"]["namespace"]),
                    trouble(pod)
                );
                trial.failures.push(Problem::new(
                    Check::Pods,
                    cause,
                    "correct its add-on, or give it values for one node with --hosts",
                ));
            }
            trial
                .missing_images
                .extend(unpulled.iter().map(ToString::to_string));
        }
    }
    let has_digest = |name: &str, other: &str| {
        name.split_once('@')
            .is_some_and(|(_, digest)| other.ends_with(digest))
    };
    for name in misses::read(session).await?.into_keys() {
        if !trial
            .missing_images
            .iter()
            .any(|other| has_digest(&name, other))
        {
            trial.missing_images.insert(name);
        }
    }
    Ok(())
}

/// A Job may try again after a pod has failed.
fn failing(pods: &[Value]) -> Vec<&Value> {
    let has_succeeded = |pod: &Value| pod["status"]["phase"] == "Succeeded";
    let was_retried = |pod: &Value| {
        pod["status"]["phase"] == "Failed"
            && controller(pod).is_some()
            && pods
                .iter()
                .any(|it| controller(it) == controller(pod) && (has_succeeded(it) || is_ready(it)))
    };
    let is_ending = |pod: &Value| !pod["metadata"]["deletionTimestamp"].is_null();
    pods.iter()
        .filter(|pod| !(is_ready(pod) || has_succeeded(pod) || was_retried(pod) || is_ending(pod)))
        .collect()
}

/// All pods, once none has changed for the quiet time and each is ready or lacks an image. Without that time, as they are now.
async fn settled_pods(session: &Session<'_>, quiet_time: Option<Duration>) -> Result<Vec<Value>> {
    let all = path::all::<Pod>();
    let Some(quiet_time) = quiet_time else {
        return session.api.list(&all).await;
    };
    session.access.operator.show(Event::Note(&format!(
        "Waiting until no pod has changed for {} s",
        quiet_time.as_secs()
    )));
    let (start, mut since, mut seen) = (Instant::now(), Instant::now(), Vec::new());
    loop {
        let pods: Vec<Value> = session.api.list(&all).await?;
        let restarts = |pod: &Value| {
            items(&pod["status"]["containerStatuses"])
                .iter()
                .filter_map(|it| it["restartCount"].as_u64())
                .sum::<u64>()
        };
        let now = Vec::from_iter(
            pods.iter()
                .map(|pod| (full_name(pod), is_ready(pod), restarts(pod))),
        );
        if now != seen {
            (since, seen) = (Instant::now(), now);
        }
        let is_decided = failing(&pods)
            .into_iter()
            .all(|pod| unpulled_images(pod).next().is_some());
        if (is_decided && since.elapsed() >= quiet_time) || start.elapsed() > quiet_time + PATIENCE
        {
            return Ok(pods);
        }
        sleep(Duration::from_secs(2)).await;
    }
}
