//! Turns a call's result into its reply.

use anyhow::Result;
use kbundle_protocol::Call;
use serde_json::Value;

pub fn reply<C: Call>(call: C, work: impl FnOnce(C) -> Result<C::Reply>) -> Result<Value> {
    Ok(serde_json::to_value(work(call)?)?)
}
