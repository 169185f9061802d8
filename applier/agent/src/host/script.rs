//! Runs the operator's hooks.

use anyhow::Result;
use kbundle_protocol::{Finished, Script};

use super::{command, files};

pub fn run(call: Script) -> Result<Finished> {
    let text = call.text.expose();
    // Hardened kernels execute no file in memory, so its interpreter is started by hand.
    let first = text.lines().next().and_then(|line| line.strip_prefix("#!"));
    let interpreter = first.unwrap_or("/bin/sh").trim();
    let (program, argument) = interpreter.split_once([' ', '\t']).unzip();
    let file = files::in_memory(text)?;
    let mut script = command::new(program.unwrap_or(interpreter));
    script
        .args(argument.map(str::trim))
        .arg(files::path_of(&file))
        .envs(&call.environment);
    let output = command::within(script, call.limit)?;
    Ok(Finished {
        success: output.success,
        output: output.text.into(),
    })
}
