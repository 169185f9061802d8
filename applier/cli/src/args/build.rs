//! What the commands of the connected side share: the manifest with its lock, the network,
//! and the output.

use std::{
    num::NonZeroU64,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use kbundle_builder::{Builder, Built, Network, Pins, Rebuilt, Stale, UnknownName, review};
use kbundle_bundles::{Bundle, Lock, Output};
use kbundle_manifests::{Manifest, Source, lock_path, lock_text, parse_lock};
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    output::{
        build_progress::size,
        destination::{Destination, is_stdout},
        ui::Ui,
    },
};

#[derive(clap::Args)]
pub struct ManifestArgs {
    /// The manifest; its lock lies beside it
    #[arg(short, long, default_value = "kbundle.toml")]
    file: PathBuf,
}

/// A manifest, and its lock as it is on disk.
pub struct Project {
    pub manifest: Manifest,
    pub lock_path: PathBuf,
    pub lock: Option<Lock>,
}

impl ManifestArgs {
    pub fn read(&self) -> Result<Project> {
        let manifest = Manifest::read(&self.file).map_err(Failure::misuse)?;
        let lock_path = lock_path(&self.file);
        let lock = lock_path
            .exists()
            .then(|| read_lock(&lock_path))
            .transpose()?;
        Ok(Project {
            manifest,
            lock_path,
            lock,
        })
    }
}

pub fn read_lock(path: &Path) -> Result<Lock> {
    let source = Source::read(path).map_err(Failure::misuse)?;
    parse_lock(&source).map_err(|error| {
        Failure::refused(anyhow!("{error}\nThis is not a lock as `kbundle lock` writes it; restore it, or delete it to pin afresh"))
    })
}

impl Project {
    /// Brings the lock up to date, on disk too. `fallback` gives pins if there is no lock yet.
    pub fn resolve(&self, builder: &Builder, pins: &Pins, fallback: Option<&Lock>) -> Result<Lock> {
        let path = self.lock_path.display();
        if *pins == Pins::Frozen && self.lock.is_none() {
            return Err(Failure::refused(anyhow!(
                "{path} does not exist; run `kbundle lock`"
            )));
        }
        let resolved = builder.resolve(&self.manifest, self.lock.as_ref().or(fallback), pins);
        let lock = resolved.map_err(|error| match error {
            _ if error.is::<Stale>() || (error.is::<Rebuilt>() && *pins == Pins::Frozen) => {
                Failure::refused(error)
            }
            _ if error.is::<UnknownName>() => Failure::misuse(error),
            _ => error.into(),
        })?;
        if self.lock.as_ref() != Some(&lock) {
            Output::replace(&self.lock_path, lock_text(&lock)?.as_bytes())
                .with_context(|| format!("can't write {path}"))?;
        }
        Ok(lock)
    }

    pub fn changes(&self, new: &Lock) -> Vec<review::Change> {
        self.lock
            .as_ref()
            .map(|old| review::diff(old, new))
            .unwrap_or_default()
    }

