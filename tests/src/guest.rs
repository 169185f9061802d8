//! A virtual machine, for what lab hosts share with this machine and so must not change or may lack: IPVS,
//! cgroup v2, swap, modules, kernel-wide sysctls and the clock. It is not on the lab's network.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use tempfile::TempDir;

use crate::{Output, Run, Running, cache, vm, wait_until};

/// QEMU has a network namespace to itself, so no other program can have this port.
const SSH_PORT: u16 = 2222;
/// Where programs of this machine find its C library, which may be newer than the guest's.
const MACHINE: &str = "/opt/machine";

/// Files for a guest to find on its disk when it has booted.
pub struct GuestFiles {
    root: TempDir,
}

/// Debian's kernel, the hosts' root file system and systemd. It has no network beyond SSH from the test, and
/// its disk is thrown away with it.
pub struct Guest {
    qemu: Running,
    image: PathBuf,
    scratch: TempDir,
}

impl GuestFiles {
    #[expect(clippy::new_without_default, reason = "it makes a directory")]
    pub fn new() -> Self {
        Self {
            root: cache::scratch(),
        }
    }

    /// Where to put what the guest will have at `path`. Its parent exists.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self
            .root
            .path()
            .join(path.as_ref().strip_prefix("/").unwrap());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    /// Gives the guest a file or directory of this machine, at the same path.
    pub fn copy(&self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        Command::new("cp")
            .arg("-aT")
            .arg(path)
            .arg(self.path(path))
            .run()
            .success();
    }

    /// Gives the guest a lab of its own, which can boot hosts but fetches nothing.
    pub fn copy_lab(&self) {
        let rootfs = cache::piece(&["rootfs"]);
        let place = Path::new("/var/cache/kbundle-lab/pieces").join(rootfs.file_name().unwrap());
        Command::new("cp")
            .arg("-a")
            .arg(rootfs)
            .arg(self.path(place))
            .run()
            .success();
        self.copy(cache::script(""));
        // The guest can't reach Debian's archive, and has what booting a host takes.
        fs::write(self.path(cache::script("lab-packages")), "#!/bin/sh\n").unwrap();
        self.copy(Path::new(env!("CARGO_MANIFEST_DIR")).join("as-root"));
    }

    /// Like [`Self::copy`], for a dynamically linked program, which brings its libraries.
    pub fn copy_program(&self, program: &Path) {
        let needed = Command::new("ldd").arg(program).run().text();
        for library in needed
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
        {
            let name = Path::new(library).file_name().unwrap();
            fs::copy(library, self.path(Path::new(MACHINE).join(name))).unwrap();
        }
        let real = format!("{MACHINE}{}", program.display());
        fs::copy(program, self.path(&real)).unwrap();
        let launcher = format!(
            "#!/bin/sh\nexec {MACHINE}/ld-linux-x86-64.so.2 --library-path {MACHINE} '{real}' \"$@\"\n"
        );
        fs::write(self.path(program), launcher).unwrap();
        fs::set_permissions(self.path(program), PermissionsExt::from_mode(0o755)).unwrap();
    }
}

impl Guest {
    /// Returns once SSH works and `files` are in place. The guest dies with the calling thread.
    pub fn boot(files: GuestFiles) -> Self {
        Command::new(cache::script("install-packages"))
            .args(["e2fsprogs", "qemu-system-x86"])
            .run()
            .success();
        let image = cache::piece(&["guest"]);
        let scratch = cache::scratch();
        // A disk carries the files far faster than an emulated sshd would.
        let archive = scratch.path().join("files.tar");
        Command::new("tar")
            .arg("-cf")
            .arg(&archive)
            .arg("-C")
            .arg(files.root.path())
            .arg(".")
            .run()
            .success();

        let base = vm::qemu(2 << 30);
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL", "unshare", "--net", "sh", "-c"]);
        qemu.arg(r#"ip link set lo up && exec "$0" "$@""#);
        qemu.arg(base.get_program()).args(base.get_args());
        qemu.arg("-kernel").arg(image.join("kernel")).arg("-append");
        qemu.arg("root=/dev/nvme0n1 rootwait rw init=/lib/systemd/systemd console=ttyS0 quiet mitigations=off");
        qemu.arg("-drive").arg(format!(
            "file={}/disk,format=raw,if=none,id=root,snapshot=on",
            image.display()
        ));
        qemu.args(["-device", "nvme,drive=root,serial=root", "-drive"]);
        qemu.arg(format!(
            "file={},format=raw,if=virtio,readonly=on",
            archive.display()
        ));
        qemu.args(["-device", "virtio-net-pci,netdev=ssh,romfile=", "-netdev"]);
        qemu.arg(format!(
            "user,id=ssh,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{SSH_PORT}-:22"
        ));
        let qemu = qemu
            .current_dir(scratch.path())
            .env("TMPDIR", scratch.path())
            .start();

        let mut guest = Self {
            qemu,
            image,
            scratch,
        };
        guest.wait_for_boot(1);
        guest.sh("tar -C / -xf /dev/vda --keep-directory-symlink --skip-old-files");
        guest
    }

    /// Runs a bash script as root, which stops at its first error.
    pub fn try_sh(&self, script: &str) -> Output {
        let mut ssh = Command::new("nsenter");
        ssh.args([
            "--net",
            "--target",
            &self.qemu.id().to_string(),
            "ssh",
            "-F",
            "none",
            "-i",
            "id_ed25519",
        ]);
        for option in [
            "UserKnownHostsFile=known_hosts",
            "BatchMode=yes",
            "IdentitiesOnly=yes",
            "ConnectTimeout=60",
            "KexAlgorithms=curve25519-sha256",
        ] {
            ssh.args(["-o", option]);
        }
        ssh.args(["-p", &SSH_PORT.to_string(), "root@127.0.0.1"]);
        ssh.arg(format!(
            "bash --norc -euo pipefail -c '{}'",
            script.replace('\'', r"'\''")
        ));
        ssh.current_dir(&self.image).run()
    }

    /// Runs a bash script that must succeed, and gives its output without the final line break.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).text()
    }

    /// An ssh_config by which a lab's operator reaches it as `guest`. It has no network in common with the lab's hosts.
    pub fn ssh_config(&self) -> String {
        let (qemu, image) = (self.qemu.id(), self.image.display());
        format!(
            r#"Host guest
             HostName 127.0.0.1
             Port {SSH_PORT}
             IdentityFile "{image}/id_ed25519"
             UserKnownHostsFile "{image}/known_hosts"
             KexAlgorithms curve25519-sha256
             ProxyCommand nsenter --net --target {qemu} bash -c 'exec 3<>/dev/tcp/%h/%p; cat <&3 & cat >&3; kill $!'
            "#
        )
    }

    /// Shuts down in order and boots again from the same disk.
    pub fn reboot(&mut self) {
        let boots = self.boots();
        self.sh("systemd-run --quiet --on-active=1 --timer-property=AccuracySec=1ms systemctl --no-block start reboot.target");
        self.wait_for_boot(boots + 1);
    }

    fn boots(&self) -> usize {
        vm::console(self.scratch.path())
            .matches("sshd is up")
            .count()
    }

    fn wait_for_boot(&mut self, number: usize) {
        wait_until("the guest has booted", 180, || {
            assert!(self.qemu.is_running(), "QEMU has ended");
            self.boots() >= number
        });
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if thread::panicking() {
            let (errors, console) = (self.qemu.printed(), vm::console(self.scratch.path()));
            eprintln!("===== the guest's console\n{errors}{console}");
        }
    }
}
