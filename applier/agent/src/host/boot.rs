//! The host's boots.

use std::{fs, os::unix::fs::MetadataExt, path::Path, time::SystemTime};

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

/// Ubuntu and SUSE leave a file, and Debian may. The RHEL family must be asked.
pub fn is_reboot_wanted() -> Result<bool> {
    let flags = ["/run/reboot-required", "/run/reboot-needed"];
    if flags.iter().any(|path| Path::new(path).exists()) {
        return Ok(true);
    }
    if command::find("dnf").is_none() || command::find("dpkg").is_some() {
        let uptime = fs::read_to_string("/proc/uptime").context("reading /proc/uptime")?;
        let seconds: u64 = uptime.split('.').next().unwrap_or_default().parse()?;
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        return Ok(has_kernel_since(
            Path::new("/boot"),
            now.saturating_sub(seconds),
        ));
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

/// A package keeps its files' modification times, so this goes by when they were put in place.
fn has_kernel_since(directory: &Path, booted: u64) -> bool {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    files
        .filter(|it| it.file_name().as_encoded_bytes().starts_with(b"vmlinuz-"))
        .any(|it| it.metadata().is_ok_and(|it| it.ctime() > booted as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_was_installed_since_the_boot_calls_for_a_reboot() {
        let boot = tempfile::tempdir().unwrap();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        fs::write(boot.path().join("initrd.img-6.1"), "").unwrap();
        assert!(!has_kernel_since(boot.path(), now - 60));
        let kernel = fs::File::create(boot.path().join("vmlinuz-6.1")).unwrap();
        kernel.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert!(has_kernel_since(boot.path(), now - 60));
        assert!(!has_kernel_since(boot.path(), now + 60));
    }
}
