//! Takes a node out of service and returns it, with the operator's hooks around that.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use kbundle_manifests::inventory::HookPlace;
use kbundle_protocol::{Checkpoint, Release, Script, Unfinished, paths};

use crate::{
    Event,
    cluster::drain,
    execute::{Run, kubeadm::last_lines},
    plan::Moment,
    secrets::redact,
    site::Node,
};

/// For the agent to end a hook that overran, and say so.
const MARGIN: Duration = Duration::from_secs(30);

pub async fn note_absence(run: &Run<'_>, node: &Node<'_>) -> Result<()> {
    run.agent(node)
        .call(Checkpoint {
            change: Unfinished::Return,
            paths: Vec::new(),
        })
        .await
}

pub async fn drain(run: &Run<'_>, node: &Node<'_>) -> Result<()> {
    note_absence(run, node).await?;
    match drain::drain(
        run.api,
        node.name.as_str(),
        run.site.inventory.upgrade.drain_timeout,
    )
    .await
    {
        // A node that a switch has left unready stays out.
        Err(error)
            if error.is::<drain::Stuck>()
                && (!node.is_midway(Unfinished::Programs)
                    || node.object.is_some_and(|it| it.is_ready())) =>
        {
            give_back(run, node)
                .await
                .with_context(|| format!("{error:#}\nreturning the node to service"))?;
            Err(error)
        }
        result => result,
    }
}

/// After a failure, when the steps that would do this are skipped.
pub async fn give_back(run: &Run<'_>, node: &Node<'_>) -> Result<()> {
    uncordon(run, node).await?;
    hook(run, node, Moment::AfterReturn).await
}

pub async fn uncordon(run: &Run<'_>, node: &Node<'_>) -> Result<()> {
    drain::uncordon(run.api, node.name.as_str()).await?;
    match run.site.inventory.upgrade.after_return {
        Some(_) => Ok(()),
        None => note_return(run, node).await,
    }
}

async fn note_return(run: &Run<'_>, node: &Node<'_>) -> Result<()> {
    run.agent(node)
        .call(Release {
            change: Unfinished::Return,
        })
        .await
}

pub async fn hook(run: &Run<'_>, node: &Node<'_>, moment: Moment) -> Result<()> {
    let Some(hook) = moment.hook(&run.site.inventory.upgrade) else {
        return Ok(());
    };
    let facts = [
        ("KBUNDLE_HOOK", moment.name().to_owned()),
        ("KBUNDLE_CLUSTER", run.site.settings.name.clone()),
        ("KBUNDLE_NODE", node.name.to_string()),
        ("KBUNDLE_NODE_IP", node.ip().to_string()),
        ("KBUNDLE_ROLE", node.host.role.to_string()),
        ("KBUNDLE_KUBERNETES", run.site.lock.kubernetes.to_string()),
    ];
    let mut environment: BTreeMap<_, _> = facts
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect();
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
    let finished = agent.send(script, &[], hook.timeout + MARGIN).await?;
    let output = redact(finished.output.expose());
    run.operator.show(Event::Output {
        host: node.name.as_str(),
        text: &output,
    });
    ensure!(
        finished.success,
        "the {} hook failed:\n{}",
        moment.name(),
        last_lines(&output)
    );
    match moment {
        Moment::BeforeDrain => Ok(()),
        Moment::AfterReturn => note_return(run, node).await,
    }
}
