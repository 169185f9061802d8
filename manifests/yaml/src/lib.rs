//! Reads YAML within the limits that `docs/reference/limits.md` states.
//!
//! The parser is generic code, so it has this crate to be optimised in. Unoptimised, it outgrows a thread's stack.

use std::{cell::Cell, rc::Rc};

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{
    DuplicateKeyPolicy, ExternalMessageSource, NonFiniteFloatPolicy, Options, UserMessageFormatter,
    budget::BudgetBreach, granit_parser::ErrorKind,
};

/// The keys, values, lists and tables of a YAML file, with its aliases expanded.
const NODES: usize = 1_000_000;
/// The bytes of those keys and values.
const TEXT: usize = 64 << 20;
const DEPTH: usize = 128;
/// What aliases may repeat, in nodes for each byte of the document.
const REPEATS: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("this YAML is nested deeper than the limit of {DEPTH} levels; is it the right file?")]
    TooDeep,
    #[error(
        "this YAML's aliases repeat more than the limit of {REPEATS} values for each of its bytes; use fewer aliases"
    )]
    TooRepetitive,
    #[error(
        "this YAML is over the limit of {NODES} keys and values, or of {} MiB of text, with its aliases expanded; split it",
        TEXT >> 20
    )]
    TooLarge,
}

/// What remains of the limits, for several texts that count as one file.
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

/// Each document that holds anything, with its keys in their order.
pub fn documents(text: &str, budget: &mut Budget) -> Result<Vec<yaml_serde::Value>, Error> {
    budget.spend(text, |options| {
        serde_saphyr::from_str_multiple_with_options(text, options)
    })
}

/// One document of which `T` keeps little, such as a chart repository's index. Its own size bounds its nodes.
pub fn extract<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let budget = Budget {
        nodes: bytes.len() + NODES,
        text: bytes.len() + TEXT,
    };
    let mut options = budget.options(NODES);
    // To let the last one win, the parser would hold the whole document.
    options.duplicate_keys = DuplicateKeyPolicy::FirstWins;
    Ok(serde_saphyr::from_slice_with_options(bytes, options)?)
}

impl Budget {
    pub fn value(&mut self, text: &str) -> Result<Value, Error> {
        self.spend(text, |options| {
            serde_saphyr::from_str_with_options(text, options)
        })
    }

    fn spend<T>(
        &mut self,
        text: &str,
        read: impl FnOnce(Options) -> Result<T, serde_saphyr::Error>,
    ) -> Result<T, Error> {
        let spent = Rc::new(Cell::new((0, 0)));
        let noted = spent.clone();
        let options = self
            .options(text.len() * REPEATS)
            .with_budget_report(move |it| noted.set((it.nodes, it.total_scalar_bytes)));
        let result = read(options);
        let (nodes, text) = spent.get();
        self.nodes = self.nodes.saturating_sub(nodes);
        self.text = self.text.saturating_sub(text);
        Ok(result?)
    }

    /// Where YAML leaves a choice, these follow libyaml, as Kubernetes and Ansible do.
    fn options(&self, repeats: usize) -> Options {
        serde_saphyr::options! {
            budget: serde_saphyr::budget! {
                max_nodes: self.nodes,
                max_total_scalar_bytes: self.text,
                max_depth: DEPTH,
                // The limits above bound these.
                max_events: usize::MAX,
                max_aliases: usize::MAX,
                max_anchors: usize::MAX,
                max_merge_keys: usize::MAX,
                enforce_alias_anchor_ratio: false,
            },
            alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: repeats },
            duplicate_keys: DuplicateKeyPolicy::LastWins,
            strict_booleans: true,
            leading_zero_numbers_as_strings: true,
            allow_numeric_underscores: false,
            null_as_string: true,
            non_finite_float_policy: NonFiniteFloatPolicy::AsString,
            bom_inside_document_as_content: true,
            block_scalar_indent_at_least_one: true,
            // The lines around an error may hold a secret.
            with_snippet: false,
        }
    }
}

impl From<serde_saphyr::Error> for Error {
    fn from(error: serde_saphyr::Error) -> Self {
        use serde_saphyr::Error::*;
        match error {
            AliasError { error, .. } => (*error).into(),
            AliasReplayLimitExceeded { .. } | AliasReplayStackDepthExceeded { .. } => {
                Self::TooRepetitive
            }
            Budget {
                breach: BudgetBreach::Depth { .. },
                ..
            } => Self::TooDeep,
            Budget { .. } => Self::TooLarge,
            ExternalMessage { source, .. } if matches!(&*source, ExternalMessageSource::Parser(it) if matches!(it.kind(), ErrorKind::RecursionLimitExceeded)) => {
                Self::TooDeep
            }
            other => Self::Invalid(other.render_with_formatter(&UserMessageFormatter)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_kubernetes_takes_is_read() {
        for (text, expected) in [
            ("", json!(null)),
            ("# a comment\n", json!(null)),
            ("a: 1\na: 2", json!({"a": 2})),
            (
                "9000: x\ntrue: y\nnull: z",
                json!({"9000": "x", "true": "y", "null": "z"}),
            ),
            (
                "a: [yes, 0755, 1_0, 1e999, =]",
                json!({"a": ["yes", "0755", "1_0", ".inf", "="]}),
            ),
            (
                "a: &a {b: 1}\nc: {<<: *a, d: 2}",
                json!({"a": {"b": 1}, "c": {"b": 1, "d": 2}}),
            ),
            ("a: [\n1,\n]\nb: \"c\nd\"", json!({"a": [1], "b": "c d"})),
            ("{\n\t\"a\": \"\\/\"\n}", json!({"a": "/"})),
            (
                "a:\t1\nb: |\n  c\n  \td\n",
                json!({"a": 1, "b": "c\n\td\n"}),
            ),
        ] {
            assert_eq!(value(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn nesting_is_read_up_to_its_limit() {
        let nested = |depth| "{a: ".repeat(depth) + &"}".repeat(depth);
        assert!(value(&nested(DEPTH)).is_ok());
        for text in [nested(DEPTH + 1), "[".repeat(200_000), "- ".repeat(200_000)] {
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
    fn an_error_quotes_no_line() {
        let error = value("password: hunter2\n  a: [").unwrap_err().to_string();
        assert!(
            error.contains("line 2") && !error.contains("hunter2"),
            "{error}"
        );
    }
}
