//! Adds what a node has logged to the error of a step.

use anyhow::Result;

use crate::{
    runner::reword,
    transport::{Agent, Disconnected},
};

const LINES: usize = 8;

pub async fn with_logs<T>(agent: &Agent, result: Result<T>) -> Result<T> {
    match result {
        Err(error) if !error.is::<Disconnected>() => {
            let logs = recent_logs(agent).await;
            Err(reword(error, |text| format!("{text}{logs}")))
        }
        result => result,
    }
}

pub fn last_lines(text: &str) -> String {
    let lines: Vec<_> = text
        .lines()
        .map(|line| line.trim().chars().take(400).collect::<String>())
        .collect();
    lines[lines.len().saturating_sub(LINES)..].join("\n")
}

/// What the kubelet and the node's own pods last said. A host that cannot say adds nothing.
pub async fn recent_logs(agent: &Agent) -> String {
    let kubelet = agent.journal("kubelet.service").await;
    let errors: Vec<_> = kubelet
        .lines()
        .filter(|line| line.starts_with(['E', 'F']) && !line.starts_with("Flag "))
        .collect();
    let kubelet = if errors.is_empty() {
        kubelet.clone()
    } else {
        errors[errors.len().saturating_sub(3)..].join("\n")
    };
    let pods = agent.pod_logs(&["etcd-", "kube-"]).await;
    let section = |(title, text): (&str, String)| {
        (!text.is_empty()).then(|| format!("\n{title}:\n{}", last_lines(&text)))
    };
    [
        ("the kubelet's last lines", kubelet),
        ("failed pods' last lines", pods),
    ]
    .into_iter()
    .filter_map(section)
    .collect()
}
