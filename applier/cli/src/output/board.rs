//! What a terminal shows while a plan runs: the time, the steps done, and what each host is doing or waiting for.

use std::{collections::HashMap, time::Duration};

use console::{measure_text_width, style, truncate_str};
use kbundle_bundles::printable;
use kbundle_engine::{StepSummary, count, host_list, summary::grouped};

use super::wrap;

/// From this age on, a step shows it, and what holds it up.
const LONG: Duration = Duration::from_secs(3);
/// With more hosts than this, those that do the same share a line.
const FEW: usize = 8;
/// The columns that a line's hosts may take.
const NAMES: usize = 24;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum StepState {
    #[default]
    Waiting,
    Started,
    Finished,
    Failed,
    Skipped,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Timing {
    /// Since the first step began.
    pub start: Duration,
    pub length: Option<Duration>,
}

#[derive(Debug, Clone, Default)]
pub struct StepStatus {
    pub state: StepState,
    pub timing: Timing,
    /// What holds it up.
    pub reason: Option<String>,
    /// The bytes that it has sent, and is to send.
    pub sent: Option<(u64, u64)>,
}

#[derive(Default)]
pub struct Board {
    pub steps: Vec<StepSummary>,
    pub statuses: Vec<StepStatus>,
}

/// In the order in which a crowded board shows them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Activity<'a> {
    Failed(&'a str),
    Running(&'a str),
    /// For a step that is running, if any.
    Waiting(Option<usize>),
    Stopped,
    Done,
}

/// A host, and the step that it is at.
type Place<'a> = (&'a str, usize);

impl Board {
    pub fn of(steps: &[StepSummary]) -> Self {
        Self {
            steps: steps.to_vec(),
            statuses: vec![StepStatus::default(); steps.len()],
        }
    }

    /// Such as "34 of 120 steps done, 1 failed".
    pub fn tally(&self) -> String {
        let count_of = |state| self.statuses.iter().filter(|it| it.state == state).count();
        let mut text = format!(
            "{} of {} done",
            count_of(StepState::Finished),
            count(self.steps.len(), "step")
        );
        for state in [StepState::Failed, StepState::Skipped] {
            match count_of(state) {
                0 => {}
                some => text += &format!(", {some} {state}"),
            }
        }
        text
    }

    /// At most so many `rows`, at the time `now` since the run began.
    pub fn lines(&self, now: Duration, columns: usize, rows: usize) -> Vec<String> {
        let activities = self.activities();
        let is_crowded = activities.len() > FEW + 1;
        let keyed = activities
            .into_iter()
            .map(|(it, place)| ((it, (!is_crowded).then_some(place.0)), place));
        let mut groups = grouped(keyed);
        if is_crowded {
            groups.sort_by_key(|((activity, _), _)| *activity);
        }
        let names = Vec::from_iter(groups.iter().map(|(_, places)| names(places)));
        let width = names
            .iter()
            .map(|it| measure_text_width(it))
            .max()
            .unwrap_or(0);
        let mut lines = vec![format!("{} elapsed, {}", clock(now), self.tally())];
        for (at, (((activity, _), places), name)) in groups.iter().zip(names).enumerate() {
            let mut own = Vec::new();
            for (index, text) in self.describe(*activity, places, now).iter().enumerate() {
                let name = if index == 0 { &name } else { "" };
                let line = format!(
                    "{name:width$}  {}",
                    printable(text).replace(['\n', '\t'], " ")
                );
                own.extend(wrap::lines(&line, columns, width + 4).into_iter().take(2));
            }
            if lines.len() + own.len() + usize::from(at + 1 < groups.len()) > rows {
                let rest = groups[at..].iter().map(|(_, places)| places.len());
                lines.push(format!("and {} more", rest.sum::<usize>()));
                break;
            }
            lines.extend(own.iter().map(|line| {
                let line = style(truncate_str(line, columns, "…")).for_stderr();
                match activity {
                    Activity::Failed(_) => line.red(),
                    Activity::Done => line.green(),
                    _ => line,
                }
                .to_string()
            }));
        }
        lines
    }

    /// What stays on the screen once the run has ended.
    pub fn outcome(&self, now: Duration) -> Vec<String> {
        let unfinished = self
            .activities()
            .into_iter()
            .filter(|(it, _)| *it != Activity::Done);
        let mut groups = grouped(unfinished);
        groups.sort_by_key(|&(activity, _)| activity);
        let line = |(activity, places): &(Activity, Vec<Place>)| {
            let hosts = host_list(&Vec::from_iter(places.iter().map(|it| it.0)));
            match activity {
                Activity::Failed(title) => format!("{hosts}: failed to {title}"),
                Activity::Running(title) => format!("{hosts}: stopped at: {title}"),
                _ => format!("{hosts}: did not finish"),
            }
        };
        let tally = format!("{} in {}", self.tally(), clock(now));
        [tally].into_iter().chain(groups.iter().map(line)).collect()
    }

    /// What the cluster and each host are at.
    fn activities(&self) -> Vec<(Activity<'_>, Place<'_>)> {
        let blockers = self.blockers();
        let mut hosts = grouped(
            self.steps
                .iter()
                .map(|step| (step.host.as_deref(), step.id)),
        );
        hosts.sort_by_key(|(host, _)| host.is_some());
        let of_host = |(_, own): (_, Vec<usize>)| {
            let first = |state| {
                own.iter()
                    .copied()
                    .find(|&id| self.statuses[id].state == state)
            };
            let title = |id: usize| self.steps[id].title.as_str();
            let (activity, id) = None
                .or_else(|| first(StepState::Failed).map(|id| (Activity::Failed(title(id)), id)))
                .or_else(|| first(StepState::Started).map(|id| (Activity::Running(title(id)), id)))
                .or_else(|| {
                    first(StepState::Waiting)
                        .map(|id| (Activity::Waiting(blockers.get(&id).copied()), id))
                })
                .or_else(|| first(StepState::Skipped).map(|id| (Activity::Stopped, id)))
                .unwrap_or((Activity::Done, own[0]));
            (activity, (self.steps[id].place(), id))
        };
        hosts.into_iter().map(of_host).collect()
    }

    /// For each step that has not ended, a running one that it depends on. Steps depend only on earlier ones.
    fn blockers(&self) -> HashMap<usize, usize> {
        let mut blockers = HashMap::new();
        for (step, status) in self.steps.iter().zip(&self.statuses) {
            let blocker = match status.state {
                StepState::Started => Some(step.id),
                StepState::Waiting => {
                    (step.needs.iter().chain(&step.after)).find_map(|it| blockers.get(it).copied())
                }
                _ => None,
            };
            blockers.extend(blocker.map(|it| (step.id, it)));
        }
        blockers
    }

    /// What these hosts do, and perhaps what holds up the slowest of them.
    fn describe(&self, activity: Activity, places: &[Place], now: Duration) -> Vec<String> {
        let mut text = match activity {
            Activity::Running(title) => title.to_owned(),
            Activity::Failed(title) => return vec![format!("failed to {title}")],
            Activity::Waiting(None) => return vec!["queued".to_owned()],
            Activity::Waiting(Some(id)) => {
                let step = &self.steps[id];
                return vec![format!("waiting for {}: {}", step.place(), step.title)];
            }
            Activity::Stopped => return vec!["ended, with steps skipped".to_owned()],
            Activity::Done => return vec!["done".to_owned()],
        };
        let statuses = || places.iter().map(|&(host, id)| (host, &self.statuses[id]));
        let amounts = statuses().filter_map(|(_, status)| status.sent);
        let (sent, total) = amounts.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        if sent < total {
            text += &format!(": {} of {} MB", sent / 1_000_000, total.div_ceil(1_000_000));
        }
        let age = |status: &StepStatus| now.saturating_sub(status.timing.start);
        let slowest = statuses()
            .filter(|(_, it)| age(it) >= LONG)
            .max_by_key(|(_, it)| (age(it), it.reason.is_some()));
        let Some((host, status)) = slowest else {
            return vec![text];
        };
        let unpacks =
            (total > 0 && sent >= total).then_some("it is unpacking and verifying what it got");
        let reason = status
            .reason
            .as_deref()
            .or(unpacks)
            .map(|reason| match places.len() {
                1 => format!("waiting: {reason}"),
                _ => format!("waiting on {host}: {reason}"),
            });
        [format!("{text} ({})", clock(age(status)))]
            .into_iter()
            .chain(reason)
            .collect()
    }
}

fn names(places: &[Place]) -> String {
    let names = host_list(&Vec::from_iter(places.iter().map(|it| it.0)));
    match measure_text_width(&names) > NAMES && places.len() > 1 {
        true => count(places.len(), "host"),
        false => truncate_str(&names, NAMES, "…").into_owned(),
    }
}

/// Minutes and seconds.
fn clock(time: Duration) -> String {
    format!("{}:{:02}", time.as_secs() / 60, time.as_secs() % 60)
}
