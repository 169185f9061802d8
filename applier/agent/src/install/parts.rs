//! Compares a host with the parts it should have, and makes it so.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt};

use anyhow::{Result, bail, ensure};
use kbundle_bundles::Digest;
use kbundle_protocol::{Content, Difference, Drift, HostFile, Part, PartKind, Receipt, Run, paths};

use super::programs;
use crate::{
    host::{
        files, logs,
        systemd::{self, UnitState},
    },
    reconcile,
    state::receipt,
};

fn holds(receipt: &Receipt, file: &HostFile) -> bool {
    let path = &file.path;
    let read = |mode: u32| {
        let found = path.symlink_metadata().ok();
        found
            .filter(|it| it.is_file() && it.mode() & 0o7777 == mode)
            .and_then(|_| fs::read(path).ok())
    };
    match &file.content {
        Content::Text { text, mode } => read(*mode).as_deref() == Some(text.expose().as_bytes()),
        Content::Hashed { digest, mode } => read(*mode).map(Digest::of) == Some(*digest),
        Content::Edited(text) => {
            receipt.edited.contains(path)
                && fs::read(path).is_ok_and(|found| found == text.expose().as_bytes())
        }
        Content::Link(target) => fs::read_link(path).is_ok_and(|found| found == *target),
        Content::Absent => !receipt.paths.contains_key(path),
    }
}

/// The parts that differ.
pub fn drift(receipt: &Receipt, parts: &[Part]) -> Result<BTreeMap<PartKind, Drift>> {
    let units: Vec<_> = parts
        .iter()
        .filter_map(|part| Some(&*part.service.as_ref()?.unit))
        .collect();
    let states: BTreeMap<_, _> = units
        .iter()
        .copied()
        .zip(systemd::states(&units)?)
        .collect();
    let mut differing = BTreeMap::new();
    let mut kernel = None;
    for part in parts {
        let state = part
            .service
            .as_ref()
            .and_then(|service| states.get(&*service.unit));
        let mut drift = compare(receipt, part, state.copied().unwrap_or_default())?;
        if drift.differences.is_empty()
            && part
                .service
                .as_ref()
                .is_some_and(|service| service.run == Run::Upkeep)
        {
            if kernel.is_none() {
                kernel = Some(reconcile::differences()?);
            }
            drift.differences = kernel
                .iter()
                .flatten()
                .cloned()
                .map(Difference::Kernel)
                .collect();
        }
        if !drift.differences.is_empty() {
            differing.insert(part.kind, drift);
        }
    }
    Ok(differing)
}

/// Whether the host's own services start at boot is the site's business.
fn is_ours_to_enable(part: &Part) -> bool {
    part.kind != PartKind::RegistryPath
        && part.service.as_ref().is_some_and(|it| it.run != Run::Sites)
}

fn compare(receipt: &Receipt, part: &Part, state: UnitState) -> Result<Drift> {
    let mut drift = Drift::default();
    for file in part.files.iter().filter(|file| !holds(receipt, file)) {
        let occupied = files::occupied(&file.path);
        let change = match file.content {
            Content::Absent => Difference::Remove,
            _ if occupied => Difference::Change,
            _ => Difference::Create,
        };
        drift.differences.push(change(file.path.clone()));
        if let (Content::Text { .. }, Ok(text)) = (&file.content, fs::read_to_string(&file.path)) {
            drift.texts.insert(file.path.clone(), text.into());
        }
        if occupied
            && !receipt.paths.contains_key(&file.path)
            && !matches!(file.content, Content::Edited(_))
        {
            drift.foreign.push(file.path.clone());
        }
    }
    let Some(service) = &part.service else {
        return Ok(drift);
    };
    let unit = &service.unit;
    // The files may be right while the service has yet to read them: a run was cut off in between.
    if drift.differences.is_empty() && !receipt.has_loaded(part) {
        drift.differences.push(Difference::Restart(unit.clone()));
    }
    drift.restarts = state.active && !drift.differences.is_empty();
    if drift.differences.is_empty() {
        if !state.enabled && is_ours_to_enable(part) {
            drift.differences.push(Difference::Enable(unit.clone()));
        } else if receipt.must_run(service) && !state.active {
            drift.differences.push(Difference::Start(unit.clone()));
        }
    }
    Ok(drift)
}

