//! The main job: a highly available cluster, from blank hosts to growing it with its first control plane dead.

use kbundle_tests::{BUSYBOX, Host, Lab, Pod, Run, Upstream, prove_cluster, retry};

use crate::{health, keeping, safeguards, secrets};

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn three_control_planes_and_two_workers() {
    let lab = Lab::new();
    let [cp1, cp2, cp3, w1, w2] = lab.boot_all(["cp1", "cp2", "cp3", "w1", "w2"]);
    let hosts = [&cp1, &cp2, &cp3, &w1, &w2];
    let mut inventory = lab.inventory();
    inventory
        .control_plane(&cp1)
        .control_plane(&cp2)
        .control_plane(&cp3)
        .worker(&w1)
        .worker(&w2);
    inventory.set_host(&w2, "ssh.user = 'ops'").write();

    let before = [cp1.files(), w1.files()];
    let planned = lab.apply(&["--dry-run", "--json"]).success().json("plan");
    lab.apply(&["--dry-run"])
        .success()
        .says("create the cluster")
        .says("set net.ipv4.ip_forward = 1");
    cp1.files().assert_same_as(&before[0]);
    w1.files().assert_same_as(&before[1]);

    let (applied, watched) = secrets::watch(&hosts, lab.apply_command(&["--json", "-vv"]).start());
    assert_eq!(
        applied.success().json("applied")[0]["steps"],
        planned[0]["steps"]
    );
    applied.says("cp2 | I").says("w1 | [kubelet-start]");
    watched.assert_nothing_leaked(&lab, &applied, &hosts);
    assert_eq!(cp1.join_credentials(), "");
    hosts
        .iter()
        .for_each(|host| assert_eq!(host.sh("ip route show default"), ""));
    prove_cluster(&cp2, &["cp1", "cp2", "cp3", "w1", "w2"]);

    images_are_pinned_and_answer_to_upstreams_digests(&cp1, &w1);
    large_layers_are_on_disk_once(&cp1);
    a_second_apply_does_nothing(&lab, &hosts);
    lab.run("status").success().says("etcd on cp3");
    safeguards::secrets_are_encrypted_at_rest(&cp2);
    safeguards::a_network_policy_is_refused(&cp3);
    assert!(!safeguards::a_stranger_reaches_a_pod(&lab, &cp1));
    keeping::swapped_addresses_stop_every_command(&lab, &inventory, [&w1, &w2]);

    for host in [&cp2, &cp3] {
        let names = host.sh("cat /proc/$(pgrep -x kube-proxy)/root/etc/hosts");
        assert!(
            names.contains(&format!("{} apiserver.cluster.local", host.ip)),
            "kube-proxy depends on a peer:\n{names}"
        );
    }
    cp1.power_off();
    [&w1, &w2].into_iter().for_each(reaches_the_api);
    health::status_names_the_dead(&lab, &cp1, &w1);
    let kubeconfig = lab.kbundle(["kubeconfig", "--hosts", "hosts.toml"]).text();
    assert!(kubeconfig.contains(&format!("server: https://{}:6443", cp2.ip)));
    w1.write("/tmp/kubeconfig", kubeconfig);
    w1.upload(&kubectl_directory(&lab), "/tmp");
    assert!(
        w1.sh("/tmp/kubectl --kubeconfig /tmp/kubeconfig get nodes")
            .contains("cp3")
    );

    let w3 = lab.boot("w3");
    inventory.worker(&w3).write();
    lab.apply(&[])
        .exits(1)
        .says("cp1: connect")
        .says("--exclude cp1")
        .says("Finished: cp2, cp3, w1, w2, w3");
    lab.apply(&["--exclude", "cp1"])
        .success()
        .says("Nothing to do");
    prove_cluster(&cp2, &["w3"]);

    // The first token and upload are long gone.
    assert_eq!(cp2.join_credentials(), "");
    cp1.power_on();
    let cp4 = lab.boot("cp4");
    inventory.control_plane(&cp4).write();
    lab.apply(&[]).success().says("use an odd number");
    assert_eq!(cp4.join_credentials(), "");
    prove_cluster(&cp4, &["cp1", "cp4", "w3"]);
    for worker in [&w1, &w2, &w3] {
        retry("the VIP to reach cp4", 30, || {
            worker.try_sh(&format!("nft list ruleset | sed -n '/^table .* kbundle/,/^}}/p' | grep dnat | grep -F {}", cp4.ip)).result()
        });
    }
}

fn kubectl_directory(lab: &Lab) -> std::path::PathBuf {
    let upstream = Upstream::start();
    let path = lab.write("bin/kubectl", "");
    upstream.download(
        &format!(
            "https://dl.k8s.io/release/v{}/bin/linux/amd64/kubectl",
            upstream.kubernetes
        ),
        &path,
    );
    lab.command("chmod").arg("+x").arg(&path).run().success();
    lab.path("bin")
}

/// Ten in a row, so that the VIP cannot have been lucky.
fn reaches_the_api(worker: &Host) {
    let ask = "curl --silent --show-error --fail --max-time 2 --cacert /etc/kubernetes/pki/ca.crt https://apiserver.cluster.local:6443/readyz";
    retry("the API, through the VIP", 60, || {
        worker
            .try_sh(&format!("for _ in $(seq 10); do {ask}; done"))
            .result()
    });
}

fn images_are_pinned_and_answer_to_upstreams_digests(control_plane: &Host, worker: &Host) {
    let images = worker.sh("ctr --namespace k8s.io images list");
    assert!(
        images
            .lines()
            .any(|row| row.starts_with("kbundle.invalid/pin/")
                && row.contains("io.cri-containerd.pinned=pinned"))
    );
    assert!(
        !images.contains("kube-apiserver") && !images.contains("etcd"),
        "a worker got a control plane's images"
    );
    assert!(!worker.try_sh("command -v kubectl").succeeded());

    let digests = Upstream::start().digests(BUSYBOX);
    assert_ne!(digests.index, digests.manifest);
    let pods = [digests.index, digests.manifest].map(|digest| {
        Pod::create(
            control_plane,
            &worker.name,
            &format!("busybox:1.37@{digest}"),
        )
    });
    pods.iter().for_each(Pod::wait_until_running);
    crate::pulling::run_always(control_plane, &worker.name, &[BUSYBOX]);
}

fn a_second_apply_does_nothing(lab: &Lab, hosts: &[&Host]) {
    // The pods of the checks before may still be ending.
    let lives = |host: &&Host| {
        host.sh("systemctl show --property Id,InvocationID containerd kubelet kbundle-upkeep kbundle-vip; pgrep 'kube-|etcd|coredns'")
    };
    let written =
        |host: &&Host| host.files_under(&["/etc", "/opt", "/usr/local", "/var/lib/kbundle"]);
    let before: Vec<_> = hosts
        .iter()
        .map(|host| (lives(host), written(host)))
        .collect();
    lab.apply(&[]).success().says("Nothing to do");
    for (host, (lived, files)) in hosts.iter().zip(before) {
        assert_eq!(lives(host), lived);
        written(host).assert_same_as(&files);
    }
}

fn large_layers_are_on_disk_once(host: &Host) {
    let content = "/var/lib/containerd/io.containerd.content.v1.content";
    let linked = host.sh(&format!("find {content} -type f -links 2"));
    // containerd's collector may take one at just the wrong moment, which is then copied.
    assert!(linked.lines().count() >= 3, "{linked}");
    assert!(!host.sh("ctr -n k8s.io content list").contains("gc.root"));
}
