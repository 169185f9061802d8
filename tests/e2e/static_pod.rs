//! The lvscare static pod under a real kubelet, in the QEMU guest. Its image is made of the built-in keeper.

use std::{path::Path, process::Command};

use kbundle_tests::Run;
use tempfile::TempDir;

pub fn add_keeper_image(layout: &Path, name: &str) {
    let scratch = TempDir::new().unwrap();
    let script = r#"
            install -D "$0" root/usr/bin/lvscare
            ldd "$0" | grep -o '/[^ ]*' | xargs cp --dereference --parents -t root
            tar -C root -cf layer.tar .
            skopeo copy tarball:layer.tar "oci:$1:$2""#;
    let mut make = Command::new("sh");
    make.args(["-ec", script])
        .arg(crate::ipvs::agent())
        .arg(layout)
        .arg(name);
    make.current_dir(&scratch).run().success();
}

mod sweep {
    use std::{collections::BTreeSet, fs, net::SocketAddr};

    use kbundle_tests::{Guest, GuestFiles, Upstream, retry};
    use serde_json::Value;

    use super::*;

    const MANIFEST: &str = include_str!("../fixtures/lvscare-pod.json");
    const PAUSE: &str = "registry.k8s.io/pause:3.10.1";
    const NODE_IP: &str = "203.0.113.1";
    const DOWNLOADS: &str = "/var/tmp/downloads";

    fn container() -> Value {
        serde_json::from_str::<Value>(MANIFEST).unwrap()["spec"]["containers"][0].take()
    }

    /// The values that the manifest gives a flag.
    fn values(flag: &str) -> Vec<SocketAddr> {
        let arguments: Vec<String> = serde_json::from_value(container()["args"].take()).unwrap();
        let given = arguments
            .iter()
            .filter_map(|argument| argument.strip_prefix(flag)?.strip_prefix('='));
        given.map(|value| value.parse().unwrap()).collect()
    }

    fn node_files() -> GuestFiles {
        let (upstream, files) = (Upstream::start(), GuestFiles::new());
        let Upstream {
            kubernetes,
            containerd,
            ..
        } = &upstream;
        let archive = files.path(format!("{DOWNLOADS}/containerd.tar.gz"));
        for (url, path) in [
            (
                format!("https://dl.k8s.io/release/v{kubernetes}/bin/linux/amd64/kubelet"),
                &files.path("/usr/bin/kubelet"),
            ),
            (
                format!(
                    "https://github.com/opencontainers/runc/releases/download/v{}/runc.amd64",
                    kbundle_tests::RUNC
                ),
                &files.path("/usr/sbin/runc"),
            ),
            (
                format!(
                    "https://github.com/containerd/containerd/releases/download/v{containerd}/containerd-{containerd}-linux-amd64.tar.gz"
                ),
                &archive,
            ),
        ] {
            upstream.download(&url, path);
        }
        Command::new("gunzip").arg(archive).run().success();
        let images = files.path(format!("{DOWNLOADS}/images"));
        upstream.pull(PAUSE, &images);
        add_keeper_image(&images, container()["image"].as_str().unwrap());
        fs::write(
            files.path("/etc/kubernetes/manifests/lvscare.yaml"),
            MANIFEST,
        )
        .unwrap();
        files
    }

    /// TLS servers in a namespace of their own, each of which gives its address at `/name`.
    fn start_backends(guest: &Guest, backends: &[SocketAddr]) {
        let mut script = format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api -keyout /run/key -out /run/cert
             ip netns add backends
             ip link add cluster up type veth peer name cluster netns backends
             ip -n backends link set cluster up
             ip address add {NODE_IP}/32 dev cluster"
        );
        for (number, backend) in backends.iter().enumerate() {
            let ip = backend.ip();
            script += &format!(
                "
                ip route add {ip} dev cluster
                ip -n backends address add {ip} peer {NODE_IP} dev cluster
                mkdir /run/backend{number}; cd /run/backend{number}
                echo ok >readyz; echo {backend} >name
                systemd-run --unit backend{number} --same-dir --property CPUWeight=1000 ip netns exec backends \
                    openssl s_server -quiet -WWW -accept {backend} -key /run/key -cert /run/cert"
            );
        }
        guest.sh(&script);
    }

    fn wait_until_served_by(guest: &Guest, backends: &[SocketAddr]) {
        let script = format!(
            "curl -fksS --fail-early --max-time 10 'https://{}/name#[1-6]' ||
                 {{ journalctl --unit kubelet --lines 15; tail /var/log/pods/*/*/*; exit 1; }}",
            values("--vs")[0]
        );
        retry(&format!("the VIP leads to {backends:?}"), 300, || {
            let answers = guest.try_sh(&script).result()?;
            let as_expected = answers.lines().map(str::to_owned).collect::<BTreeSet<_>>()
                == backends.iter().map(ToString::to_string).collect();
            as_expected.then_some(()).ok_or(answers)
        });
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_kubelet_runs_the_static_pod_and_the_vip_works() {
        let (vip, backends) = (values("--vs")[0], values("--rs"));
        let guest = Guest::boot(node_files());
        start_backends(&guest, &backends);
        // On a node, the agent keeps this route.
        guest.sh(&format!("ip route add {} dev cluster", vip.ip()));
        let kubelet = include_str!("../fixtures/standalone-kubelet.sh");
        guest.sh(&format!(
            "cd {DOWNLOADS}; sandbox_image={PAUSE} node_ip={NODE_IP}\n{kubelet}"
        ));

        wait_until_served_by(&guest, &backends);
        guest
            .try_sh("ipvsadm --save -n")
            .success()
            .says(&format!("-A -t {vip} -s rr"));
        guest
            .try_sh("cat /proc/$(pgrep -x lvscare)/cgroup")
            .success()
            .says("0::/kubepods.slice/");

        guest.sh("systemctl stop backend0");
        wait_until_served_by(&guest, &backends[1..]);
        guest.sh("ipvsadm --clear");
        wait_until_served_by(&guest, &backends[1..]);
    }
}
