//! Finds passwords, asking for each at most once.

use std::collections::HashMap;

use kbundle_manifests::{Source, inventory::Password};
use kbundle_protocol::Secret;
use tokio::sync::Mutex;

use super::denial::Refusal;
use crate::operator::Operator;

pub struct Passwords {
    operator: Operator,
    /// Locked while a person types, so that one question is open at a time.
    typed: Mutex<HashMap<String, Option<Secret>>>,
}

impl Passwords {
    pub fn new(operator: Operator) -> Self {
        Self {
            operator,
            typed: Mutex::default(),
        }
    }

    /// Reads a password, or asks for it once. `remedy` says what to do when there is no source and nobody to ask.
    pub async fn get(
        &self,
        what: &str,
        source: Option<&Password>,
        remedy: &str,
    ) -> Result<Secret, Refusal> {
        let text = match source {
            Some(Password::Env(variable)) => std::env::var(variable).map_err(|_| {
                Refusal::new(
                    format!("the {what} should be in ${variable}, which is not set"),
                    "set it",
                )
            })?,
            Some(Password::File(path)) => match Source::read(path) {
                Ok(file) => file.text().lines().next().unwrap_or_default().to_owned(),
                Err(error) => {
                    return Err(Refusal::new(
                        error,
                        format!("put the {what} on that file's first line"),
                    ));
                }
            },
            Some(Password::Prompt) | None => {
                let mut typed = self.typed.lock().await;
                if !typed.contains_key(what) {
                    typed.insert(what.to_owned(), self.operator.ask_secret(what).await);
                }
                let missing = || {
                    Refusal::new(
                        format!(
                            "the host asks for a secret ({what}), and there is no terminal to type it on"
                        ),
                        remedy,
                    )
                };
                return typed[what].clone().ok_or_else(missing);
            }
        };
        if text.contains(['\n', '\r']) {
            return Err(Refusal::new(
                format!("the {what} holds a line break"),
                "remove it",
            ));
        }
        Ok(text.into())
    }
}
