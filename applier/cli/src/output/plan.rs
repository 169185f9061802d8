//! A plan as `--dry-run` prints it.

use std::collections::{BTreeSet, HashMap};

use kbundle_engine::{
    Report, StepSummary, count, host_list,
    summary::{self, grouped},
};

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
        "{head}Plan for {}: {}\n{}\n{}Digest: {}\nThis was a dry run: nothing was changed",
        report.cluster,
        count(report.steps.len(), "step"),
        by_host(&report.steps, in_full),
        summary::totals(&report.steps),
        report.digest
    )
}

/// Unless it is to be `in_full`, hosts with the same steps are shown as one, and so are steps with the same details.
fn by_host(steps: &[StepSummary], in_full: bool) -> String {
    let hosts = grouped(steps.iter().map(|step| (step.place(), step)));
    let alike = grouped(hosts.iter().map(|(host, own)| {
        let work = own
            .iter()
            .map(|it| (&it.title, it.disruptive, details(it, in_full)));
        (
            (in_full.then_some(host), Vec::from_iter(work)),
            (*host, own),
        )
    }));
    let shown = BTreeSet::from_iter(alike.iter().map(|(_, hosts)| hosts[0].0));
    let (mut text, mut listed) = (String::new(), HashMap::new());
    for (_, hosts) in &alike {
        let (first, own) = hosts[0];
        text += &format!("\n{first}\n");
        for step in own {
            let mark = if step.disruptive { " [disruptive]" } else { "" };
            let (number, waits) = (step.id + 1, waits(step, steps, &shown));
            text += &format!("{number:>5}. {}{waits}{mark}\n", step.title);
            let details = details(step, in_full);
            let earlier = *listed.entry(details.clone()).or_insert(number);
            match earlier < number && details.len() > 1 && !in_full {
                true => text += &format!("         as in step {earlier}\n"),
                false => text.extend(details.iter().map(|it| format!("         {it}\n"))),
            }
        }
        let others = Vec::from_iter(hosts[1..].iter().map(|&(host, _)| host));
        if !others.is_empty() {
            text += &format!("\n{}: the same steps as {first}\n", host_list(&others));
        }
    }
    text
}

fn details(step: &StepSummary, in_full: bool) -> Vec<&String> {
    let is_news = |detail: &&String| in_full || !step.routine.contains(detail);
    step.details.iter().filter(is_news).collect()
}

/// The other hosts' steps that it waits for: by number if they are `shown`, and else by their host.
fn waits(step: &StepSummary, steps: &[StepSummary], shown: &BTreeSet<&str>) -> String {
    let ids = BTreeSet::from_iter(step.needs.iter().chain(&step.after));
    let others = ids.into_iter().map(|&id| &steps[id]);
    let names = others
        .filter(|other| step.host.is_none() || other.host != step.host)
        .map(|other| match shown.contains(other.place()) {
            true => ((other.id + 1).to_string(), ()),
            false => (other.place().to_owned(), ()),
        });
    let names = Vec::from_iter(grouped(names).into_iter().map(|(name, _)| name));
    match names.len() {
        0 => String::new(),
        1..=6 => format!(" (after {})", names.join(", ")),
        many => format!(" (after {many} others)"),
    }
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
            title: if id == 0 { "start it" } else { "label it" }.to_owned(),
            details: Vec::from_iter((host == "w6").then(|| "label gpu=yes".to_owned())),
            needs: Vec::from_iter((id > 0).then_some(0)),
            after: Vec::new(),
            disruptive: false,
            routine: Vec::new(),
            is_delivery: false,
            deletes: Vec::new(),
            interrupts: None,
        };
        let hosts = ["cp1", "w1", "w2", "w3", "w4", "w5", "w6"];
        let steps: Vec<_> = hosts.into_iter().enumerate().map(step).collect();
        insta::assert_snapshot!(by_host(&steps, false).trim(), @r"
        cp1
            1. start it

        w1
            2. label it (after 1)

        w[2-5]: the same steps as w1

        w6
            7. label it (after 1)
                 label gpu=yes
        ");
        assert_eq!(by_host(&steps, true).matches("label it").count(), 6);
    }
}
