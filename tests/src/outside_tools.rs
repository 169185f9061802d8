//! Other people's programs, which judge what kbundle writes and write what it must read.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::cache;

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
