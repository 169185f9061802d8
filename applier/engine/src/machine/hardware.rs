//! A virtual machine's board, processors and memory.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
};

use kbundle_bundles::Platform;

/// The file in QEMU's working directory that gets the serial console.
pub const CONSOLE: &str = "console";

pub struct Hardware {
    pub platform: Platform,
    pub cpus: u16,
    pub memory_bytes: u64,
    /// Added to the image's size. It takes room only as it is written.
    pub further_disk_bytes: u64,
    pub firmware: Option<PathBuf>,
}

impl Hardware {
    /// The hypervisor that can run it, if there is one.
    pub fn accelerator(&self) -> Option<&'static str> {
        let is_native = Platform::from_machine(std::env::consts::ARCH) == Some(self.platform);
        let has_kvm = File::options()
            .read(true)
            .write(true)
            .open("/dev/kvm")
            .is_ok();
        // Some cloud machines have the device but not the processor's support, and their guests hang.
        let is_supported = self.platform != Platform::Amd64
            || fs::read_to_string("/proc/cpuinfo").is_ok_and(|it| {
                it.split_whitespace()
                    .any(|flag| ["svm", "vmx"].contains(&flag))
            });
        (has_kvm && is_supported)
            .then_some("kvm")
            .or(cfg!(target_os = "macos").then_some("hvf"))
            .filter(|_| is_native)
    }

    /// QEMU's command line, to which disks and a network card are yet to be added.
    pub fn qemu(&self) -> Command {
        let Hardware {
            platform,
            cpus,
            memory_bytes,
            firmware,
            ..
        } = self;
        let (program, board) = match platform {
            Platform::Amd64 => ("qemu-system-x86_64", "q35"),
            Platform::Arm64 => ("qemu-system-aarch64", "virt"),
        };
        let mut qemu = Command::new(program);
        qemu.args([
            "-nodefaults",
            "-no-user-config",
            "-display",
            "none",
            "-machine",
            board,
            "-cpu",
            "max",
        ]);
        // Some boot loaders need a screen.
        qemu.args(
            (*platform == Platform::Amd64)
                .then_some(["-device", "VGA"])
                .into_iter()
                .flatten(),
        );
        // QEMU takes the first that works.
        qemu.args(
            self.accelerator()
                .into_iter()
                .chain(["tcg"])
                .flat_map(|it| ["-accel", it]),
        );
        qemu.args(
            firmware
                .iter()
                .flat_map(|it| ["-bios".as_ref(), it.as_os_str()]),
        );
        qemu.args([
            "-smp",
            &cpus.to_string(),
            "-m",
            &format!("{}M", memory_bytes >> 20),
        ]);
        qemu.args([
            "-serial",
            &format!("file:{CONSOLE}"),
            "-device",
            "virtio-rng-pci",
        ]);
        qemu
    }
}
