//! Draws a run: one live line for each host on a terminal, plain lines in a pipeline.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use console::{Term, style};
use indicatif::{ProgressBar, ProgressStyle};
use kbundle_bundles::printable;
use kbundle_engine::{Console, Event, StepSummary};
use serde_json::json;

use super::ui::Ui;

pub const CLUSTER: &str = "cluster";

#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum StepState {
    Started,
    Finished,
    Failed,
    Skipped,
}

pub struct Progress {
    ui: Ui,
    created: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    steps: Vec<StepSummary>,
    timings: Vec<Timing>,
    /// By host, on a terminal. Hosts beyond its height share the last line.
    lines: BTreeMap<Option<String>, Line>,
    overflow: Option<ProgressBar>,
    began: Option<Instant>,
    width: usize,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Timing {
    /// Since the first step began.
    pub start: Duration,
    pub length: Option<Duration>,
}

struct Line {
    bar: ProgressBar,
    left: usize,
    failed: bool,
}

impl Progress {
    pub fn new(ui: &Ui) -> Self {
        Self {
            ui: ui.clone(),
            created: Instant::now(),
            state: Mutex::default(),
        }
    }

    pub fn ui(&self) -> &Ui {
        &self.ui
    }

    /// For each step of the plan that ran.
    pub fn timings(&self) -> Vec<Timing> {
        self.state().timings.clone()
    }

    /// The time before the first step, or until now if there was none.
    pub fn lead(&self) -> Duration {
        self.state().began.unwrap_or_else(Instant::now) - self.created
    }

