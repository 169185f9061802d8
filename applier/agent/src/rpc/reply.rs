//! Turns a call's result into its reply.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use kbundle_protocol::{
    Call,
    frame::{self, Keys},
};
use serde_json::Value;

/// Those of the one connection that an agent serves.
pub static KEYS: OnceLock<Keys> = OnceLock::new();

pub fn reply<C: Call>(call: C, work: impl FnOnce(C) -> Result<C::Reply>) -> Result<Value> {
    let keys = KEYS
        .get()
        .context("a call came before the connection's keys")?;
    Ok(frame::encode_reply(keys, work(call)?)?)
}