    /// What happened to the lock, for people.
    pub fn describe(&self, new: &Lock) -> String {
        let path = self.lock_path.display();
        let changes: String = self
            .changes(new)
            .iter()
            .map(|it| format!("\n  {it}"))
            .collect();
        match &self.lock {
            Some(old) if old == new => format!("{path} is up to date"),
            Some(_) => format!("Updated {path}{changes}"),
            None => format!(
                "Wrote {path}: Kubernetes {}, {} artifacts",
                new.kubernetes,
                new.artifacts().count()
            ),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkArgs {
    /// Fetch from TO instead of FROM, a URL prefix or a registry; repeatable
    #[arg(
        long,
        value_name = "FROM=TO",
        env = "KBUNDLE_MIRROR",
        hide_env_values = true,
        value_delimiter = ','
    )]
    mirror: Vec<String>,
    #[command(flatten)]
    authorities: Authorities,
    /// Use only the store and local files
    #[arg(long)]
    offline: bool,
}

#[derive(clap::Args)]
pub struct Authorities {
    /// Also trust the certificate authorities in this PEM file; repeatable
    #[arg(long, value_name = "FILE", env = "KBUNDLE_CA_FILE")]
    pub ca_file: Vec<PathBuf>,
}

impl NetworkArgs {
    pub fn connect<'a>(&self, ui: &'a Ui) -> Result<Network<'a>> {
        // Parsed here, because clap would repeat a rule that holds a password.
        let rules = self
            .mirror
            .iter()
            .map(|rule| rule.trim())
            .filter(|rule| !rule.is_empty());
        let mirrors = rules.enumerate().map(|(position, rule)| {
            rule.parse().map_err(|problem| {
                Failure::misuse(anyhow!("--mirror number {}: {problem}", position + 1))
            })
        });
        let mirrors = mirrors.collect::<Result<_>>()?;
        match self.offline {
            true => Ok(Network::offline(ui)),
            false => Network::new(mirrors, &self.authorities.ca_file, ui).map_err(Failure::misuse),
        }
    }
}

#[derive(clap::Args)]
pub struct SplitArgs {
    /// Write OUT.kb.001, .002… of this size, such as 4GB or 700MiB
    #[arg(long, value_name = "SIZE", value_parser = part_size)]
    pub split: Option<NonZeroU64>,
}

impl SplitArgs {
    /// Where the bundle, or its parts, can go.
    pub fn destination(&self, output: &Path, ui: &Ui) -> Result<Destination> {
        if self.split.is_some() && is_stdout(output) {
            return Err(Failure::misuse(anyhow!(
                "standard output cannot carry several parts; leave out --split, or name a file"
            )));
        }
        Destination::of_binary(output, ui)
    }
}

fn part_size(text: &str) -> std::result::Result<NonZeroU64, &'static str> {
    let size: bytesize::ByteSize = text
        .parse()
        .map_err(|_| "expected a size such as 4GB or 700MiB")?;
    NonZeroU64::new(size.0)
        .filter(|size| size.get() >= 1000)
        .ok_or("too small; give a unit, as in 4GB")
}

/// Refuses to write over a bundle that the new one can't replace.
pub fn protect(input: &Bundle, output: &Path) -> Result {
    protect_files(input.files().chain([input.path()]), output)
}

pub fn protect_files<'a>(inputs: impl Iterator<Item = &'a Path>, output: &Path) -> Result {
    let place = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };

    let mut places = inputs
        .flat_map(|path| [place(path), path.canonicalize().ok()])
        .flatten();
    if places.any(|input| Some(input) == place(output)) {
        return Err(Failure::misuse(anyhow!(
            "{} is an input; choose another output",
            output.display()
        )));
    }
    Ok(())
}

pub fn report_built(
    ui: &Ui,
    lock: &Lock,
    destination: Destination,
    Built { id, written }: &Built,
) -> Result {
    let output = destination.path();
    let files = Vec::from_iter(written.files.iter().map(|path| path.display().to_string()));
    if written.files != [output] && output.exists() {
        ui.warn(format!(
            "{} is from an earlier build; use the parts",
            output.display()
        ));
    }
    let first_part = output.with_added_extension("001");
    if written.files == [output] && first_part.exists() {
        ui.warn(format!(
            "{} is from an earlier build; delete its parts",
            first_part.display()
        ));
    }
    let shown = match files.as_slice() {
        [first, .., last] => format!("{first} to {last}"),
        _ if written.files == [output] => destination.name(),
        _ => files.concat(),
    };
    let whole = written.whole;
    destination.deliver(
        ui,
        "built",
        &json!({
            "name": lock.name, "version": lock.version, "id": id,
            "files": files, "size": whole.size, "sha256": whole.digest.hex(),
        }),
        format!(
            "Wrote {shown} ({})\nID      {id}\nSHA-256 {}",
            size(whole.size),
            whole.digest.hex()
        ),
    )
}
