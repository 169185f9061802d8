//! Asks and tells systemd.

use anyhow::{Result, bail};

use super::{cgroups, command, logs};

#[derive(Debug, Clone, Copy, Default)]
pub struct UnitState {
    pub active: bool,
    /// Inactive or failed, with no start queued.
    pub stopped: bool,
    /// It has been restarted many times, and has ended again.
    pub failing: bool,
    pub enabled: bool,
    pub exists: bool,
}

/// The state of each unit, in order.
pub fn states(units: &[&str]) -> Result<Vec<UnitState>> {
    if units.is_empty() {
        return Ok(Vec::new());
    }
    let arguments = [
        &[
            "show",
            "--property=LoadState,ActiveState,UnitFileState,Job,SubState,NRestarts",
            "--",
        ],
        units,
    ]
    .concat();
    let text = command::run("systemctl", &arguments)?;
    let state = |block: &str| {
        let has = |property| block.lines().any(|line| line == property);
        let restarts = block.lines().find_map(|it| it.strip_prefix("NRestarts="));
        UnitState {
            failing: has("SubState=auto-restart")
                && restarts.and_then(|it| it.parse::<u32>().ok()) >= Some(10),
            active: has("ActiveState=active"),
            stopped: has("LoadState=loaded")
                && has("Job=")
                && (has("ActiveState=inactive") || has("ActiveState=failed")),
            enabled: has("UnitFileState=enabled"),
            exists: has("LoadState=loaded"),
        }
    };
    Ok(text.split("\n\n").map(state).collect())
}

pub fn state(unit: &str) -> Result<UnitState> {
    Ok(states(&[unit])?.pop().unwrap_or_default())
}

pub fn enable(unit: &str) -> Result<()> {
    command::run("systemctl", &["enable", "--no-reload", unit]).map(drop)
}

/// Has systemd read its unit files again.
pub fn reread() -> Result<()> {
    command::run("systemctl", &["daemon-reload"]).map(drop)
}

pub fn restart(unit: &str) -> Result<()> {
    if unit == "containerd.service" {
        cgroups::gather_strays();
    }
    if command::run("systemctl", &["restart", unit]).is_err() {
        bail!(
            "{unit} did not start. Its journal ends:\n{}",
            logs::journal(unit)?
        );
    }
    Ok(())
}

pub fn reload(unit: &str) -> Result<()> {
    command::run("systemctl", &["reload", unit]).map(drop)
}

/// Has a service read its files again, if it runs.
pub fn refresh(unit: &str) -> Result<()> {
    command::run("systemctl", &["try-reload-or-restart", unit]).map(drop)
}

pub fn stop(unit: &str) -> Result<()> {
    command::run("systemctl", &["stop", unit]).map(drop)
}
