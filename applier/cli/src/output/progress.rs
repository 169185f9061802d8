//! Shows a run: on a live board on a terminal, and in plain lines in a pipeline.

use std::{
    collections::HashMap,
    fmt,
    io::{self, IsTerminal},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use console::Term;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressState, ProgressStyle};
use kbundle_bundles::printable;
use kbundle_engine::{Console, Event, StepSummary};
use kbundle_planner::secrets::redact;
use serde_json::json;

pub use super::board::Timing;
use super::{
    board::{Board, StepState},
    ui::Ui,
    wrap::fitted,
};

/// How often a pipeline hears what a step is still waiting for.
const REMINDER: Duration = Duration::from_secs(30);

pub struct Progress {
    ui: Ui,
    created: Instant,
    /// Drawing locks this while it holds the terminal, so nothing may be printed under this lock.
    state: Arc<Mutex<State>>,
    live: Mutex<Option<ProgressBar>>,
}

#[derive(Default)]
struct State {
    board: Board,
    began: Option<Instant>,
    /// Of the longest name.
    width: usize,
    done: usize,
    /// When each step's wait was last noted.
    reminded: HashMap<usize, Duration>,
}

impl State {
    fn now(&self) -> Duration {
        self.began.map(|it| it.elapsed()).unwrap_or_default()
    }

    fn label(&self, id: usize) -> String {
        let step = &self.board.steps[id];
        format!("{:1$}  {2}", step.place(), self.width, step.title)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Progress {
    pub fn new(ui: &Ui) -> Self {
        Self {
            ui: ui.clone(),
            created: Instant::now(),
            state: Arc::default(),
            live: Mutex::default(),
        }
    }

    pub fn ui(&self) -> &Ui {
        &self.ui
    }

    /// For each step of the plan that ran.
    pub fn timings(&self) -> Vec<Timing> {
        let state = lock(&self.state);
        state.board.statuses.iter().map(|it| it.timing).collect()
    }

    /// The time before the first step, or until now if there was none.
    pub fn lead(&self) -> Duration {
        lock(&self.state).began.unwrap_or_else(Instant::now) - self.created
    }

    /// Takes the board off the screen, and says how its steps ended.
    pub fn end(&self) {
        let Some(bar) = lock(&self.live).take() else {
            return;
        };
        bar.finish_and_clear();
        let state = lock(&self.state);
        let lines = state.board.outcome(state.now());
        drop(state);
        lines.iter().for_each(|line| self.ui.note(line));
    }

    fn begin(&self, steps: &[StepSummary]) {
        self.end();
        *lock(&self.state) = State {
            board: Board::of(steps),
            began: Some(Instant::now()),
            width: steps.iter().map(|it| it.place().len()).max().unwrap_or(0),
            ..State::default()
        };
        if self.ui.is_live() {
            *lock(&self.live) = Some(self.draw());
        }
    }

    fn draw(&self) -> ProgressBar {
        let state = self.state.clone();
        let draw = move |_: &ProgressState, screen: &mut dyn fmt::Write| {
            let ((rows, columns), state) = (Term::stderr().size(), lock(&state));
            let rows = usize::from(rows).saturating_sub(1).max(2);
            let lines = state.board.lines(state.now(), columns.into(), rows);
            screen.write_str(&lines.join("\n")).ok();
        };
        let style =
            ProgressStyle::with_template("{board}").unwrap_or(ProgressStyle::default_spinner());
        let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden());
        let bar = self
            .ui
            .bars
            .add(bar.with_style(style.with_key("board", draw)));
        bar.enable_steady_tick(Duration::from_millis(200));
        bar
    }

    fn step(&self, id: usize, outcome: StepState) {
        let mut state = lock(&self.state);
        let now = state.now();
        state.done += usize::from(outcome == StepState::Finished);
        let status = &mut state.board.statuses[id];
        status.state = outcome;
        match outcome {
            StepState::Started => status.timing.start = now,
            StepState::Finished | StepState::Failed => {
                status.timing.length = Some(now - status.timing.start)
            }
            StepState::Waiting | StepState::Skipped => {}
        }
        let Timing { start, length } = status.timing;
        let (step, label) = (&state.board.steps[id], state.label(id));
        let start = (outcome != StepState::Skipped).then_some(start.as_secs_f64());
        let seconds = length.map(|length| length.as_secs_f64());
        let event = json!({"id": id, "host": step.host, "name": step.name, "state": outcome.to_string(), "start": start, "seconds": seconds});
        let tally = format!("{} of {}", state.done, state.board.steps.len());
        drop(state);

        if self.ui.json {
            // The result's own line fails the command if stdout is broken.
            self.ui.event("step", &event).ok();
        }
        match (outcome, seconds) {
            _ if self.is_live() => self.ui.record(format!("{label}: {outcome}")),
            (StepState::Finished, Some(seconds)) => self
                .ui
                .note(format!("{label}: done in {seconds:.1} s ({tally})")),
            (StepState::Failed, _) => self.ui.note(format!("{label}: FAILED")),
            _ => self.ui.detail(format!("{label}: {outcome}")),
        }
    }

    fn waiting(&self, id: usize, reason: Option<&str>) {
        let mut state = lock(&self.state);
        let (now, status) = (state.now(), &mut state.board.statuses[id]);
        let reason = reason.and_then(|it| it.lines().next()).map(redact);
        status.reason.clone_from(&reason);
        let began = status.timing.start;
        let last = state.reminded.get(&id).copied().unwrap_or(began);
        let Some(reason) = reason.filter(|_| now - last >= REMINDER) else {
            return;
        };
        state.reminded.insert(id, now);
        let line = format!(
            "{}: waiting after {} s: {reason}",
            state.label(id),
            (now - began).as_secs()
        );
        drop(state);
        match self.is_live() {
            true => self.ui.record(line),
            false => self.ui.note(line),
        }
    }

    fn is_live(&self) -> bool {
        lock(&self.live).is_some()
    }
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
            Event::Sent { step, bytes, total } => {
                lock(&self.state).board.statuses[step].sent = Some((bytes, total))
            }
            Event::Waiting { step, reason } => self.waiting(step, reason),
            Event::Finished(step) => self.step(step, StepState::Finished),
            Event::Failed(step) => self.step(step, StepState::Failed),
            Event::Skipped(step) => self.step(step, StepState::Skipped),
        }
    }

    fn confirm(&self, question: &str) -> Option<bool> {
        can_ask().then_some(())?;
        let (terminal, question) = (Term::stderr(), format!("{} [y/N]", printable(question)));
        terminal
            .write_str(&(fitted(&terminal, &question) + " "))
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
