//! The host's boots.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};

use super::command;

pub fn id() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    let id = fs::read_to_string(path).with_context(|| format!("reading {path}"))?;
    Ok(id.trim().to_owned())
}

pub fn reboot() -> Result<()> {
    command::run("systemctl", &["reboot"]).map(drop)
}

/// Debian's family and SUSE leave a file. The RHEL family must be asked.
pub fn is_reboot_wanted() -> Result<bool> {
    let flags = ["/run/reboot-required", "/run/reboot-needed"];
    if flags.iter().any(|path| Path::new(path).exists()) {
        return Ok(true);
    }
    if command::find("dnf").is_none() || command::find("dpkg").is_some() {
        return Ok(false);
    }
    let mut dnf = command::new("dnf");
    // No repository can be reached, and dnf 5 refuses `--disablerepo=*` where there is none.
    dnf.args(["--setopt=reposdir=/dev/null", "needs-restarting", "-r"]);
    // It exits with 1 for "yes", and for any failure.
    match command::attempt(dnf)? {
        answer if answer.success => Ok(false),
        answer if answer.text.contains("Reboot is required") => Ok(true),
        answer => bail!("`dnf needs-restarting` failed: {}", answer.text.trim()),
    }
}
