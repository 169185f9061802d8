//! Pulls that a node answers itself, with no registry at the site.

use kbundle_tests::{Host, retry};
use serde_json::json;

use crate::scenario::try_create;

fn create_pod(control_plane: &Host, node: &str, images: &[&str]) {
    let container = |(place, image)| json!({"name": format!("c{place}"), "image": image, "imagePullPolicy": "Always", "command": ["sleep", "3600"]});
    let containers = Vec::from_iter(images.iter().enumerate().map(container));
    let spec =
        json!({"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": containers});
    try_create(
        control_plane,
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pulls"}, "spec": spec}),
    )
    .success();
}

/// Asserts that a pod starts which pulls each of these anew.
#[track_caller]
pub fn run_always(control_plane: &Host, node: &str, images: &[&str]) {
    create_pod(control_plane, node, images);
    let ready = control_plane.try_kubectl("wait --for condition=Ready --timeout 60s pod/pulls");
    assert!(
        ready.succeeded(),
        "{}",
        control_plane.kubectl("describe pod pulls")
    );
    control_plane.kubectl("delete pod pulls");
}

#[track_caller]
fn fail_to_pull(control_plane: &Host, node: &str, image: &str) {
    create_pod(control_plane, node, &[image]);
    retry("the pull fails", 60, || {
        let reason = control_plane.kubectl("get pod pulls -o 'jsonpath={..waiting.reason}'");
        reason.contains("ImagePull").then_some(()).ok_or(reason)
    });
    control_plane.kubectl("delete pod pulls");
}

mod sweep {
    use std::fs;

    use kbundle_tests::{
        BUSYBOX, KUBERNETES, Lab, Pod, Run, Upstream, outside_tools, standard_bundle,
    };

    use super::*;
    use crate::upgrade::inventory_of;

    /// As the kubelet's collector does, with the unpacked layers.
    fn collect_busybox(host: &Host) {
        let ctr = "ctr -n k8s.io";
        retry("busybox's containers are gone", 120, || {
            let containers = host.sh(&format!("{ctr} containers ls"));
            (!containers.contains("busybox"))
                .then_some(())
                .ok_or(containers)
        });
        let layers = || host.sh(&format!("{ctr} snapshots ls | grep -c Committed"));
        let before = layers();
        host.sh(&format!("{ctr} images ls >/tmp/all; awk '/busybox/ {{ print $3 }}' /tmp/all | grep -Ff - /tmp/all | cut -d' ' -f1 | xargs {ctr} images rm --sync"));
        assert_ne!(layers(), before);
    }

