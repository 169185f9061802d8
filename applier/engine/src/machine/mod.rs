//! A virtual machine in QEMU, booted from a cloud image that stays as it is. Only SSH from loopback reaches it, and it reaches nothing.

mod hardware;
mod seed;

use std::{
    fs::{self, File, Permissions},
    net::TcpListener,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
pub use hardware::{CONSOLE, Hardware};
use kbundle_bundles::Platform;
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Child;

use crate::transport::tie_to_this_process;

const DISK: &str = "disk";
const COMPLAINTS: &str = "complaints";
/// Ranges for documentation, which overlap no cluster's.
const NETWORK: &str = "net=198.51.100.0/24,ipv6-net=2001:db8:ffff::/64";
/// Where Debian, Fedora and Homebrew keep UEFI for arm64.
const ARM_FIRMWARE: [&str; 3] = [
    "/usr/share/qemu-efi-aarch64/QEMU_EFI.fd",
    "/usr/share/edk2/aarch64/QEMU_EFI.fd",
    "/opt/homebrew/share/qemu/edk2-aarch64-code.fd",
];

/// Ready to start. Dropping it removes its files.
pub struct Machine {
    hardware: Hardware,
    directory: TempDir,
    port: u16,
}

fn output_of(command: &mut Command, package: &str) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {program}; install {package}"))?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(output.stdout)
}

impl Machine {
    pub fn new(image: &Path, mut hardware: Hardware) -> Result<Self> {
        let shown = image.display();
        let image = image
            .canonicalize()
            .with_context(|| format!("can't read {shown}"))?;
        let qemu_img = |command: &mut Command| output_of(command, "QEMU's tools");
        let info: Value = serde_json::from_slice(&qemu_img(
            Command::new("qemu-img")
                .args(["info", "--output=json"])
                .arg(&image),
        )?)?;
        let (format, size) = info["format"]
            .as_str()
            .zip(info["virtual-size"].as_u64())
            .context("qemu-img did not describe the image")?;
        let mut mark = [0; 2];
        if format == "raw"
            && (File::open(&image)?.read_exact_at(&mut mark, 510).is_err() || mark != [0x55, 0xaa])
        {
            bail!(
                "{shown} is no disk with partitions: give a cloud image as qcow2 or raw, unpacked if it came compressed"
            );
        }
        if hardware.platform == Platform::Arm64 && hardware.firmware.is_none() {
            let usual = ARM_FIRMWARE
                .into_iter()
                .map(PathBuf::from)
                .find(|it| it.exists());
            hardware.firmware =
                Some(usual.context("an arm64 machine needs UEFI: name its file with --firmware")?);
        }
        hardware.firmware = hardware
            .firmware
            .map(|it| {
                it.canonicalize()
                    .with_context(|| format!("can't read {}", it.display()))
            })
            .transpose()?;
        // `/tmp` is often in memory.
        let parent = std::path::absolute(
            std::env::var_os("TMPDIR")
                .filter(|it| !it.is_empty())
                .unwrap_or("/var/tmp".into()),
        )?;
        let directory = tempfile::Builder::new()
            .prefix("kbundle-test-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&parent);
        let directory = directory
            .with_context(|| format!("can't write in {} (TMPDIR moves it)", parent.display()))?;
        let size = (size + hardware.further_disk_bytes)
            .next_multiple_of(1 << 20)
            .to_string();
        qemu_img(
            Command::new("qemu-img")
                .args(["create", "-q", "-f", "qcow2", "-F", format, "-b"])
                .arg(&image)
                .arg(directory.path().join(DISK))
                .arg(size),
        )?;
        seed::write(directory.path())?;
        let port = TcpListener::bind("127.0.0.1:0")
            .and_then(|it| it.local_addr())
            .context("finding a free port")?
            .port();
        Ok(Self {
            hardware,
            directory,
            port,
        })
    }

    /// Its entry for an inventory.
    pub fn host(&self) -> toml::Table {
        let path = |name| self.directory.path().join(name).display().to_string();
        let (key, known_hosts, config) = (
            path(seed::USER_KEY),
            path(seed::KNOWN_HOSTS),
            path(seed::SSH_CONFIG),
        );
        let (address, name) = (
            format!("{}@127.0.0.1:{}", seed::USER, self.port),
            seed::HOSTNAME,
        );
        toml::toml! {
        name = name
        address = address
        role = "control-plane"

        [ssh]
        key = key
        known-hosts = known_hosts
        config = config
        }
    }

    pub fn accelerator(&self) -> Option<&'static str> {
        self.hardware.accelerator()
    }

    /// QEMU ends with the child, and with this process.
    pub fn start(&self) -> Result<Child> {
        let mut qemu = tokio::process::Command::from(self.hardware.qemu());
        for (flag, value) in [
            (
                "-drive",
                format!("if=virtio,format=qcow2,cache=unsafe,file={DISK}"),
            ),
            (
                "-drive",
                format!(
                    "if=virtio,readonly=on,driver=vvfat,label=cidata,dir={}",
                    seed::SEED
                ),
            ),
            (
                "-netdev",
                format!(
                    "user,id=ssh,restrict=on,{NETWORK},hostfwd=tcp:127.0.0.1:{}-:22",
                    self.port
                ),
            ),
            ("-device", "virtio-net-pci,netdev=ssh,romfile=".to_owned()),
        ] {
            qemu.arg(flag).arg(value);
        }
        let complaints = File::create(self.directory.path().join(COMPLAINTS))?;
        qemu.current_dir(&self.directory)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(complaints)
            .kill_on_drop(true);
        tie_to_this_process(&mut qemu);
        let program = qemu.as_std().get_program().display().to_string();
        qemu.spawn()
            .with_context(|| format!("cannot run {program}; install QEMU"))
    }

    /// Once QEMU has the disk open, it needs no name. Its room is then freed however this process ends.
    pub fn unlink_disk(&self) -> Result<()> {
        Ok(fs::remove_file(self.directory.path().join(DISK))?)
    }

    /// The last words of the guest's console and of QEMU.
    pub fn console_tail(&self) -> String {
        let read = |name| {
            String::from_utf8_lossy(&fs::read(self.directory.path().join(name)).unwrap_or_default())
                .into_owned()
        };
        let all = read(CONSOLE) + "\n" + &read(COMPLAINTS);
        let lines = Vec::from_iter(all.lines().map(str::trim).filter(|it| !it.is_empty()));
        lines[lines.len().saturating_sub(15)..].join("\n")
    }
}
