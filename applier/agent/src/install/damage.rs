//! Hashes what is installed and stored, and replaces what has changed.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kbundle_bundles::{Blob, Digest, InstalledFile};
use kbundle_protocol::{Damage, Generation, Rehash, Repair, paths};

use super::programs;
use crate::{
    host::{command, files, own_program, systemd},
    state::receipt,
    store::Store,
};

/// Each with its program, in the order in which they start.
const SERVICES: [(&str, &str); 2] = [
    ("containerd.service", "bin/containerd"),
    ("kubelet.service", "bin/kubelet"),
];

/// `None` for a file that cannot be read, as on a failing disk.
fn digest_of(path: &Path) -> Option<Digest> {
    Some(Blob::of_reader(File::open(path).ok()?).ok()?.digest)
}

fn is_sound(path: &Path, digest: Digest) -> bool {
    let runs = |found: fs::Metadata| found.permissions().mode() & 0o100 != 0;
    path.metadata().is_ok_and(runs) && digest_of(path) == Some(digest)
}

/// Every place where a file of the generation lies.
fn places(generation: &Generation, plugins: bool) -> Result<Vec<(PathBuf, &InstalledFile)>> {
    let (directory, placed) = (programs::directory(generation), receipt::read()?.paths);
    let copies = generation
        .plugins()
        .filter(|(path, _)| plugins && placed.contains_key(path));
    let originals = generation
        .files
        .iter()
        .map(|file| (directory.join(&file.path), file));
    Ok(originals.chain(copies).collect())
}

pub fn find(store: &Store, call: &Rehash) -> Result<Damage> {
    let mut damage = Damage {
        blobs: call
            .blobs
            .iter()
            .map(|blob| blob.digest)
            .filter(|&digest| store.has_rotted(digest))
            .collect(),
        files: damaged_agent().into_iter().collect(),
        units: Vec::new(),
    };
    let generation = &call.generation;
    if receipt::read()?.generation != Some(generation.id()) {
        return Ok(damage);
    }
    for (path, file) in places(generation, call.plugins)? {
        if !is_sound(&path, file.digest) {
            damage.files.push(path);
        }
    }
    for (unit, program) in SERVICES {
        if let Some(file) = generation.files.iter().find(|file| file.path == program)
            && runs_another(
                unit,
                &programs::directory(generation).join(program),
                file.digest,
            )?
        {
            damage.units.push(unit.to_owned());
        }
    }
    Ok(damage)
}

/// An agent's name holds its hash, so that of another kbundle can be checked too.
fn damaged_agent() -> Option<PathBuf> {
    let path = fs::read_link(paths::AGENT).ok()?;
    let digits = path.file_name()?.to_str()?.strip_prefix("agent-")?;
    (!is_sound(&path, Digest::from_hex(digits).ok()?)).then_some(path)
}

/// Whether the service was started from `path` while that held something else.
fn runs_another(unit: &str, path: &Path, digest: Digest) -> Result<bool> {
    let process = command::run(
        "systemctl",
        &["show", "--value", "--property=MainPID", unit],
    )?;
    let running = PathBuf::from(format!("/proc/{}/exe", process.trim()));
    let started_here = fs::read_link(&running).is_ok_and(|found| {
        path.as_os_str() == found.to_string_lossy().trim_end_matches(" (deleted)")
    });
    Ok(started_here && digest_of(&running).is_some_and(|found| found != digest))
}

/// Replaces damaged programs. Each file is renamed into place, so a program that runs is not disturbed.
pub fn repair(store: &Store, agent: Digest, call: &Repair) -> Result<()> {
    let Damage {
        files: damaged,
        units,
        ..
    } = &call.damage;
    for (path, file) in places(&call.generation, true)? {
        if damaged.contains(&path) {
            programs::copy_out(store, file, &path)
                .with_context(|| format!("replacing {}", path.display()))?;
        }
    }
    // Another kbundle's agent gives way to this one when the programs are installed.
    let own = programs::agent_path(agent);
    if damaged.contains(&own) {
        files::write_from(&own, own_program::open()?, 0o755)?;
    }
    if !damaged.is_empty() {
        files::relabel(damaged.iter().map(|path| &**path))?;
    }
    units.iter().try_for_each(|unit| systemd::restart(unit))
}
