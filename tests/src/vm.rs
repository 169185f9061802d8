//! Hosts that are virtual machines on the lab's bridge, with a kernel of their own on cgroup v2. Without KVM, a join takes minutes.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    thread,
};

use kbundle_bundles::Platform;
use kbundle_engine::machine::{CONSOLE, Hardware};

use crate::{Host, Lab, Run, cache, confine, network, retry};

/// Emulated, what these turn off costs much. The kernel's sampling of memory alone takes a quarter of a core.
const FRUGAL: &str = "mitigations=off damon_stat.enabled=0 init_on_alloc=0 nowatchdog";

/// The distribution that a machine imitates, with Debian's parts.
#[derive(Clone, Copy)]
pub enum Manner {
    /// networkd, resolved, AppArmor, cloud-init, ufw (off until it is enabled), sudo-rs and the Rust coreutils.
    Ubuntu,
    /// NetworkManager, firewalld, fapolicyd (off until it is enabled) and SELinux (permissive until it is told to enforce).
    Rhel,
}

/// The machine of `kbundle test`, with no disk or network card yet.
pub(crate) fn qemu(memory_bytes: u64) -> Command {
    let hardware = Hardware {
        platform: Platform::Amd64,
        cpus: 2,
        memory_bytes,
        further_disk_bytes: 0,
        firmware: None,
    };
    let mut qemu = hardware.qemu();
    // Emulated, newer instructions are slower than the code that does without them.
    qemu.args(["-cpu", "Nehalem"]);
    qemu
}

/// What the machine that was started in `directory` has printed.
pub(crate) fn console(directory: &Path) -> String {
    String::from_utf8_lossy(&fs::read(directory.join(CONSOLE)).unwrap_or_default()).into_owned()
}

impl Lab {
    /// Like [`Self::boot`]. Its commands go over SSH, and [`Host::power_off`] loses what was not synced.
    pub fn boot_vm(&self, name: &str, manner: Manner) -> Host {
        Command::new(cache::script("install-packages"))
            .arg("qemu-system-x86")
            .run()
            .success();
        let (recipe, options) = match manner {
            Manner::Ubuntu => ("ubuntu", ""),
            Manner::Rhel => ("rhel", "security=selinux"),
        };
        let server = cache::piece(&["server", recipe]);
        let host = self.install(name);
        fs::write(host.directory().join("options"), options).unwrap();
        let mut install = Command::new("unshare");
        install.arg("--mount").arg(cache::script("install-vm"));
        install
            .arg(server)
            .arg(host.directory())
            .arg(host.ip.to_string())
            .run()
            .success();
        host.power_on();
        host
    }
}

impl Host {
    pub(crate) fn is_vm(&self) -> bool {
        self.directory().join("disk").exists()
    }

    pub(crate) fn start_vm(&self) {
        let (base, port) = (qemu(3 << 30), network::plug_tap(self.ip));
        let mut qemu = self.beside_operator();
        qemu.arg(base.get_program()).args(base.get_args());
        qemu.args(["-pidfile", "pid", "-kernel", "kernel", "-initrd", "initrd"]);
        let options = fs::read_to_string(self.directory().join("options")).unwrap();
        qemu.args([
            "-append",
            &format!("root=/dev/vda rw console=ttyS0 net.ifnames=0 quiet {FRUGAL} {options}"),
        ]);
        qemu.args(["-drive", "if=virtio,format=raw,cache=unsafe,file=disk"]);
        qemu.args([
            "-netdev",
            &format!("tap,id=lab,ifname={port},script=no,downscript=no"),
        ]);
        qemu.args([
            "-device",
            &format!(
                "virtio-net-pci,netdev=lab,romfile=,mac={}",
                network::mac(self.ip)
            ),
        ]);
        let log = self.directory().join("boot.log");
        qemu.current_dir(self.directory())
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        let mut qemu = qemu
            .stderr(fs::File::create(&log).unwrap())
            .spawn()
            .unwrap();
        thread::spawn(move || qemu.wait());

        retry(&format!("{} has booted", self.name), 400, || {
            let said = fs::read_to_string(&log).unwrap() + &console(&self.directory());
            let state = self.try_sh("systemctl is-system-running --wait");
            ["running", "degraded"]
                .contains(&state.stdout.trim())
                .then_some(())
                .ok_or(format!("{said}\n{state}"))
        });
    }

    pub(crate) fn vm_command(&self, program: &str) -> Command {
        let mut command = self.beside_operator();
        command
            .arg(cache::script("enter-vm"))
            .arg(self.site.operator_directory())
            .arg(self.directory());
        command.args([&self.ip.to_string(), program]);
        command
    }

    /// In the operator's network and the host's cgroup, so that it ends with the power.
    fn beside_operator(&self) -> Command {
        let mut command = confine::command("nsenter", &self.cgroup().0);
        command.arg(network::enter_operator());
        command
    }
}
