//! The host's processes and sockets, as `/proc` shows them. Any of them may end while it is read.

use std::{collections::BTreeSet, fs, path::PathBuf};

use anyhow::{Context, Result};
use procfs_core::{
    ExplicitSystemInfo, FromBufRead, FromBufReadSI, FromRead, ProcessCGroup, ProcessCGroups,
    net::{TcpNetEntries, TcpState},
    process::Stat,
};
use rustix::process::{Pid, getpid};

use super::files;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(pub Pid);

impl Process {
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = files::entries("/proc".as_ref()).into_iter();
        entries.filter_map(|path| Pid::from_raw(files::name_of(&path).parse().ok()?).map(Self))
    }

    pub fn own() -> Self {
        Self(getpid())
    }

    pub fn path(self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.0.as_raw_nonzero()).into()
    }

    /// The words of `cmdline` or `environ`.
    pub fn words(self, file: &str) -> Vec<String> {
        let bytes = fs::read(self.path(file)).unwrap_or_default();
        String::from_utf8_lossy(&bytes)
            .split_terminator('\0')
            .map(str::to_owned)
            .collect()
    }

    pub fn stat(self) -> Option<Stat> {
        Stat::from_read(&*fs::read(self.path("stat")).ok()?).ok()
    }

    pub fn parent(self) -> Option<Self> {
        Pid::from_raw(self.stat()?.ppid).map(Self)
    }

    pub fn cgroups(self) -> Vec<ProcessCGroup> {
        let table = fs::read(self.path("cgroup")).unwrap_or_default();
        ProcessCGroups::from_buf_read(&*table)
            .map(|it| it.0)
            .unwrap_or_default()
    }
}

pub fn listening_ports() -> Result<BTreeSet<u16>> {
    // Only the byte order matters for sockets.
    let system = ExplicitSystemInfo {
        boot_time_secs: 0,
        ticks_per_second: 0,
        page_size: 0,
        is_little_endian: cfg!(target_endian = "little"),
    };
    let mut ports = BTreeSet::new();
    for path in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let table = files::if_present(fs::read(path))?.unwrap_or_default();
        let TcpNetEntries(sockets) = TcpNetEntries::from_buf_read(&*table, &system)
            .with_context(|| format!("reading {path}"))?;
        ports.extend(
            sockets
                .iter()
                .filter(|it| it.state == TcpState::Listen)
                .map(|it| it.local_address.port()),
        );
    }
    Ok(ports)
}
