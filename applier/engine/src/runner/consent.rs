//! Asks the operator before a plan interrupts anything.

use kbundle_manifests::Check;
use kbundle_planner::{Problem, plan::summary};

use super::{Report, RunOptions};
use crate::operator::{Error, Operator};

/// Whether the disruptive steps may be taken. Without consent, the run stops only if that `is_needed`.
pub async fn consent(
    report: &Report,
    is_needed: bool,
    operator: &Operator,
    control: RunOptions,
) -> Result<bool, Error> {
    let steps = || report.steps.iter();
    if control.yes || (report.concerns.is_empty() && !steps().any(|it| it.disruptive)) {
        return Ok(true);
    }
    let headed =
        |heading: &str, lines: String| (!lines.is_empty()).then(|| format!("{heading}:{lines}"));
    let reasons = |heading: &str| {
        let disruptions = headed(
            heading,
            summary::changes(steps().filter(|it| it.disruptive)),
        );
        Vec::from_iter(report.concerns.iter().cloned().chain(disruptions)).join("\n")
    };
    let deletions = steps().filter(|it| !it.disruptive && !it.deletes.is_empty());
    let question = format!(
        "{}{}{}\n\n{}{}",
        report.bundles(),
        reasons("These steps interrupt something that works"),
        headed("\nThese delete something", summary::changes(deletions)).unwrap_or_default(),
        summary::totals(&report.steps),
        if is_needed {
            "Go on?"
        } else {
            "Take these too?"
        }
    );
    let remedy = match operator.confirm(question).await {
        Some(true) => return Ok(true),
        _ if !is_needed => return Ok(false),
        Some(false) => {
            let problem = Problem::new(
                Check::Consent,
                "the answer was no",
                "run this again when the time is right",
            );
            return Err(problem.into());
        }
        None => "run this on a terminal, or with --yes",
    };
    let cause = reasons("these steps interrupt something that works");
    Err(Problem::new(Check::Consent, cause, remedy).into())
}
