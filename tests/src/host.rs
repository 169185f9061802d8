//! One lab host: systemd and sshd in namespaces of their own, on an overlay of the shared root file system.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use crate::{Output, Run, cache, cgroup::Cgroup, confine, network, retry, site::Site};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A handle on a host, which lives as long as its [`crate::Lab`]. Commands run as root and bypass SSH.
#[derive(Clone)]
pub struct Host {
    /// The hostname.
    pub name: String,
    pub ip: Ipv4Addr,
    pub(crate) site: Site,
}

impl Host {
    /// Makes the host's disk, with an identity of its own and `authorized_key` for `root` and `ops`.
    pub(crate) fn install(site: &Site, name: &str, ip: Ipv4Addr, authorized_key: &str) -> Self {
        let host = Self {
            name: name.into(),
            ip,
            site: site.clone(),
        };
        assert!(
            !host.directory().exists(),
            "the lab already has a host called {name}"
        );
        let upper = host.directory().join("upper");
        let seed = |path: &str, content: &str| {
            let file = upper.join(path);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, content).unwrap();
            fs::set_permissions(file, PermissionsExt::from_mode(0o644)).unwrap();
        };
        let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap();
        seed("etc/machine-id", &uuid.replace('-', ""));
        seed("etc/hostname", &format!("{name}\n"));
        seed(
            "etc/hosts",
            &format!("127.0.0.1 localhost\n127.0.1.1 {name}\n::1 localhost\n"),
        );
        seed("etc/ssh/authorized_keys", authorized_key);
        seed(
            "etc/ssh/sshd_config.d/lab.conf",
            "AuthorizedKeysFile .ssh/authorized_keys /etc/ssh/authorized_keys\n",
        );
        generate_key(&upper.join("etc/ssh/ssh_host_ed25519_key"));
        fs::write(host.directory().join("ip"), ip.to_string()).unwrap();
        host
    }

    /// Finds a host of a lab that is up, in this process or in another.
    pub fn find(name: &str) -> Option<Self> {
        let site = Site::recorded()?;
        let ip = fs::read_to_string(site.directory.join("hosts").join(name).join("ip")).ok()?;
        Some(Self {
            name: name.into(),
            ip: ip.parse().ok()?,
            site,
        })
    }

    pub(crate) fn public_key(&self) -> String {
        fs::read_to_string(
            self.directory()
                .join("upper/etc/ssh/ssh_host_ed25519_key.pub"),
        )
        .unwrap()
    }

    pub fn is_on(&self) -> bool {
        self.pid().is_some()
    }

    /// Boots from the host's disk, and returns once sshd listens.
    pub fn power_on(&self) {
        assert!(!self.is_on(), "{} is already on", self.name);
        let rootfs = cache::piece(&["rootfs"]);
        let cgroup = self.cgroup();
        cgroup.create();
        if self.is_vm() {
            return self.start_vm();
        }
        network::plug(self.ip);

        let log = self.directory().join("boot.log");
        let mut boot = confine::command("nsenter", &self.site.operator_cgroup().0);
        boot.arg(network::enter_host(self.ip));
        boot.args([
            "unshare",
            "--fork",
            "--kill-child",
            "--pid",
            "--mount",
            "--uts",
            "--ipc",
        ]);
        boot.arg(cache::script("boot-host"))
            .arg(rootfs)
            .arg(self.directory())
            .args(&cgroup.0);
        boot.env_clear().env("PATH", PATH).process_group(0);
        boot.stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap());
        let mut parent = boot.spawn().unwrap();
        thread::spawn(move || parent.wait());

        retry(&format!("{} boots", self.name), 30, || {
            self.pid().ok_or_else(|| fs::read_to_string(&log).unwrap())
        });
        retry(&format!("sshd runs on {}", self.name), 60, || {
            match self.directory().join("bare").exists() {
                true => fs::read_to_string(&log)
                    .map_err(|error| error.to_string())
                    .and_then(|said| match said.contains("Server listening") {
                        true => Ok(said),
                        false => Err(said),
                    }),
                false => self.try_sh("systemctl is-active ssh").result(),
            }
        });
    }

    /// Cuts the power: nothing shuts down, and peers hear nothing. Except in a virtual machine, what was written stays.
    pub fn power_off(&self) {
        assert!(self.is_on(), "{} is already off", self.name);
        network::unplug(self.ip);
        self.cgroup().destroy();
        fs::remove_file(self.directory().join("pid")).unwrap();
    }

    /// Does the firmware's part in a reboot: starts a host again whose systemd has ended.
    pub fn restart_if_halted(&self) {
        if self
            .pid()
            .is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists())
        {
            self.power_off();
            self.power_on();
        }
    }

    /// Boots again, from a disk of this size that [`Self::fill_disk`] can fill.
    pub fn shrink_disk(&self, megabytes: u32) {
        self.power_off();
        fs::write(
            self.directory().join("small-disk-size"),
            format!("{megabytes}M"),
        )
        .unwrap();
        self.power_on();
    }

    /// Leaves no byte free, until `/var/filler` is removed.
    pub fn fill_disk(&self) {
        assert!(
            self.directory().join("small-disk-size").exists(),
            "this would fill the machine's disk"
        );
        let available = "$(stat --file-system --format '%a * %S' /var)";
        let fill = format!(
            "fallocate --length $(({available} - 30000000)) /var/filler || true; ! cat /dev/zero >>/var/filler"
        );
        self.try_sh(&fill).says("No space left on device");
    }

    /// A command that runs `program` on the host.
    pub fn command(&self, program: &str) -> Command {
        if self.is_vm() {
            return self.vm_command(program);
        }
        let pid = self.pid().unwrap_or_else(|| panic!("{} is off", self.name));
        let mut command = confine::command("nsenter", &self.cgroup().beside_init().0);
        command.args(["--target", &pid.to_string(), "--all", program]);
        command.env_clear().env("PATH", PATH).env("HOME", "/root");
        command
    }

    /// Runs a bash script that stops at its first error.
    pub fn try_sh(&self, script: &str) -> Output {
        self.command("bash")
            .args(["-euo", "pipefail", "-c", script, &self.name])
            .run()
    }

    /// Runs a bash script that must succeed, and gives its output without the final line break.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).text()
    }

    /// Writes a file, making its directories.
    #[track_caller]
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let script = r#"mkdir -p "$(dirname "$0")" && cat >"$0""#;
        self.command("sh")
            .args(["-c", script, path])
            .start_with_input(content.as_ref())
            .wait()
            .success();
    }

    /// Copies the contents of one of this machine's directories into one of the host's, making that.
    #[track_caller]
    pub fn upload(&self, from: &Path, to: &str) {
        let mut pack = Command::new("tar");
        pack.arg("-C").arg(from).args(["-c", "."]);
        let mut pack = pack.stdout(Stdio::piped()).spawn().unwrap();
        let mut unpack = self.command("sh");
        unpack.args([
            "-c",
            r#"mkdir -p "$0" && tar -C "$0" --no-overwrite-dir -x"#,
            to,
        ]);
        let unpacked = unpack.stdin(pack.stdout.take().unwrap()).status().unwrap();
        // Its end of the pipe would keep the packer waiting after a failure.
        drop(unpack);
        let packed = pack.wait().unwrap();
        assert!(
            packed.success() && unpacked.success(),
            "can't upload {from:?} to {to}"
        );
    }

    /// The command line of each process, those of containers included.
    pub fn command_lines(&self) -> Vec<String> {
        self.command("ps")
            .args(["-eww", "-o", "args="])
            .run()
            .text()
            .lines()
            .map(Into::into)
            .collect()
    }

    /// Runs this control plane's kubectl. `arguments` is shell text, so it can quote and pipe.
    pub fn try_kubectl(&self, arguments: &str) -> Output {
        self.try_sh(&format!("kubectl {arguments}"))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments).text()
    }

    /// What usually explains a failed test.
    pub(crate) fn diagnostics(&self) -> String {
        let script = r#"
            systemctl --failed --no-legend
            for unit in containerd kubelet 'kbundle*'; do
                echo "--- journal of $unit"
                journalctl --quiet --no-pager --unit "$unit" --lines 20 2>/dev/null | cut -c -400
            done
            if [ -e /root/.kube/config ]; then
                kubectl --request-timeout 3s get nodes,pods --all-namespaces -o wide
            fi"#;
        self.command("timeout")
            .args(["20", "sh", "-c", script])
            .run()
            .printed()
    }

    pub(crate) fn directory(&self) -> PathBuf {
        self.site.directory.join("hosts").join(&self.name)
    }

    pub(crate) fn cgroup(&self) -> Cgroup {
        self.site.cgroup.child(&format!("host-{}", self.name))
    }

    fn pid(&self) -> Option<u32> {
        fs::read_to_string(self.directory().join("pid"))
            .ok()?
            .trim()
            .parse()
            .ok()
    }
}

/// Writes an SSH key to `path`, and its public half beside it.
pub(crate) fn generate_key(path: &Path) {
    Command::new("ssh-keygen")
        .args(["-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f"])
        .arg(path)
        .run()
        .success();
}
