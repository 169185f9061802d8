//! Other people's programs, which judge what kbundle writes and write what it must read.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use crate::{Run, cache};

/// A tree with crane, syft, docker-registry and tinyproxy in `usr/bin`, `libfaketime.so`, and CycloneDX's
/// schemas in `cyclonedx`.
pub fn outside_tools() -> &'static Path {
    static TOOLS: OnceLock<PathBuf> = OnceLock::new();
    TOOLS.get_or_init(|| cache::piece(&["outside-tools"]))
}

/// A static program that runs arm64 ones.
pub fn qemu_user() -> PathBuf {
    cache::piece(&["debian-programs", "bookworm", "qemu-user-static"])
        .join("usr/bin/qemu-aarch64-static")
}

/// Debian with cloud-init, as a qcow2 disk.
pub fn cloud_image() -> PathBuf {
    Command::new(cache::script("install-packages"))
        .args([
            "e2fsprogs",
            "mtools",
            "ovmf",
            "qemu-system-x86",
            "qemu-utils",
        ])
        .run()
        .success();
    cache::piece(&["cloud-image"]).join("disk.qcow2")
}

/// A tree with Docker and etcd, and with dnf 5 and its rpm in `launchers`.
pub fn forky_programs() -> PathBuf {
    cache::piece(&["forky-programs"])
}
