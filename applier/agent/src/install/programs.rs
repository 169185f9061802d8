//! Installs the bundle's programs as a generation, and the agent itself.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Digest, InstalledFile};
use kbundle_protocol::{Generation, Install, Receipt, paths};

use crate::{
    host::{command, files, own_program},
    state::receipt,
    store::Store,
};

pub fn place_of(generation: Digest) -> PathBuf {
    Path::new(paths::PROGRAMS)
        .join("generations")
        .join(generation.short())
}

pub fn directory(generation: &Generation) -> PathBuf {
    place_of(generation.id())
}

pub fn agent_path(agent: Digest) -> PathBuf {
    Path::new(paths::AGENTS).join(format!("agent-{}", agent.hex()))
}

fn points_to(link: impl AsRef<Path>, target: &Path) -> bool {
    fs::read_link(link).is_ok_and(|found| found == target)
}

fn in_place(directory: &Path, file: &InstalledFile) -> bool {
    directory
        .join(&file.path)
        .metadata()
        .is_ok_and(|found| found.len() == file.size)
}

pub fn installed(receipt: &Receipt, agent: Digest, generation: &Generation) -> bool {
    let directory = directory(generation);
    receipt.generation == Some(generation.id())
        && points_to(paths::AGENT, &agent_path(agent))
        && Path::new(paths::AGENT).exists()
        && points_to(paths::CURRENT, &directory)
        && is_staged(generation)
        && generation
            .links()
            .all(|(link, target)| points_to(link, &target))
        && generation.plugins().all(|(path, _)| path.exists())
}

pub fn is_staged(generation: &Generation) -> bool {
    let directory = directory(generation);
    generation
        .files
        .iter()
        .all(|file| in_place(&directory, file))
}

/// The files that the bundle in use does not have with this content.
pub fn differing(store: &Store, receipt: &Receipt, generation: &Generation) -> Result<Vec<String>> {
    if receipt.generation == Some(generation.id()) {
        return Ok(Vec::new());
    }
    let share = receipt
        .bundle
        .map(|bundle| store.share(bundle))
        .transpose()?
        .flatten();
    let in_use = share.map(|share| share.blobs).unwrap_or_default();
    let new = generation
        .files
        .iter()
        .filter(|file| !in_use.contains(&file.digest));
    Ok(new.map(|file| file.path.clone()).collect())
}

pub fn stage(store: &Store, generation: &Generation) -> Result<()> {
    let directory = directory(generation);
    for file in generation
        .files
        .iter()
        .filter(|file| !in_place(&directory, file))
    {
        let path = directory.join(&file.path);
        copy_out(store, file, &path).with_context(|| format!("installing {}", path.display()))?;
    }
    files::relabel([&*directory])
}

/// An argument with which a program starts, and ends at once.
fn harmless_argument(path: &str) -> Option<&'static str> {
    Some(match path {
        "bin/containerd" | "bin/ctr" | "bin/crictl" | "bin/kubelet" | "bin/runc" => "--version",
        "bin/containerd-shim-runc-v2" => "-v",
        "bin/helm" | "bin/kubeadm" | "bin/kubectl" => "--help",
        "cni/bridge" | "cni/host-local" | "cni/loopback" | "cni/portmap" => "--version",
        _ => return None,
    })
}

/// The agent comes first on a member, since the steps before the switch rely on its services.
pub fn try_out(agent: Digest, generation: &Generation) -> Result<()> {
    for file in &generation.files {
        if let Some(argument) = harmless_argument(&file.path) {
            let mut program = command::new(directory(generation).join(&file.path));
            program.arg(argument);
            let name = files::name_of(Path::new(&file.path));
            command::within(program, Duration::from_secs(120))
                .and_then(|output| output.checked(&format!("{name} {argument}")))
                .with_context(|| format!("the bundle's {name} does not run on this host"))?;
        }
    }
    install_agent(agent)
}

pub fn install(store: &Store, agent: Digest, call: &Install) -> Result<()> {
    let missing = store.missing(&call.blobs).len();
    ensure!(
        missing == 0,
        "the host's store lacks {missing} of its files, so nothing was installed"
    );
    let generation = &call.generation;
    let directory = directory(generation);
    stage(store, generation)?;
    install_agent(agent)?;

    let receipt = receipt::read()?;
    let is_new = receipt.generation != Some(generation.id());
    let links: Vec<_> = generation.links().collect();
    let plugins: Vec<_> = generation
        .plugins()
        .filter(|(path, _)| !path.exists() || (is_new && receipt.paths.contains_key(path)))
        .collect();
    let outside = || {
        links
            .iter()
            .map(|(path, _)| &**path)
            .chain(plugins.iter().map(|(path, _)| &**path))
    };
    receipt::claim(outside())?;
    for (path, file) in &plugins {
        files::write_from(path, File::open(directory.join(&file.path))?, 0o755)?;
    }
    files::link(Path::new(paths::CURRENT), &directory)?;
    links
        .iter()
        .try_for_each(|(link, target)| files::link(link, target))?;
    files::relabel(outside().chain([Path::new(paths::PROGRAMS)]))?;

    receipt::update(|receipt| {
        receipt.generation = Some(generation.id());
        let former = receipt.bundle.replace(call.bundle);
        receipt.earlier.splice(..0, former);
        receipt.earlier.retain(|&earlier| earlier != call.bundle);
        Ok(())
    })
}

pub fn copy_out(store: &Store, file: &InstalledFile, path: &Path) -> Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    let unchecked = directory.join(".unchecked");
    let copy = File::options()
        .create(true)
        .write(true)
        .truncate(true)
        .mode(0o755)
        .open(&unchecked)?;
    store.copy_out(file.blob(), &copy)?;
    copy.sync_all()?;
    fs::rename(unchecked, path)?;
    Ok(files::sync(directory)?)
}

pub fn install_agent(agent: Digest) -> Result<()> {
    let path = agent_path(agent);
    if !path.exists() {
        files::write_from(&path, own_program::open()?, 0o755)?;
    }
    if !points_to(paths::AGENT, &path) {
        files::relabel([Path::new(paths::AGENTS)])?;
        files::link(Path::new(paths::AGENT), &path)?;
    }
    let others = files::entries(Path::new(paths::AGENTS)).into_iter();
    others
        .filter(|other| *other != path && is_an_agent(files::final_name(other)))
        .try_for_each(|other| files::remove(&other))
}

pub fn is_an_agent(name: &str) -> bool {
    name.strip_prefix("agent-")
        .is_some_and(|digits| Digest::from_hex(digits).is_ok())
}
