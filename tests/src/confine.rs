//! Keeps the lab's processes from changing what they share with the machine: the clock, modules and swap.
#![allow(
    unsafe_code,
    reason = "std has no safe way to act between fork and exec, or to signal by ID"
)]

use std::{
    fs::File,
    io::{self, Write},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::Command,
};

use libc::{c_int, c_ulong, sock_filter};

const CAP_SYS_MODULE: c_ulong = 16;
const CAP_SYS_RAWIO: c_ulong = 17;
const CAP_SYS_BOOT: c_ulong = 22;
/// Many build machines lack this one. Dropping it makes hosts behave alike everywhere.
const CAP_SYS_RESOURCE: c_ulong = 24;
const CAP_SYS_TIME: c_ulong = 25;

/// A command that starts in the cgroup with these directories, with it and all of its descendants confined.
pub fn command(program: &str, cgroup: &[PathBuf]) -> Command {
    let open = |directory: &PathBuf| {
        File::options()
            .write(true)
            .open(directory.join("cgroup.procs"))
    };
    let memberships: Vec<File> = cgroup
        .iter()
        .map(open)
        .collect::<io::Result<_>>()
        .expect("the lab is gone");
    let mut command = Command::new(program);
    // SAFETY: the closure only makes system calls; it neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            memberships
                .iter()
                .try_for_each(|mut file| file.write_all(b"0"))?;
            drop_capabilities()?;
            forbid_swap_changes()
        });
    }
    command
}

pub fn kill(pid: u32) {
    // SAFETY: no memory is involved. The only failure is a process that has already ended.
    unsafe { libc::kill(pid.cast_signed(), libc::SIGKILL) };
}

fn drop_capabilities() -> io::Result<()> {
    for capability in [
        CAP_SYS_MODULE,
        CAP_SYS_RAWIO,
        CAP_SYS_BOOT,
        CAP_SYS_RESOURCE,
        CAP_SYS_TIME,
    ] {
        // SAFETY: this call takes integers only.
        check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) })?;
    }
    Ok(())
}

/// Swap falls under `CAP_SYS_ADMIN`, which hosts need, so it takes a seccomp filter. The usual crates would
/// also set `no_new_privs`, which breaks sudo.
fn forbid_swap_changes() -> io::Result<()> {
    let instruction = |code: u32, k: u32, jt: u8| sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let skip_if_equal = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(skip_if_equal, libc::SYS_swapon as u32, 2),
        instruction(skip_if_equal, libc::SYS_swapoff as u32, 1),
        instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        instruction(
            libc::BPF_RET,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
            0,
        ),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    let mode = c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` and `filter` outlive the call, in which the kernel copies them.
    check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) })
}

fn check(status: c_int) -> io::Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
