//! Runs the scripts of the bundle and of the inventory.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use kbundle_bundles::SiteHook;
use kbundle_manifests::Source;
use kbundle_planner::{model::Node, render::extras::hook_id, secrets::redact};
use kbundle_protocol::{NoteHook, Script};

use super::{context::ApplyContext, logs::last_lines};
use crate::{observe::addons, operator::Event, runner::HookFailed, transport::Agent};

const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);
/// For the agent to end a program that overran, and say so.
pub const MARGIN: Duration = Duration::from_secs(30);

pub fn environment(run: &ApplyContext, node: &Node, moment: &str) -> BTreeMap<String, String> {
    let own = [
        ("hook", moment.to_owned()),
        ("cluster", run.desired.settings.name.clone()),
        ("node", node.name.to_string()),
        ("node-ip", node.ip().to_string()),
        ("role", node.config().role.to_string()),
        ("groups", node.config().groups.join(" ")),
        ("arch", node.host.platform.architecture().to_owned()),
        ("distribution", node.facts().distribution.clone()),
        ("kubernetes", run.desired.lock.kubernetes.to_string()),
    ];
    let facts = own.into_iter().chain(addons::facts(run.desired).by_name());
    facts
        .map(|(name, value)| {
            (
                format!("KBUNDLE_{}", name.to_uppercase().replace('-', "_")),
                value,
            )
        })
        .collect()
}

pub async fn run(
    run: &ApplyContext<'_>,
    agent: &Agent,
    node: &Node<'_>,
    name: &str,
    script: Script,
) -> Result<()> {
    let limit = script.limit + MARGIN;
    let running = agent.send(script, &[], limit);
    let finished = crate::wait::because("the script has not ended", running).await?;
    let output = redact(finished.output.expose());
    run.operator.show(Event::Output {
        host: node.name.as_str(),
        text: &output,
    });
    ensure!(
        finished.success,
        HookFailed(format!("the {name} hook failed:\n{}", last_lines(&output)))
    );
    Ok(())
}

/// Runs one of the bundle's hooks, and records that. If it fails or is cut off, the next run tries it again.
pub async fn once(run: &ApplyContext<'_>, node: &Node<'_>, hook: &SiteHook) -> Result<()> {
    let source = Source::from_bytes(
        hook.name.as_ref(),
        &run.stored(node, hook.script.blob()).await?,
    )?;
    let script = Script {
        text: source.text().to_owned().into(),
        environment: environment(run, node, hook.when.name()),
        limit: TIME_LIMIT,
    };
    self::run(run, run.agent(node), node, &hook.name, script).await?;
    run.agent(node)
        .call(NoteHook {
            hook: hook_id(hook),
        })
        .await
}
