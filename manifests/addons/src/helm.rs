//! Renders a chart with the real Helm.

use std::{
    fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::Addon;
use semver::Version;

use crate::{Document, built_in, documents};

/// Helm's arguments, up to the chart and its values. Hooks are rendered; tests are not, since no installation runs them.
pub fn template_arguments(addon: &Addon, kubernetes: &Version, all: &[Addon]) -> Vec<String> {
    let version = kubernetes.to_string();
    let arguments = [
        "template",
        &addon.name,
        "--namespace",
        addon.namespace(),
        "--kube-version",
        &version,
        "--include-crds",
        "--skip-tests",
    ];
    let earlier = all
        .iter()
        .take_while(|other| other.name != addon.name)
        .flat_map(|other| &other.apis);
    arguments
        .map(str::to_owned)
        .into_iter()
        .chain(
            built_in::apis(kubernetes.minor)
                .chain(earlier.cloned())
                .map(|api| api_argument(&api)),
        )
        .collect()
}

pub fn api_argument(api: &str) -> String {
    format!("--api-versions={api}")
}

/// Some hooks exist only in an upgrade. Such a rendering may fail without a cluster, and then has nothing to add.
pub fn as_upgrade(arguments: &[String]) -> Vec<String> {
    [arguments, &["--is-upgrade".to_owned()]].concat()
}

/// All that an installation and an upgrade would make.
pub fn render_both(
    helm: &Path,
    arguments: &[String],
    chart: &Path,
    values: &[String],
) -> Result<Vec<Document>> {
    let read = |arguments: &[String]| documents(&render(helm, arguments, chart, values)?);
    let (all, upgrade) = rayon::join(|| read(arguments), || read(&as_upgrade(arguments)));
    let mut all = all?;
    all.extend(upgrade.unwrap_or_default());
    Ok(all)
}

/// Runs `helm` on this machine. Only the last of the `values` stays off the disk, so secrets belong there.
fn render(helm: &Path, arguments: &[String], chart: &Path, values: &[String]) -> Result<String> {
    let home = tempfile::tempdir()?;
    let mut command = Command::new(helm);
    command
        .args(arguments)
        .arg(chart)
        .env_clear()
        .env("HOME", home.path())
        .current_dir(home.path());
    let (last, others) = values
        .split_last()
        .map_or(("", values), |(last, others)| (last, others));
    for (place, text) in others.iter().enumerate() {
        let name = format!("values-{}.yaml", place + 1);
        fs::write(home.path().join(&name), text)?;
        command.args(["--values", &name]);
    }
    command
        .args(["--values", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .with_context(|| format!("can't run {}", helm.display()))?;
    // Helm reads its values before it writes much. If it gives up sooner, its complaint says why.
    let fed = child
        .stdin
        .take()
        .map_or(Ok(()), |mut input| input.write_all(last.as_bytes()));
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "Helm can't render it: {}",
        complaint(&String::from_utf8_lossy(&output.stderr))
    );
    fed.context("giving Helm the values")?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Without advice about flags that kbundle does not have.
pub fn complaint(printed: &str) -> String {
    let lines = printed
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("Use --debug"));
    Vec::from_iter(lines.map(|line| line.trim_start_matches("Error: "))).join("\n")
}
