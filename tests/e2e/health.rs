//! `status`, `apply --repair`, `certs` and `support`.

use std::{fs, os::unix::fs::PermissionsExt};

use kbundle_tests::{Host, Lab, Output, Run};
use serde_json::Value;

const KUBELET: &str = "/opt/kbundle/current/bin/kubelet";
const KEYS: &str = "sed -sn 2p /etc/kubernetes/pki/*.key /etc/kubernetes/pki/etcd/*.key /var/lib/kubelet/pki/kubelet.key
    sed -n 's/.*client-key-data: //p' /etc/kubernetes/*.conf
    grep -A1 'BEGIN.*PRIVATE' /var/lib/kubelet/pki/kubelet-client-current.pem | tail -n 1";

/// The problems in a result, each as `name: hosts`, sorted.
fn problems(output: &Output, kind: &str) -> Vec<String> {
    let describe = |problem: &Value| {
        let hosts = problem["hosts"].as_array().unwrap().iter();
        let hosts: Vec<_> = hosts.filter_map(Value::as_str).collect();
        format!("{}: {}", problem["name"].as_str().unwrap(), hosts.join(" "))
    };
    let result = &output.json(kind)[0];
    let mut found: Vec<_> = result["problems"]
        .as_array()
        .unwrap()
        .iter()
        .map(describe)
        .collect();
    found.sort();
    found
}

/// Changes one byte and keeps the size. The last byte of a program is one that it runs without.
fn damage(host: &Host, path: &str, first_byte: bool) {
    let at = if first_byte {
        "0"
    } else {
        "$(($(stat -c %s $file) - 1))"
    };
    host.sh(&format!(
        "file=$(realpath {path}); cp -p $file $file.new
         printf '#' | dd of=$file.new bs=1 seek={at} conv=notrunc status=none; mv $file.new $file"
    ));
}

fn kubelets_life(host: &Host) -> String {
    host.sh("systemctl show --property InvocationID kubelet")
}

/// Runs `support`, and gives the archive's directory once none of `secrets` has been found in it.
#[track_caller]
fn support(lab: &Lab, secrets: &[String]) -> std::path::PathBuf {
    lab.run("support -o support.tgz").success();
    assert_eq!(
        lab.path("support.tgz")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    assert!(secrets.len() > 10 && secrets.iter().all(|secret| secret.len() > 8));
    lab.write("secrets", secrets.join("\n"));
    let sh = |script| lab.command("sh").args(["-c", script]).run();
    sh("rm -rf kbundle-support && tar -xzf support.tgz").success();
    let search = "grep -rlF -f secrets kbundle-support";
    sh(search).exits(1);
    // The search must be able to find one.
    lab.write("kbundle-support/planted", secrets.last().unwrap());
    assert_eq!(sh(search).text(), "kbundle-support/planted");
    lab.path("kbundle-support")
}

fn keys(control_plane: &Host) -> Vec<String> {
    control_plane.sh(KEYS).lines().map(str::to_owned).collect()
}

/// For a cluster that has just been made.
fn a_sound_cluster_says_so_and_damage_is_mended(lab: &Lab, control_plane: &Host, worker: &Host) {
    let table = lab.run("status").success().says("Last run: apply").text();
    eprintln!("{table}");
    assert!(
        table
            .lines()
            .take_while(|line| !line.is_empty())
            .all(|line| line.len() <= 80),
        "{table}"
    );
    let listed = lab.run("certs --json").success().json("certificates");
    let of_worker = listed[0]["certificates"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["host"] == *worker.name);
    assert_eq!(
        of_worker.map(|it| &it["name"]).collect::<Vec<_>>(),
        ["ca", "kubelet-client", "kubelet-serving"]
    );

    let (life, hash) = (kubelets_life(worker), format!("sha256sum {KUBELET}"));
    let sound = worker.sh(&hash);
    damage(worker, KUBELET, false);
    let status = lab.run("status --json");
    assert_eq!(
        problems(status.exits(1), "status"),
        [format!("damage: {}", worker.name)],
        "{status}"
    );
    lab.apply(&["--repair", "--limit", &worker.name]).success();
    assert_eq!((worker.sh(&hash), kubelets_life(worker)), (sound, life));

    let archive = support(lab, &keys(control_plane));
    let log = fs::read_to_string(archive.join(format!("hosts/{}/logs/kubelet.log", worker.name)));
    assert!(log.unwrap().contains("Started kubelet"));
}

pub fn status_names_the_dead(lab: &Lab, dead: &Host, worker: &Host) {
    let output = lab.run("status --json");
    let status = &output.exits(1).json("status")[0];
    let row = |host: &Host| {
        let mut rows = status["hosts"].as_array().unwrap().iter();
        rows.find(|row| row["name"] == *host.name).unwrap()
    };
    assert_eq!(row(dead)["reachable"], false, "{output}");
    assert_eq!(row(worker)["ready"], true, "{output}");
    assert_eq!(
        row(worker)["vip-backends"][format!("{}:6443", dead.ip)],
        false,
        "{output}"
    );
}

mod sweep {
    use kbundle_tests::{prove_cluster, retry, wait_until};

    use super::*;

    const SETTINGS: &str = r#"
        [cluster]
        profile = "cis"
        etcd.args.initial-cluster-token = "argument-s3cret"
        api-server.files = [{ from = "mounted", to = "/etc/site/mounted" }]

        [merge]
        cluster.certificateValidityPeriod = "2400h"
        cluster.apiServer.extraEnvs = [{ name = "SITE", value = "environment-s3cret" }]
        containerd.plugins."io.containerd.grpc.v1.cri".registry.configs."site.example".auth = { username = "u", password = "registry-s3cret" }
    "#;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_cluster_is_examined_mended_and_renewed() {
        let lab = Lab::new();
        let [cp1, cp2, w1] = lab.boot_all(["cp1", "cp2", "w1"]);
        let hosts = [&cp1, &cp2, &w1];
        lab.write("mounted", "mounted-s3cret");
        let mut inventory = lab.inventory();
        inventory
            .control_plane(&cp1)
            .control_plane(&cp2)
            .worker(&w1)
            .set(SETTINGS)
            .write();
        lab.run("status").exits(1).says("cp1, cp2, w1: not-joined");
        lab.apply(&[]).success();

        a_sound_cluster_says_so_and_damage_is_mended(&lab, &cp1, &w1);
        inventory.clone().remove(&w1).write();
        lab.run("status").exits(1).says("w1: not-listed");
        inventory.write();
        all_kinds_of_damage_are_mended(&lab, &w1);
        a_renewal_needs_the_keys_and_resumes(&lab, &cp1, &cp2);

        expire_everything(&hosts);
        // Its kubelet no longer starts, so nothing runs there. On cp2 everything runs on.
        cp1.power_off();
        status_without_the_api(&lab, &w1);
        cp1.power_on();
        w1.sh("systemctl restart kubelet");
        lab.run("certs")
            .exits(1)
            .says("kubelet-client")
            .says("kbundle certs --renew");
        support_holds_no_secret(&lab, &cp1, &cp2);

        lab.run("certs --renew --yes --timings")
            .success()
            .says("Renewed the certificates of 3 hosts")
            .printed()
            .lines()
            .for_each(|line| eprintln!("{line}"));
        assert_eq!(cp1.join_credentials(), "");
        for host in [&cp1, &cp2] {
            host.sh("systemctl enable --now kbundle-maintenance");
        }
        prove_cluster(&cp2, &["cp1", "cp2", "w1"]);
        retry("status finds nothing wrong", 60, || {
            lab.run("status").result()
        });
        for host in hosts {
            let open = "find /etc/kubernetes /var/lib/kubelet/pki -type f -perm /077 -o -name 'bootstrap-*'";
            assert_eq!(host.sh(open), "", "on {}", host.name);
        }
        // The inventory's period holds although the cluster could not be asked.
        lab.run("certs").success().says(" 99d");
    }

    fn all_kinds_of_damage_are_mended(lab: &Lab, worker: &Host) {
        let blob = worker.sh("cd /var/lib/kbundle/store-v1/blobs; echo $PWD/$(sha256sum </opt/cni/bin/bridge | cut -c -64)");
        let (ctr, agent) = (
            "/opt/kbundle/current/bin/ctr",
            "/opt/kbundle/bin/kbundle-agent",
        );
        let paths = [KUBELET, ctr, agent, "/opt/cni/bin/bridge", &blob];
        let hash = format!(
            "sha256sum {} /etc/kbundle/kubelet.conf.d/*",
            paths.join(" ")
        );
        let sound = worker.sh(&hash);
        paths
            .iter()
            .for_each(|&path| damage(worker, path, path == ctr));
        worker.sh("systemctl restart kubelet");
        wait_until("the kubelet listens", 30, || {
            worker.sh("ss -ltn").contains(":10250")
        });

        let (damaged, life) = (worker.sh(&hash), kubelets_life(worker));
        lab.run("status")
            .exits(1)
            .says("bin/ctr has changed")
            .says("bridge has changed")
            .says("bin/agent-")
            .says("kubelet.service runs");
        lab.apply(&["--repair", "--dry-run"])
            .success()
            .says("deliver and verify 1 pack")
            .says("[disruptive]");
        lab.apply(&["--repair"]).exits(3).says("--yes");
        assert_eq!(worker.sh(&hash), damaged);
        lab.apply(&["--repair", "--yes"]).success();
        assert_eq!(worker.sh(&hash), sound);
        assert_ne!(kubelets_life(worker), life);

        worker.sh("chmod 644 /etc/kbundle/kubelet.conf.d/*");
        let status = lab.run("status --json");
        assert_eq!(
            problems(status.says("change /etc/kbundle/kubelet.conf.d"), "status"),
            ["drift: w1"]
        );
        worker.sh("chmod 600 /etc/kbundle/kubelet.conf.d/*");
    }

    /// When the certificates that a control plane presents now expire: the API server's, etcd's two and the kubelet's.
    fn served(lab: &Lab, host: &Host) -> [String; 4] {
        [6443, 2379, 2380, 10250].map(|port| {
            let ask = format!("openssl s_client -connect {}:{port} </dev/null 2>/dev/null | openssl x509 -noout -enddate", host.ip);
            retry("a certificate is presented", 30, || lab.command("sh").args(["-c", &ask]).run().result())
        })
    }

    fn a_renewal_needs_the_keys_and_resumes(lab: &Lab, cp1: &Host, cp2: &Host) {
        let before = [cp1, cp2].map(|host| served(lab, host));
        cp2.sh("mv /etc/kubernetes/pki/ca.key /root");
        assert_eq!(
            lab.run("certs --renew --yes --json").exits(3).blockers(),
            ["ca-key: cp2"]
        );
        cp2.sh("mv /root/ca.key /etc/kubernetes/pki");
        lab.run("certs --renew").exits(3).says("--yes");

        // It would finish the renewal by itself.
        cp2.sh("systemctl stop kbundle-maintenance");
        let mut run = lab.kbundle_command(["certs", "--renew", "--yes"]).start();
        wait_until("cp1's components are done", 120, || {
            assert!(run.is_running(), "{}", run.printed());
            cp1.try_sh("grep -q '\"kubelet\"' /var/lib/kbundle/renewal.json")
                .succeeded()
        });
        let _killed = run.kill();
        let renewed = served(lab, cp1);
        lab.run("certs").exits(1).says("has not finished");
        // As a cut in the middle of kubeadm's writing leaves it.
        cp2.sh(": >/etc/kubernetes/scheduler.conf");
        lab.run("certs --renew --yes").success().says("cut off");

        let after = [cp1, cp2].map(|host| served(lab, host));
        assert_eq!(after[0][..3], renewed[..3], "cp1 was renewed twice");
        for (before, after) in before.iter().flatten().zip(after.iter().flatten()) {
            assert_ne!(before, after);
        }
        lab.run("certs").success();
    }

    /// Has the cluster's CAs sign certificates that last a second.
    fn expire_everything(hosts: &[&Host; 3]) {
        for host in &hosts[..2] {
            host.sh("systemctl disable --now kbundle-maintenance");
            crate::unattended::shorten_certificates(host, "1s");
        }
        hosts
            .iter()
            .for_each(|host| crate::unattended::expire_kubelet(hosts[0], host));
    }

    fn status_without_the_api(lab: &Lab, worker: &Host) {
        worker.sh(&format!("ln {KUBELET} /opt/kubelet"));
        damage(worker, KUBELET, false);
        let status = lab.run("status");
        eprintln!("{}", status.stdout);
        status
            .exits(1)
            .says("cp1: connect")
            .says("cp2: certificates: expired: apiserver")
            .says("cp2: etcd")
            .says("w1: damage")
            .never_says("waiting");
        worker.sh(&format!("mv /opt/kubelet {KUBELET}"));
    }

    fn support_holds_no_secret(lab: &Lab, cp1: &Host, cp2: &Host) {
        let mut secrets = [keys(cp1), keys(cp2)].concat();
        secrets.push(cp1.sh(
            r#"sed -n 's/.*"secret": "\(.*\)".*/\1/p' /etc/kubernetes/encryption/config.json"#,
        ));
        secrets.extend(
            ["argument", "environment", "registry", "mounted"].map(|kind| format!("{kind}-s3cret")),
        );
        cp2.sh("grep -rq argument-s3cret /var/log/pods/*etcd*; grep -q registry-s3cret /etc/containerd/config.toml");
        let archive = support(lab, &secrets);
        let read = |name: &str| fs::read_to_string(archive.join(name)).unwrap();
        assert!(read("status.txt").contains("expired"));
        assert!(read("hosts.toml").contains("site.example"));
        assert!(
            read("hosts/cp2/files/etc/kubernetes/manifests/etcd.yaml")
                .contains("--initial-cluster-token=[secret]")
        );
        assert!(read("hosts/cp1/logs/kubelet.log").contains("expired"));
    }
}
