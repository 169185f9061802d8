//! Reads YAML within the limits that `docs/reference/limits.md` states.
//!
//! The parser is libyaml's, as in Kubernetes and Ansible. Parsers with budgets of their own follow YAML 1.2, and refuse real
//! manifests such as `[kubectl, apply, -f, -]`. So a text is measured before it is read.

mod expansion;
mod scan;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

/// The keys, values, lists and tables of a file, with its aliases expanded.
const NODES: usize = 1_000_000;
/// The bytes of those keys and values.
const TEXT: usize = 64 << 20;
const DEPTH: usize = 128;
/// The reader would take a byte-order mark for indentation.
const MARK: &str = "\u{feff}";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] yaml_serde::Error),
    #[error("this YAML is nested deeper than the limit of {DEPTH} levels; is it the right file?")]
    TooDeep,
    #[error(
        "with its aliases expanded, this YAML is over the limit of {NODES} keys and values, or of {} MiB of text; split it, or use fewer aliases",
        TEXT >> 20
    )]
    TooLarge,
    #[error("it is over the limit of {} keys and values; name the chart by its archive's URL", 5 * NODES)]
    IndexTooLarge,
}

/// What remains of the limits, for several texts that count as one file.
#[derive(Clone, Copy)]
pub struct Budget {
    nodes: usize,
    text: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            nodes: NODES,
            text: TEXT,
        }
    }
}

/// One document.
pub fn value(text: &str) -> Result<Value, Error> {
    Budget::default().value(text)
}

/// Each document, with its keys in their order and its merge keys applied.
pub fn documents(text: &str, budget: &mut Budget) -> Result<Vec<yaml_serde::Value>, Error> {
    let text = text.trim_start_matches(MARK);
    budget.admit(text.as_bytes())?;
    let read = |document| {
        let mut value = yaml_serde::Value::deserialize(document)?;
        value.apply_merge()?;
        Ok(value)
    };
    yaml_serde::Deserializer::from_str(text).map(read).collect()
}

/// One large document of which `T` keeps little, such as a chart repository's index.
pub fn extract<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let bytes = bytes.strip_prefix(MARK.as_bytes()).unwrap_or(bytes);
    let mut budget = Budget {
        nodes: 5 * NODES,
        text: 4 * TEXT,
    };
    budget.admit(bytes).map_err(|error| match error {
        Error::TooLarge => Error::IndexTooLarge,
        other => other,
    })?;
    Ok(yaml_serde::from_slice(bytes)?)
}

impl Budget {
    pub fn value(&mut self, text: &str) -> Result<Value, Error> {
        let text = text.trim_start_matches(MARK);
        self.admit(text.as_bytes())?;
        Ok(yaml_serde::from_str(text)?)
    }

    /// Takes what the text would become out of the budget. Other errors are left to the reader.
    fn admit(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let mut rest = *self;
        let found = scan::measure(bytes, &mut rest)?;
        match found.has_aliases {
            true => expansion::measure(bytes, found.longest_number, self)?,
            false => *self = rest,
        }
        Ok(())
    }

    /// Takes one node with so many bytes of text.
    fn spend(&mut self, text: usize) -> Result<(), Error> {
        let rest = self.nodes.checked_sub(1).zip(self.text.checked_sub(text));
        (self.nodes, self.text) = rest.ok_or(Error::TooLarge)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_kubernetes_takes_is_read() {
        for (text, expected) in [
            ("# a comment\n", json!(null)),
            ("\u{feff}a: 1\nb: 2", json!({"a": 1, "b": 2})),
            ("a: 1\na: 2", json!({"a": 2})),
            ("9000: x", json!({"9000": "x"})),
            ("[apply, -f, -]", json!(["apply", "-f", "-"])),
            ("a: 'x'# c\nb: [1,\n\t2]", json!({"a": "x", "b": [1, 2]})),
            ("[&a [12e4567], *a]", json!([["12e4567"], ["12e4567"]])),
        ] {
            assert_eq!(value(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn nesting_is_read_up_to_its_limit() {
        let nested = |depth| "{a: ".repeat(depth) + &"}".repeat(depth);
        assert!(value(&nested(DEPTH)).is_ok());
        let marked = format!("\u{feff}\u{feff}a: 1\nb: {}", "[".repeat(200_000));
        for text in [
            marked,
            nested(DEPTH + 1),
            "[".repeat(200_000),
            "- ".repeat(200_000),
        ] {
            assert!(matches!(value(&text), Err(Error::TooDeep)));
        }
    }

    #[test]
    fn texts_share_a_budget_and_aliases_count_against_it() {
        let mut budget = Budget {
            nodes: 20,
            text: 100,
        };
        let text = "[&a [1, 2, 3], *a, *a]";
        assert!(budget.value(text).is_ok());
        assert!(matches!(budget.value(text), Err(Error::TooLarge)));
        let mut budget = Budget {
            nodes: 20,
            text: 25,
        };
        assert!(matches!(
            budget.value("[&a 0123456789, *a, *a]"),
            Err(Error::TooLarge)
        ));
    }

    #[test]
    fn aliases_and_tags_count_for_all_that_they_stand_for() {
        let list = "1,".repeat(20_000);
        for text in [
            format!("&a [{list} *a]"),
            format!("[&a 1.{}, {}]", "0".repeat(1 << 20), "*a,".repeat(100)),
            format!(
                "%TAG !e! !{}\n--- [{}]",
                "a".repeat(1 << 20),
                "!e!a x,".repeat(100)
            ),
            format!("[&a !tag [{list}], {}]", "*a,".repeat(100)),
            format!("[&a [{list}], {}]", "{*a : 1},".repeat(100)),
            format!("[&a 1, &a 2, {} &b [{list}]]", "*a,".repeat(100)),
        ] {
            assert!(matches!(value(&text), Err(Error::TooLarge)));
        }
    }

    #[test]
    fn an_error_quotes_no_line() {
        let error = value("password: hunter2\n  a: [").unwrap_err().to_string();
        assert!(
            error.contains("line 2") && !error.contains("hunter2"),
            "{error}"
        );
    }
}
