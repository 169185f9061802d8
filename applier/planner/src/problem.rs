//! A blocker or a failure, as every command reports it.

use std::fmt;

use kbundle_manifests::Check;
use serde::Serialize;

use crate::{secrets::redact, text};

/// A blocker or a failure: where, why, and what to do.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Problem {
    /// Empty when it concerns the whole cluster.
    pub hosts: Vec<String>,
    pub name: Subject,
    pub cause: String,
    pub remedy: String,
}

/// The check that found a problem, or the name of the step that failed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Subject {
    Check(Check),
    Step(&'static str),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Check(check) => check.fmt(f),
            Self::Step(name) => name.fmt(f),
        }
    }
}

impl Problem {
    pub fn new(check: Check, cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::about(Subject::Check(check), cause, remedy)
    }

    pub fn of_step(
        name: &'static str,
        cause: impl fmt::Display,
        remedy: impl fmt::Display,
    ) -> Self {
        Self::about(Subject::Step(name), cause, remedy)
    }

    /// The check that found it. `None` for a step's failure.
    pub fn check(&self) -> Option<Check> {
        match self.name {
            Subject::Check(check) => Some(check),
            Subject::Step(_) => None,
        }
    }

    pub fn is(&self, check: Check) -> bool {
        self.check() == Some(check)
    }

    fn about(name: Subject, cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self {
            hosts: Vec::new(),
            name,
            cause: redact(&format!("{cause:#}")),
            remedy: remedy.to_string(),
        }
    }

    /// Its text without the remedy's further lines, and those lines. They are for copying, so a terminal must not wrap them.
    pub fn prose_and_commands(&self) -> (String, String) {
        let hosts = match self.hosts.is_empty() {
            true => "cluster".to_owned(),
            false => text::host_list(&self.hosts),
        };
        let indent = |text: &str| text.replace('\n', "\n    ");
        let remedy = self.remedy.trim_end();
        let (advice, commands) = remedy.split_at(remedy.find('\n').unwrap_or(remedy.len()));
        let cause = indent(self.cause.trim_end());
        (
            format!("{hosts}: {}: {cause}\n  to fix: {advice}", self.name),
            indent(commands),
        )
    }

    pub fn on(mut self, host: impl fmt::Display) -> Self {
        self.hosts.push(host.to_string());
        self
    }

    /// Lists a problem that many hosts share once.
    pub fn merged(problems: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut merged: Vec<Self> = Vec::new();
        for problem in problems {
            let same = |other: &&mut Self| {
                (other.name, &other.cause, &other.remedy)
                    == (problem.name, &problem.cause, &problem.remedy)
            };
            match merged.iter_mut().find(same) {
                Some(other) if other.hosts == problem.hosts => {}
                Some(other) => other.hosts.extend(problem.hosts),
                None => merged.push(problem),
            }
        }
        merged
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prose, commands) = self.prose_and_commands();
        write!(f, "{prose}{commands}")
    }
}