    /// Stops the live lines, and leaves them on the screen.
    pub fn end(&self) {
        let mut state = self.state();
        let lines = std::mem::take(&mut state.lines)
            .into_values()
            .map(|line| line.bar);
        let bars: Vec<_> = lines
            .chain(state.overflow.take())
            .filter(|bar| !bar.is_hidden())
            .collect();
        let texts: Vec<_> = bars
            .iter()
            .map(|bar| {
                (
                    bar.position(),
                    format!("{} {}", bar.prefix(), bar.message()),
                )
            })
            .collect();
        bars.iter().for_each(ProgressBar::finish_and_clear);
        BTreeMap::from_iter(texts)
            .values()
            .for_each(|text| self.ui.note(console::strip_ansi_codes(text)));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn begin(&self, steps: &[StepSummary]) {
        let mut state = self.state();
        let width = steps.iter().map(|step| host(step).len()).max().unwrap_or(0);
        *state = State {
            steps: steps.to_vec(),
            timings: vec![Timing::default(); steps.len()],
            began: Some(Instant::now()),
            width,
            ..State::default()
        };
        let rows = usize::from(Term::stderr().size().0)
            .saturating_sub(2)
            .max(2);
        let template = ProgressStyle::with_template("{prefix:.bold} {spinner} {wide_msg}")
            .unwrap_or(ProgressStyle::default_spinner());
        let add = |name: &str, row: usize| {
            let bar = ProgressBar::no_length()
                .with_style(template.clone())
                .with_position(row as u64);
            let bar = self.ui.bars.add(
                bar.with_prefix(format!("{name:width$}"))
                    .with_message("waiting"),
            );
            bar.enable_steady_tick(Duration::from_millis(200));
            bar
        };
        // The cluster's own line comes first, so that no number of hosts hides it.
        let (shared, on_hosts): (Vec<_>, Vec<_>) =
            steps.iter().partition(|step| step.host.is_none());
        for step in shared
            .into_iter()
            .chain(on_hosts)
            .filter(|_| self.ui.is_live())
        {
            let row = state.lines.len();
            let new = || Line {
                bar: if row < rows {
                    add(host(step), row)
                } else {
                    ProgressBar::hidden()
                },
                left: 0,
                failed: false,
            };
            state
                .lines
                .entry(step.host.clone())
                .or_insert_with(new)
                .left += 1;
        }
        state.overflow = (state.lines.len() > rows).then(|| add("", rows));
    }

    fn step(&self, id: usize, outcome: StepState) {
        let mut state = self.state();
        let State {
            steps,
            timings,
            lines,
            overflow,
            began,
            width,
        } = &mut *state;
        let (step, timing) = (&steps[id], &mut timings[id]);
        let now = began.map(|began| began.elapsed()).unwrap_or_default();
        match outcome {
            StepState::Started => timing.start = now,
            StepState::Skipped => {}
            _ => timing.length = Some(now - timing.start),
        }
        let seconds = timing.length.map(|length| length.as_secs_f64());
        if self.ui.json {
            let start = (outcome != StepState::Skipped).then_some(timing.start.as_secs_f64());
            let event = json!({"id": id, "host": step.host, "name": step.name, "state": outcome.to_string(), "start": start, "seconds": seconds});
            // The result's own line fails the command if stdout is broken.
            self.ui.event("step", &event).ok();
        }
        let plain = |text: String| format!("{:width$}  {}{text}", host(step), step.title);
        let Some(line) = lines.get_mut(&step.host) else {
            return match (outcome, seconds) {
                (StepState::Finished, Some(seconds)) => {
                    self.ui.note(plain(format!(": done in {seconds:.1} s")))
                }
                (StepState::Failed, _) => self.ui.note(plain(": FAILED".to_owned())),
                _ => self.ui.detail(plain(format!(": {outcome}"))),
            };
        };
        self.ui.record(plain(format!(": {outcome}")));
        line.left -= usize::from(outcome != StepState::Started);
        let had_failed = line.failed;
        line.failed |= outcome == StepState::Failed || outcome == StepState::Skipped;
        match outcome {
            StepState::Started => line.bar.set_message(printable(&step.title)),
            StepState::Failed => line.bar.set_message(
                style(format!("failed to {}", step.title))
                    .for_stderr()
                    .red()
                    .to_string(),
            ),
            StepState::Skipped if !had_failed => {
                line.bar.set_message("stopped: a step that it needs failed")
            }
            _ if line.failed => {}
            _ if line.left == 0 => line
                .bar
                .set_message(style("done").for_stderr().green().to_string()),
            _ => line.bar.set_message("waiting"),
        }
        if line.left == 0 {
            line.bar.finish();
        }
        if let Some(overflow) = overflow {
            let hidden: Vec<_> = lines.values().filter(|line| line.bar.is_hidden()).collect();
            let (failed, ended) = (
                hidden.iter().filter(|it| it.failed).count(),
                hidden
                    .iter()
                    .filter(|it| it.left == 0 && !it.failed)
                    .count(),
            );
            overflow.set_message(format!(
                "and {} more: {ended} done, {failed} failed",
                hidden.len()
            ));
        }
    }

    fn sent(&self, id: usize, bytes: u64, total: u64) {
        let state = self.state();
        if let Some(line) = state.lines.get(&state.steps[id].host) {
            let text = if bytes < total {
                format!(
                    "deliver: {} of {} MB",
                    bytes / 1_000_000,
                    total.div_ceil(1_000_000)
                )
            } else {
                "unpack and verify".to_owned()
            };
            line.bar.set_message(text);
        }
    }
}

pub fn host(step: &StepSummary) -> &str {
    step.host.as_deref().unwrap_or(CLUSTER)
}

impl Console for Progress {
    fn show(&self, event: Event<'_>) {
        match event {
            Event::Note(text) => self.ui.note(text),
            Event::Warning(text) => self.ui.warn(text),
            Event::Output { host, text } => text
                .lines()
                .for_each(|line| self.ui.detail(format!("{host} | {line}"))),
            Event::Running(steps) => self.begin(steps),
            Event::Started(step) => self.step(step, StepState::Started),
            Event::Sent { step, bytes, total } => self.sent(step, bytes, total),
            Event::Finished(step) => self.step(step, StepState::Finished),
            Event::Failed(step) => self.step(step, StepState::Failed),
            Event::Skipped(step) => self.step(step, StepState::Skipped),
        }
    }

    fn confirm(&self, question: &str) -> Option<bool> {
        can_ask().then_some(())?;
        Term::stderr()
            .write_str(&format!("{} [y/N] ", printable(question)))
            .ok()?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer).ok()?;
        Some(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
    }

    fn ask_secret(&self, what: &str) -> Option<String> {
        can_ask().then_some(())?;
        rpassword::prompt_password(format!("{}: ", printable(what))).ok()
    }
}

fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}
