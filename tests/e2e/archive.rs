//! The release archives, unpacked outside the checkout.

mod sweep {
    use std::{
        env, fs,
        path::{Path, PathBuf},
        process::Command,
    };

    use kbundle_tests::{Guest, GuestFiles, Lab, Run, Upstream, prove_cluster, qemu_user};

    use crate::manual::block;

    /// Checks the archive and its contents against their sums, and gives its directory.
    fn unpack(arch: &str, into: &Path) -> PathBuf {
        let archives = env::var("KBUNDLE_ARCHIVES").expect(
            "KBUNDLE_ARCHIVES must name what applier/cli/packaging/release made: run tests/run --all archive",
        );
        let name = format!("kbundle-{}-linux-{arch}", env!("CARGO_PKG_VERSION"));
        let script = r#"cd "$0"; sha256sum -c SHA256SUMS; mkdir -p "$1"; tar -C "$1" -xf "$2.tar.gz"; cd "$1/$2"; sha256sum -c SHA256SUMS"#;
        Command::new("sh")
            .args(["-ec", script, &archives])
            .arg(into)
            .arg(&name)
            .run()
            .success();
        into.join(name)
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_archive_turns_one_machine_into_a_cluster() {
        let lab = Lab::new();
        let release = unpack("amd64", &lab.path(""));
        for file in [
            "LICENSE",
            "THIRD-PARTY",
            "man/kbundle-apply.1",
            "completions/_kbundle",
            "docs/guides/starting.md",
        ] {
            assert!(
                fs::metadata(release.join(file)).unwrap().len() > 500,
                "{file}"
            );
        }
        // With no C library around it.
        Command::new("chroot")
            .arg(&release)
            .args(["/kbundle", "--version"])
            .run()
            .success();

        let kbundle = |arguments: &str| {
            let mut command = Command::new(release.join("kbundle"));
            command
                .current_dir(&release)
                .env("XDG_CACHE_HOME", lab.path("cache"));
            command.args(arguments.split(' '));
            command
        };
        kbundle("init --local").run().success();
        let upstream = Upstream::start();
        fs::write(release.join("kbundle.toml"), upstream.manifest()).unwrap();
        kbundle("build --level fast -o cluster.kb")
            .args(upstream.mirror_flags())
            .run()
            .success();
        let hosts = fs::read_to_string(release.join("hosts.toml")).unwrap();
        fs::write(
            release.join("hosts.toml"),
            hosts.replace("[cluster]\n", "[cluster]\ncorefile = 'Corefile'\n"),
        )
        .unwrap();
        fs::write(
            release.join("Corefile"),
            include_str!("../fixtures/Corefile"),
        )
        .unwrap();

        let spare = lab.boot("spare");
        spare.upload(&release, "/srv/release");
        // The RHEL family's sudo does not look in /usr/local/bin.
        spare.sh("chown -R ops /srv/release; echo 'Defaults secure_path=/sbin:/bin:/usr/sbin:/usr/bin' >/etc/sudoers.d/path");
        let as_a_user = |script: &str| {
            let script = format!("cd /srv/release; PATH=$PWD:$PATH\n{script}");
            let mut shell = spare.command("runuser");
            shell.args(["-u", "ops", "--", "sh", "-ec", &script]).run()
        };
        let manual = block("starting", "init");
        let (_, after_building) = manual.split_once("build -o cluster.kb\n").unwrap();
        as_a_user(after_building).success().says("spare   Ready");
        prove_cluster(&spare, &["spare"]);
        let (_, from_name) = hosts.split_once("\nname = \"").unwrap();
        let (name, _) = from_name.split_once('"').unwrap();
        as_a_user("kbundle reset --confirm kubernetes")
            .exits(3)
            .says(name);
        as_a_user(&format!("kbundle reset --confirm {name}")).success();
        spare.sh("test ! -e /opt/kbundle; test ! -e /etc/kubernetes");
    }

    /// Only a guest may teach its kernel to run arm64 programs. The fixture bundle takes it as far as containerd, which it lacks.
    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn an_amd64_operator_applies_to_an_arm64_host() {
        let files = GuestFiles::new();
        for arch in ["amd64", "arm64"] {
            fs::rename(
                unpack(arch, &files.path("/root")),
                files.path(format!("/root/{arch}")),
            )
            .unwrap();
        }
        fs::copy(qemu_user(), files.path("/root/qemu")).unwrap();
        fs::write(
            files.path("/root/bundle.kb"),
            include_bytes!("../fixtures/formats/bundle-v1-arm64.kb"),
        )
        .unwrap();
        let inventory =
            "host = [{ local = true, role = 'master', skip-checks = ['disk', 'memory'] }]";
        fs::write(files.path("/root/hosts.toml"), inventory).unwrap();
        let guest = Guest::boot(files);
        guest.sh(r"printf '#!/bin/sh\necho aarch64' >/usr/local/bin/uname; chmod +x /usr/local/bin/uname");
        let apply = || guest.try_sh("cd /root; amd64/kbundle apply bundle.kb");
        apply().exits(3).says("agent cannot run there");

        guest.sh(
            r"modprobe binfmt_misc; cd /proc/sys/fs; test -e binfmt_misc/register || mount -t binfmt_misc none binfmt_misc
              echo ':arm64:M:18:\xb7\x00::/root/qemu:F' >/proc/sys/fs/binfmt_misc/register",
        );
        guest.sh("cd /root; arm64/kbundle verify bundle.kb");
        apply()
            .exits(1)
            .says("prepare the system: done")
            .says("containerd.service did not start");
        guest.sh("cmp /opt/kbundle/bin/kbundle-agent /root/amd64/kbundle-agent-linux-arm64; test -x /opt/kbundle/current/bin/kubelet");

        guest.sh("cd /root/amd64; cp kbundle-agent-linux-amd64 kbundle-agent-linux-arm64");
        apply().exits(3).says("is not a program for it");
    }
}
