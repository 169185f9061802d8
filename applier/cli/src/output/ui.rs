//! What users see: results on stdout, everything else on stderr, all of it terminal-safe.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use console::{Term, style};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use kbundle_bundles::printable;
use serde::Serialize;

use super::{run_log::RunLog, wrap::fitted};
use crate::failure::{Failure, Result, Status};

/// Rises when a field of `--json` output goes or changes its meaning.
const JSON_VERSION: u32 = 1;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Ui {
    /// Print results as JSON, one object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// Say more; repeat for still more
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
    /// Print only results, warnings and errors
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    pub quiet: bool,
    /// Live lines go here, so that messages appear above them.
    #[arg(skip)]
    pub bars: MultiProgress,
    #[arg(skip)]
    log: Option<Arc<RunLog>>,
}

impl Ui {
    /// From here on, all that is said also goes to a file.
    pub fn start_log(&mut self, command: &str) {
        match RunLog::start(command) {
            Ok(log) => self.log = Some(Arc::new(log)),
            Err(error) => {
                let remedy = "set KBUNDLE_LOG_DIR to a directory that you can write to";
                self.warn(format!("this run leaves no log: {error:#}; {remedy}"));
            }
        }
    }

    /// Only for the log.
    pub fn record(&self, text: impl Display) {
        if let Some(log) = &self.log {
            log.record(&text.to_string());
        }
    }

    /// Prints a command's result: the fields of `value` under `--json`, else `text`.
    pub fn result(&self, kind: &str, value: &impl Serialize, text: impl Display) -> Result {
        self.record(&text);
        match self.json {
            true => self.event(kind, value),
            false => self.write_line(text),
        }
    }

    /// The result of a command whose file has taken stdout.
    pub fn result_on_stderr(&self, text: impl Display) {
        self.say("", text);
    }

    /// Prints a [`json_line`].
    pub fn event(&self, kind: &str, value: &impl Serialize) -> Result {
        self.write(json_line(kind, value)?.as_bytes())
    }

    fn write_line(&self, text: impl Display) -> Result {
        self.write(format!("{}\n", printable(text.to_string().trim_end())).as_bytes())
    }

    /// Writes to stdout as is. A reader that has left is no failure.
    pub fn write(&self, bytes: &[u8]) -> Result {
        let mut stdout = io::stdout();
        match self
            .bars
            .suspend(|| stdout.write_all(bytes).and_then(|()| stdout.flush()))
        {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written.context("writing to standard output")?),
        }
    }

    /// Progress, unless `-q`.
    pub fn note(&self, text: impl Display) {
        match self.quiet {
            true => self.record(text),
            false => self.say("", text),
        }
    }

    /// Progress, with `-v`.
    pub fn detail(&self, text: impl Display) {
        match self.verbose {
            0 => self.record(text),
            _ => self.say("", text),
        }
    }

    pub fn warn(&self, text: impl Display) {
        self.say(style("warning: ").for_stderr().yellow().bold(), text);
    }

    /// A blocker or a failed step, with its remedy.
    pub fn problem(&self, kind: &str, problem: &kbundle_engine::Problem) -> Result {
        let (prose, commands) = problem.prose_and_commands();
        self.say(style(format!("{kind}: ")).for_stderr().red().bold(), prose);
        if let Some(commands) = commands.strip_prefix('\n') {
            self.record(commands);
            self.write_error_line(&printable(commands));
        }
        if self.json {
            self.event(kind, problem)
        } else {
            Ok(())
        }
    }

    pub fn failure(&self, failure: &Failure) {
        let message = format!("{:#}", failure.error);
        self.say(style("error: ").for_stderr().red().bold(), &message);
        if let (Status::Failed, Some(log)) = (failure.status, &self.log) {
            self.note(format!("The full log is {}", log.path.display()));
        }
        if self.json {
            let value = serde_json::json!({ "status": failure.status as u8, "message": message });
            // The error is on stderr already, and the status says the rest.
            let _ = self.event("error", &value);
        }
    }

    /// Whether lines can be redrawn.
    pub fn is_live(&self) -> bool {
        !self.quiet && io::stderr().is_terminal() && !self.bars.is_hidden()
    }

    /// A bar of bytes that clears itself, and that only a terminal shows.
    pub fn bar(&self, label: &str, total: Option<u64>) -> ProgressBar {
        if !self.is_live() {
            return ProgressBar::hidden();
        }
        let template = match total {
            Some(_) => {
                "{wide_msg} {bar:20.cyan/dim} {decimal_bytes:>10} of {decimal_total_bytes:<10}"
            }
            None => "{wide_msg} {spinner} {decimal_bytes:>10}",
        };
        let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(total, indicatif::ProgressDrawTarget::hidden())
            .with_style(style);
        let bar = self.bars.add(bar.with_message(printable(label)));
        bar.enable_steady_tick(Duration::from_millis(200));
        bar
    }

    fn say(&self, prefix: impl Display, text: impl Display) {
        let plain = console::strip_ansi_codes(&prefix.to_string()).into_owned();
        let whole = format!("{plain}{text}");
        self.record(&whole);
        let whole = fitted(&Term::stderr(), &printable(&whole));
        match whole.strip_prefix(&plain) {
            Some(text) => self.write_error_line(&format!("{prefix}{text}")),
            None => self.write_error_line(&whole),
        }
    }

    fn write_error_line(&self, text: &str) {
        let line = format!("{text}\n");
        // With stderr gone there is nowhere left to complain.
        let _ = self
            .bars
            .suspend(|| io::stderr().write_all(line.as_bytes()));
    }
}

/// `{"schema":1,"kind":KIND,…}` with the fields of `value`.
pub fn json_line(kind: &str, value: &impl Serialize) -> Result<String> {
    #[derive(Serialize)]
    struct Line<'a, T> {
        schema: u32,
        kind: &'a str,
        #[serde(flatten)]
        value: T,
    }
    let line = Line {
        schema: JSON_VERSION,
        kind,
        value,
    };
    Ok(serde_json::to_string(&line)? + "\n")
}