pub fn place(wanted: &[HostFile]) -> Result<()> {
    let receipt = receipt::read()?;
    let differing: Vec<_> = wanted
        .iter()
        .filter(|file| !holds(&receipt, file))
        .collect();
    if differing.is_empty() {
        return Ok(());
    }
    let written = || {
        differing
            .iter()
            .filter(|file| !matches!(file.content, Content::Absent | Content::Edited(_)))
            .map(|file| &*file.path)
    };
    receipt::claim(written())?;
    for HostFile { path, content } in differing.iter().copied() {
        match content {
            Content::Text { text, mode } => files::write(path, text.expose().as_bytes(), *mode)?,
            Content::Edited(text) => receipt::edit(path, text.expose())?,
            Content::Link(target) => files::link(path, target)?,
            Content::Absent => receipt::release(path)?,
            Content::Hashed { .. } => bail!("{} came without its text", path.display()),
        }
    }
    files::relabel(differing.iter().map(|file| &*file.path))
}

pub fn outdate(parts: &[PartKind]) -> Result<()> {
    receipt::update(|receipt| {
        receipt.parts.retain(|name, _| !parts.contains(name));
        Ok(())
    })
}

pub fn configure(agent: Digest, part: &Part) -> Result<()> {
    let Some(service) = &part.service else {
        let receipt = receipt::read()?;
        let is_unread =
            |file: &HostFile| file.path.starts_with("/etc/systemd") && !holds(&receipt, file);
        // On a host that has yet to join, the units' own steps have systemd read them.
        let rereads = receipt.membership.is_some() && part.files.iter().any(is_unread);
        place(&part.files)?;
        return if rereads { systemd::reread() } else { Ok(()) };
    };
    let unit = &service.unit;
    let receipt = receipt::read()?;
    let changed = !receipt.has_loaded(part) || !part.files.iter().all(|file| holds(&receipt, file));
    if changed {
        let _turn = reconcile::take_turn()?;
        outdate(std::slice::from_ref(&part.kind))?;
        place(&part.files)?;
    }
    let touches = |directory| {
        changed
            && part
                .files
                .iter()
                .any(|file| file.path.starts_with(directory))
    };
    let state = systemd::state(unit)?;
    if (!state.enabled && is_ours_to_enable(part)) || touches("/etc/systemd") {
        systemd::enable(unit)?;
        // A boot reads every unit anyway, and so does kubeadm before it starts the kubelet.
        let is_for_kubeadm = service.run == Run::OnceJoined && receipt.membership.is_none();
        if service.run != Run::AtBoot && (state.active || !is_for_kubeadm) {
            systemd::reread()?;
        }
    }
    if touches(paths::NETWORK_MANAGER_CONFIG) {
        systemd::reload("NetworkManager.service")?;
    }
    let restart = match state.active {
        true if changed => service.run != Run::AtBoot,
        true => service.run == Run::Upkeep && !reconcile::differences()?.is_empty(),
        false => receipt.must_run(service),
    };
    if restart
        && (service.run == Run::Upkeep
            || matches!(part.kind, PartKind::Registry | PartKind::Maintenance))
    {
        // An earlier release's agent would not know these files, or this service.
        programs::install_agent(agent)?;
    }
    if restart && service.run == Run::Sites {
        systemd::refresh(unit)?;
    } else if restart {
        systemd::restart(unit)?;
    }
    if restart && service.run == Run::Upkeep {
        let left = reconcile::differences()?;
        ensure!(
            left.is_empty(),
            "{unit} could not set: {}\n{}",
            left.join("; "),
            logs::journal(unit)?
        );
    }
    receipt::update(|receipt| {
        receipt.parts.insert(part.kind, part.digest());
        Ok(())
    })
}