    fn every_pull_of_a_bundled_image_succeeds(containerd: u32) {
        let (upstream, lab) = (Upstream::start_with(KUBERNETES, containerd), Lab::new());
        upstream.pull(BUSYBOX, &lab.path("layout"));
        let mut build = upstream.cached_build_command(&lab.path(""));
        lab.write(
            "kbundle.toml",
            upstream.manifest().replace(
                "images = [",
                "images = [{ name = 'site.example:5000/busybox', from = 'oci:layout' }, ",
            ),
        );
        build.run().success();
        let hosts = lab.boot_all(["cp1", "w1"]);
        let [cp1, w1] = &hosts;
        inventory_of(&lab, &hosts).write();
        lab.run("apply bundle.kb").success();

        let digests = upstream.digests(BUSYBOX);
        let [index, manifest] =
            [digests.index, digests.manifest].map(|digest| format!("busybox@{digest}"));
        run_always(
            cp1,
            "w1",
            &[BUSYBOX, "site.example:5000/busybox", &index, &manifest],
        );
        lab.run("status").success().never_says("never found");
        lab.run("apply bundle.kb").success().says("Nothing to do");
        for image in [BUSYBOX, &index] {
            collect_busybox(w1);
            run_always(cp1, "w1", &[image]);
        }
        lab.run("apply bundle.kb").success();

        let (crane, own) = (
            outside_tools().join("usr/bin/crane"),
            format!("127.0.0.1:301/{BUSYBOX}"),
        );
        let exported = lab.path("busybox.tar");
        w1.on_its_loopback(&crane, &format!("export {own} {}", exported.display()))
            .success();
        lab.command("tar")
            .arg("-tf")
            .arg(exported)
            .run()
            .success()
            .says("bin/sleep");
        w1.on_its_loopback(&crane, "catalog 127.0.0.1:301")
            .success()
            .says("registry.k8s.io/pause");
        w1.on_its_loopback(&crane, &format!("delete {own}"))
            .exits(1)
            .says("read-only");
        w1.on_its_loopback(
            "skopeo",
            &format!("inspect --tls-verify=false docker://{own}"),
        )
        .success()
        .says("\"1.37\"");
        w1.on_its_loopback(
            "skopeo",
            &format!(
                "copy --src-tls-verify=false docker://{own} oci:{}",
                lab.path("copy").display()
            ),
        )
        .success();
        assert_eq!(
            w1.sh("ss -Hltn sport = 301 | awk '{ print $4 }'"),
            "127.0.0.1:301"
        );

        fail_to_pull(cp1, "w1", "quay.io/nobody/listed:1");
        lab.run("status")
            .success()
            .says("never found")
            .says("quay.io/nobody/listed:1 (w1)");
        w1.sh(&format!(
            "ctr -n k8s.io images tag {BUSYBOX} quay.io/nobody/listed:1"
        ));
        lab.run("status").success().never_says("listed");

        w1.sh("systemctl stop kbundle-registry");
        Pod::create(cp1, "w1", BUSYBOX).wait_until_running();
        fail_to_pull(cp1, "w1", BUSYBOX);
        lab.run("status")
            .exits(1)
            .says("start kbundle-registry.service");
        lab.run("apply bundle.kb").success();
        w1.power_off();
        w1.power_on();
        run_always(cp1, "w1", &[BUSYBOX, &index]);
        let started = |unit| {
            w1.sh(&format!(
                "systemctl show -P ActiveEnterTimestampMonotonic {unit}"
            ))
            .parse::<u64>()
            .unwrap()
        };
        assert!(started("kbundle-registry") < started("kubelet"));
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn on_containerd_1() {
        every_pull_of_a_bundled_image_succeeds(1);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn on_containerd_2() {
        every_pull_of_a_bundled_image_succeeds(2);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_hosts_own_containerd_is_pointed_there_only_by_consent() {
        let lab = Lab::new();
        fs::copy(standard_bundle(), lab.path("bundle.kb")).unwrap();
        let hosts = lab.boot_all(["cp1", "w1"]);
        let [cp1, w1] = &hosts;
        w1.install_containerd(
            "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nrestrict_oom_score_adj = true\n",
        );
        w1.sh("mkdir -p /etc/containerd/certs.d/docker.io");
        w1.write(
            "/etc/containerd/certs.d/docker.io/hosts.toml",
            "[host.'http://127.0.0.1:9']\n",
        );
        let theirs = || {
            w1.sh("cd /etc/containerd; find . | sort; cat config.toml certs.d/docker.io/hosts.toml")
        };
        let before = theirs();
        inventory_of(&lab, &hosts).write();
        lab.run("apply bundle.kb")
            .success()
            .says("Left for a later run: w1: let its own containerd");
        assert_eq!(theirs(), before);
        fail_to_pull(cp1, "w1", BUSYBOX);
        lab.run("status")
            .success()
            .says("w1's containerd does not ask");

        lab.run("apply --yes bundle.kb")
            .success()
            .never_says("Left for");
        run_always(cp1, "w1", &[BUSYBOX]);
        w1.sh("echo '# later' >>/etc/containerd/config.toml");
        lab.run("apply bundle.kb").success().says("Nothing to do");
        lab.run("reset --confirm lab").success();
        assert_eq!(theirs().replace("# later\n", ""), before);
        w1.sh("systemctl is-active containerd; ! ctr -n k8s.io images ls | grep -e kbundle -e busybox");
    }
}
