//! Whether the kernel has IPVS, found out without loading anything.

use std::{fs, path::Path};

/// Whether IPVS is loaded, built in, or installed as a module of the running kernel.
pub fn kernel_has_ipvs() -> bool {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let index = Path::new("/lib/modules").join(release).join("modules.dep");
    // A kernel without loadable modules has no index.
    ipvs_is_loaded() || fs::read_to_string(index).is_ok_and(|index| lists_ipvs(&index))
}

pub fn ipvs_is_loaded() -> bool {
    Path::new("/proc/net/ip_vs").exists()
}

fn lists_ipvs(module_index: &str) -> bool {
    let mut modules = module_index
        .lines()
        .filter_map(|line| line.split(':').next());
    modules.any(|module| module.contains("/ip_vs.ko"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_module_itself_however_compressed() {
        assert!(lists_ipvs(
            "kernel/fs/xfs/xfs.ko:\nkernel/net/netfilter/ipvs/ip_vs.ko.xz: kernel/lib/libcrc32c.ko.xz\n"
        ));
        assert!(!lists_ipvs(
            "kernel/net/netfilter/ipvs/ip_vs_rr.ko: kernel/net/netfilter/ipvs/ip_vs.ko\n"
        ));
    }
}
