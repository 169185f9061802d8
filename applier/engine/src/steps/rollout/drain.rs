//! Takes a node out of service and returns it, with the operator's hooks around that.

use anyhow::{Context, Result};
use kbundle_manifests::inventory::HookPlace;
use kbundle_planner::{diff::NodeDiff, model::Node, plan::apply::DrainHook};
use kbundle_protocol::{Checkpoint, Release, Script, Unfinished, paths};

use crate::{
    kube::{drain, placement},
    operator::Event,
    steps::{context::ApplyContext, hooks},
};

pub async fn note_absence(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    run.agent(node)
        .call(Checkpoint {
            change: Unfinished::Return,
            paths: Vec::new(),
        })
        .await
}

pub async fn drain(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let stayed = evict(run, diff).await?;
    if !stayed.is_empty() {
        let warning = format!(
            "{}: no other node has room for these pods, so they run on: {}",
            diff.node.name,
            stayed.join(", ")
        );
        run.operator.show(Event::Warning(&warning));
    }
    Ok(())
}

/// Drains the node, and names the pods that stay although the plan had them leave.
pub async fn evict(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<Vec<String>> {
    let node = diff.node;
    note_absence(run, node).await?;
    match drain::drain(
        run.api,
        node.name.as_str(),
        run.desired.inventory.upgrade.drain_timeout,
        placement::Stranded::Stay,
        &diff.node_pods.staying,
        &run.turns,
    )
    .await
    {
        // A node that a switch has left unready stays out.
        Err(error)
            if error.is::<drain::Stuck>()
                && (!node.is_midway(Unfinished::Programs)
                    || node.object.is_some_and(|it| it.is_ready())) =>
        {
            return_to_service(run, node)
                .await
                .with_context(|| format!("{error:#}\nreturning the node to service"))?;
            Err(error)
        }
        result => result,
    }
}

/// Returns a node to service after a failure, when the steps that would do so are skipped.
pub async fn return_to_service(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    uncordon(run, node).await?;
    hook(run, node, DrainHook::AfterReturn).await
}

pub async fn uncordon(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    drain::uncordon(run.api, node.name.as_str()).await?;
    match run.desired.inventory.upgrade.after_return {
        Some(_) => Ok(()),
        None => note_return(run, node).await,
    }
}

async fn note_return(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    run.agent(node)
        .call(Release {
            change: Unfinished::Return,
        })
        .await
}

pub async fn hook(run: &ApplyContext<'_>, node: &Node<'_>, moment: DrainHook) -> Result<()> {
    let Some(hook) = moment.hook(&run.desired.inventory.upgrade) else {
        return Ok(());
    };
    let mut environment = hooks::environment(run, node, moment.name());
    let agent = match hook.on {
        HookPlace::Node => run.agent(node),
        HookPlace::ControlPlane => {
            environment.insert("KUBECONFIG".to_owned(), paths::ADMIN_KUBECONFIG.to_owned());
            run.fleet.agent(run.api.healthy().await?.host)
        }
    };
    let script = Script {
        text: hook.script.clone().into(),
        environment,
        limit: hook.timeout,
    };
    hooks::run(run, agent, node, moment.name(), script).await?;
    match moment {
        DrainHook::BeforeDrain => Ok(()),
        DrainHook::AfterReturn => note_return(run, node).await,
    }
}
