//! Runs the bundle's Helm and kubectl.

use std::{fs, io, path::Path, process::Command, time::Duration};

use anyhow::Result;
use kbundle_protocol::{Client, Printed, RenderChart, Secret, paths};

use crate::{
    host::{command, files},
    install::programs,
    store::Store,
};

pub fn run(store: &Store, call: Client) -> Result<Printed> {
    let program = programs::place_of(call.generation)
        .join("bin")
        .join(&call.program);
    let mut client = command::new(program);
    client
        .env("KUBECONFIG", paths::ADMIN_KUBECONFIG)
        .args(&call.arguments);
    if let Some(chart) = call.chart {
        store.copy_out(chart, io::sink())?;
        client.arg(store.blob(chart.digest));
    }
    let home = store.root().join("client");
    fs::create_dir_all(&home)?;
    finish(client, &home, &call.inputs, call.limit)
}

/// Runs Helm without a kubeconfig, so that it only renders.
pub fn render(call: RenderChart, chart: &[u8]) -> Result<Printed> {
    let (chart, home) = (files::in_memory(chart)?, tempfile::tempdir_in("/run")?);
    let mut helm = command::new(Path::new(paths::CURRENT).join("bin/helm"));
    helm.args(&call.arguments).arg(files::path_of(&chart));
    let values = call
        .values
        .into_iter()
        .map(|text| ("--values".to_owned(), text));
    finish(
        helm,
        home.path(),
        &Vec::from_iter(values),
        Duration::from_secs(120),
    )
}

fn finish(
    mut client: Command,
    home: &Path,
    inputs: &[(String, Secret)],
    limit: Duration,
) -> Result<Printed> {
    // Caches stay out of root's home, and root's plugins and preferences out of this.
    client.current_dir(home).env("HOME", home);
    let mut open = Vec::new();
    for (flag, text) in inputs {
        let file = files::in_memory(text.expose())?;
        client.arg(flag).arg(files::path_of(&file));
        open.push(file);
    }
    let output = files::in_memory("")?;
    let ended = command::writing_to(output.try_clone()?, client, limit)?;
    let output = String::from_utf8_lossy(&fs::read(files::path_of(&output))?).into_owned();
    Ok(Printed {
        success: ended.success,
        output: output.into(),
        errors: ended.text.into(),
    })
}
