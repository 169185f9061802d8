//! Runs the bundle's Helm and kubectl.

use std::{fs, io};

use anyhow::Result;
use kbundle_protocol::{Client, Printed, paths};

use crate::{command, files, programs, store::Store};

pub fn run(store: &Store, call: Client) -> Result<Printed> {
    let mut client = command::new(
        programs::place_of(call.generation)
            .join("bin")
            .join(&call.program),
    );
    // Caches stay out of root's home, and root's plugins and preferences out of this.
    let home = store.root().join("client");
    fs::create_dir_all(&home)?;
    client
        .current_dir(&home)
        .env("HOME", &home)
        .env("KUBECONFIG", paths::ADMIN_KUBECONFIG)
        .args(&call.arguments);
    if let Some(chart) = call.chart {
        store.copy_out(chart, io::sink())?;
        client.arg(store.blob(chart.digest));
    }
    let mut inputs = Vec::new();
    for (flag, text) in &call.inputs {
        let file = files::in_memory(text.expose())?;
        client.arg(flag).arg(files::path_of(&file));
        inputs.push(file);
    }
    let output = files::in_memory("")?;
    let ended = command::writing_to(output.try_clone()?, client, call.limit)?;
    let output = String::from_utf8_lossy(&fs::read(files::path_of(&output))?).into_owned();
    Ok(Printed {
        success: ended.success,
        output: output.into(),
        errors: ended.text.into(),
    })
}
