//! Changes to configuration, as lines for a plan. Secrets are taken out first.

use std::path::Path;

use kbundle_protocol::{Content, Difference, Drift, Part, PartKind};
use serde_json::Value;
use similar::TextDiff;

use crate::secrets::{Format, Scrubber};

fn lines(format: Format, old: &str, new: &str) -> Vec<String> {
    let mut scrubber = Scrubber::default();
    let drafts = [old, new].map(|text| scrubber.document(format, text.to_owned()));
    let [old, new] = drafts.map(|draft| scrubber.finish(&draft));
    let diff = TextDiff::from_lines(&old, &new)
        .unified_diff()
        .context_radius(1)
        .missing_newline_hint(false)
        .to_string();
    diff.lines()
        .filter(|line| !line.starts_with("@@"))
        .map(|line| format!("  {line}"))
        .collect()
}

pub fn of_texts(old: &str, new: &str) -> Vec<String> {
    lines(Format::Text, old, new)
}

pub fn of_documents(old: &Value, new: &Value) -> Vec<String> {
    lines(Format::Yaml, &old.to_string(), &new.to_string())
}

/// What happens to each file of a part, and to its service.
pub fn of_part(part: &Part, drift: &Drift) -> Vec<String> {
    let format = |path: &Path, text: &str| match path.extension() {
        Some(ending) if ending == "toml" => Format::Toml,
        _ if text.starts_with('{') => Format::Json,
        _ => Format::Text,
    };
    let mut details = Vec::new();
    for difference in &drift.differences {
        details.push(difference.to_string());
        let file = part
            .files
            .iter()
            .find(|file| *difference == Difference::Change(file.path.clone()));
        // A mounted file, or one that is not kbundle's, may hold secrets in any form.
        if let Some(file) = file.filter(|file| {
            part.kind != PartKind::MountedFiles && !drift.foreign.contains(&file.path)
        }) && let (Content::Text { text, .. }, Some(old)) =
            (&file.content, drift.texts.get(&file.path))
        {
            details.extend(lines(
                format(&file.path, text.expose()),
                old.expose(),
                text.expose(),
            ));
        }
    }
    let restart = part
        .service
        .as_ref()
        .filter(|_| drift.restarts)
        .map(|service| Difference::Restart(service.unit.clone()));
    details.extend(
        restart
            .filter(|restart| !drift.differences.contains(restart))
            .map(|it| it.to_string()),
    );
    details
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_diff_shows_settings_and_no_password() {
        let lines = super::lines(
            super::Format::Toml,
            "limit = 1\npassword = 'first-secret'",
            "limit = 2\npassword = 'other-secret'",
        )
        .join("\n");
        assert!(
            lines.contains("-limit = 1") && lines.contains("+limit = 2"),
            "{lines}"
        );
        assert!(!lines.contains("-secret"), "{lines}");
    }
}
