//! A plan as `--dry-run` prints it.

use std::collections::BTreeSet;

use kbundle_engine::{Report, StepSummary, count, host_list};

use super::progress;

/// So many hosts with the same steps are shown as one.
const MANY: usize = 4;

/// The steps of each host in order. Hosts work at the same time, except where a step waits for another's.
pub fn of(report: &Report, in_full: bool) -> String {
    let mut head = report.bundles();
    head.extend(
        report
            .concerns
            .iter()
            .map(|concern| format!("Needs consent: {concern}\n")),
    );
    format!(
        "{head}Plan for {}: {}\n{}\nDigest: {}\nThis was a dry run: nothing was changed",
        report.cluster,
        count(report.steps.len(), "step"),
        by_host(&report.steps, in_full),
        report.digest
    )
}

struct Section<'a> {
    host: &'a str,
    numbers: Vec<usize>,
    entries: Vec<String>,
}

fn by_host(steps: &[StepSummary], in_full: bool) -> String {
    let mut seen = BTreeSet::new();
    let firsts = steps.iter().filter(|step| seen.insert(&step.host));
    let section = |first| {
        let host = progress::host(first);
        let own = || steps.iter().filter(|step| step.host == first.host);
        Section {
            host,
            numbers: own().map(|step| step.id + 1).collect(),
            entries: own().map(|step| entry(step, steps, in_full)).collect(),
        }
    };
    let sections: Vec<_> = firsts.map(section).collect();
    let mut text = String::new();
    for alike in sections.chunk_by(|one, other| one.entries == other.entries) {
        let shown = if in_full || alike.len() < MANY {
            alike.len()
        } else {
            1
        };
        for section in &alike[..shown] {
            text += &format!("\n{}\n", section.host);
            for (number, entry) in section.numbers.iter().zip(&section.entries) {
                text += &format!("{number:>5}. {entry}");
            }
        }
        let others: Vec<_> = alike[shown..].iter().map(|section| section.host).collect();
        if !others.is_empty() {
            text += &format!("\n{}: the same as {}\n", host_list(&others), alike[0].host);
        }
    }
    text
}

fn entry(step: &StepSummary, steps: &[StepSummary], in_full: bool) -> String {
    let others = step.needs.iter().chain(&step.after);
    let others = others.filter(|&&other| step.host.is_none() || steps[other].host != step.host);
    let others: Vec<_> = BTreeSet::from_iter(others)
        .into_iter()
        .map(|other| (other + 1).to_string())
        .collect();
    let waits = match others.len() {
        0 => String::new(),
        1..=6 => format!(" (after {})", others.join(", ")),
        many => format!(" (after {many} others)"),
    };
    let mark = if step.disruptive { " [disruptive]" } else { "" };
    let is_news = |detail: &&String| in_full || !step.routine.contains(detail);
    let details = step.details.iter().filter(is_news);
    details.fold(format!("{}{waits}{mark}\n", step.title), |text, detail| {
        format!("{text}         {detail}\n")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_with_the_same_steps_are_shown_once() {
        let step = |(id, host): (usize, &str)| StepSummary {
            id,
            host: Some(host.to_owned()),
            name: "mark",
            title: "label it".to_owned(),
            details: Vec::from_iter((host == "w6").then(|| "label gpu=yes".to_owned())),
            needs: Vec::from_iter((id > 0).then_some(0)),
            after: Vec::new(),
            disruptive: false,
            routine: Vec::new(),
            is_delivery: false,
            deletes: false,
        };
        let hosts = ["cp1", "w1", "w2", "w3", "w4", "w5", "w6"];
        let steps: Vec<_> = hosts.into_iter().enumerate().map(step).collect();
        insta::assert_snapshot!(by_host(&steps, false).trim(), @r"
        cp1
            1. label it

        w1
            2. label it (after 1)

        w[2-5]: the same as w1

        w6
            7. label it (after 1)
                 label gpu=yes
        ");
        assert_eq!(by_host(&steps, true).matches("label it").count(), 7);
    }
}
