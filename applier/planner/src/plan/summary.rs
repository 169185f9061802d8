//! What a plan interrupts and deletes, for the operator who must consent to it.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
};

use super::StepSummary;
use crate::text::{count, host_list};

/// The items by their keys, in the order in which each key first occurs.
pub fn grouped<K: Clone + Eq + Hash, T>(
    pairs: impl IntoIterator<Item = (K, T)>,
) -> Vec<(K, Vec<T>)> {
    let (mut places, mut groups) = (HashMap::new(), Vec::new());
    for (key, item) in pairs {
        let place = *places.entry(key.clone()).or_insert(groups.len());
        if place == groups.len() {
            groups.push((key, Vec::new()));
        }
        groups[place].1.push(item);
    }
    groups
}

/// A line for each change, with the hosts that get it, and its details below.
pub fn changes<'a>(steps: impl Iterator<Item = &'a StepSummary>) -> String {
    let line = |((title, details), hosts): ((&String, &Vec<String>), Vec<&str>)| {
        let details = String::from_iter(details.iter().map(|it| format!("\n      {it}")));
        format!("\n  {}: {title}{details}", host_list(&distinct(hosts)))
    };
    let changes = steps.map(|step| ((&step.title, &step.details), step.place()));
    grouped(changes).into_iter().map(line).collect()
}

/// A few lines, however long the plan is. Empty if it interrupts and deletes nothing.
pub fn totals(steps: &[StepSummary]) -> String {
    let (mut hosts, mut others) = (Vec::new(), Vec::new());
    for step in steps.iter().filter(|step| step.disruptive) {
        match (&step.interrupts, &step.host) {
            (Some(what), _) => others.push(what.as_str()),
            (None, Some(host)) => hosts.push(host.as_str()),
            (None, None) => others.push("the cluster"),
        }
    }
    let hosts = distinct(hosts);
    let hosts = (!hosts.is_empty())
        .then(|| format!("{} ({})", count(hosts.len(), "host"), host_list(&hosts)));
    let interrupted = Vec::from_iter(hosts.as_deref().into_iter().chain(distinct(others)));

    let deletions = steps.iter().flat_map(|step| {
        let host = step.host.as_deref().filter(|_| step.interrupts.is_none());
        step.deletes.iter().map(move |kind| (kind, host))
    });
    let deleted = grouped(deletions).into_iter().map(|(kind, hosts)| {
        match &distinct(hosts.into_iter().flatten().collect())[..] {
            [] => kind.clone(),
            hosts @ ([_] | [_, _] | [_, _, _]) => format!("{kind}, on {}", host_list(hosts)),
            hosts => format!("{kind}, on {} hosts", hosts.len()),
        }
    });
    let deleted = Vec::from_iter(deleted);
    let list = |items: String| match items.is_empty() {
        true => " nothing".to_owned(),
        false => format!("\n  {items}"),
    };
    match interrupted.is_empty() && deleted.is_empty() {
        true => String::new(),
        false => format!(
            "In all, this interrupts:{}\nIt deletes:{}\n",
            list(interrupted.join("\n  ")),
            list(deleted.join("\n  "))
        ),
    }
}

fn distinct(mut names: Vec<&str>) -> Vec<&str> {
    let mut seen = HashSet::new();
    names.retain(|&name| seen.insert(name));
    names
}
