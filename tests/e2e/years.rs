//! What a cluster needs over years: one address from outside, new keys, room in etcd, backups and the way back from a loss.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use kbundle_tests::{Host, Lab, Run, prove_cluster, retry, wait_until};

use crate::scenario::{Cluster, run_all};

const NODES: [&str; 4] = ["cp1", "cp2", "cp3", "w1"];
const FLOATING_IP: &str = "10.77.0.200";

/// A request to the host's own etcd.
pub fn ask_etcd(host: &Host, path: &str, body: &str) -> serde_json::Value {
    let curl =
        "cd /etc/kubernetes/pki/etcd; curl -sSf --cacert ca.crt --cert peer.crt --key peer.key";
    serde_json::from_str(&host.sh(&format!(
        "{curl} https://127.0.0.1:2379/v3/{path} -d '{body}'"
    )))
    .unwrap()
}

pub fn word_of(host: &Host, secret: &str) -> String {
    host.kubectl(&format!(
        "get secret {secret} -o 'jsonpath={{.data.word}}' | base64 -d"
    ))
}

pub fn await_health(lab: &Lab) {
    retry("status finds nothing wrong", 120, || {
        lab.run("status").result()
    });
}

fn holders(hosts: &[Host]) -> Vec<&Host> {
    let holds = |host: &&Host| {
        host.is_on()
            && host
                .sh("ip -o address")
                .contains(&format!("{FLOATING_IP}/"))
    };
    hosts.iter().filter(holds).collect()
}

/// The longest time in which a client on the operator's machine, with the kubeconfig `outside`, got no answer.
fn longest_gap(lab: &Lab, work: impl FnOnce()) -> Duration {
    let decode = r#"for part in certificate-authority client-certificate client-key; do awk "/$part-data/ {print \$2}" outside | base64 -d >$part; done"#;
    lab.command("sh").args(["-ec", decode]).run().success();
    let request = format!(
        "-sSf -o /dev/null -m 0.5 --cacert certificate-authority --cert client-certificate --key client-key https://{FLOATING_IP}:6443/api/v1/namespaces/default"
    );
    let (has_ended, ask) = (AtomicBool::new(false), || {
        lab.command("curl").args(request.split(' ')).run()
    });
    ask().success();
    thread::scope(|scope| {
        let client = scope.spawn(|| {
            let (mut last, mut longest) = (Instant::now(), Duration::ZERO);
            while !has_ended.load(Ordering::Relaxed) {
                let is_answered = ask().succeeded();
                longest = longest.max(last.elapsed());
                last = if is_answered { Instant::now() } else { last };
                thread::sleep(Duration::from_millis(50));
            }
            longest
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        has_ended.store(true, Ordering::Relaxed);
        outcome.unwrap();
        client.join().unwrap()
    })
}

fn a_client_outside_outlives_each_control_plane(cluster: &Cluster) {
    let (lab, hosts) = (&cluster.lab, &cluster.hosts[..3]);
    for (ip, cause) in [
        ("10.77.0.1", "another machine has"),
        ("10.77.0.12", "its own addresses"),
        ("10.78.0.5", "any of its networks"),
    ] {
        cluster
            .run_with_settings(&format!("cluster.floating-ip = '{ip}'"), |it| {
                it.apply("--yes")
            })
            .exits(3)
            .says(cause);
    }
    let mut inventory = cluster.inventory.clone();
    inventory
        .set(&format!("cluster.floating-ip = '{FLOATING_IP}'"))
        .write();
    lab.run("kubeconfig")
        .exits(1)
        .says("run `kbundle apply` first");
    cluster.apply("--yes").success();
    cluster.apply("").success().says("Nothing to do");
    lab.run("status").success();
    lab.write(
        "outside",
        lab.run("kubeconfig")
            .says(&format!("server: https://{FLOATING_IP}:6443"))
            .text(),
    );

    for host in hosts {
        // The others' services stop in turn, until this one has it.
        retry("it holds the address", 90, || match holders(hosts)[..] {
            [holder] if holder.name == host.name => Ok(()),
            [holder] => {
                Err(holder.sh("systemctl stop kbundle-maintenance; sleep 5; echo another has it"))
            }
            _ => Err("not exactly one has it".to_owned()),
        });
        hosts
            .iter()
            .for_each(|it| _ = it.sh("systemctl start kbundle-maintenance"));
        let gap = longest_gap(lab, || {
            host.power_off();
            thread::sleep(Duration::from_secs(12));
        });
        eprintln!(
            "without {}, the floating IP was silent for {gap:.1?}",
            host.name
        );
        assert_eq!(holders(hosts).len(), 1);
        // Five seconds, and the time limit of the last request that failed.
        assert!(gap < Duration::from_millis(5500), "{gap:?}");
        host.power_on();
        retry("it serves again", 120, || {
            host.try_kubectl("get --raw /readyz").result()
        });
    }

    // Clients still reach it, and its peers do not.
    let holder = holders(hosts)[0];
    holder.sh("nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; }; add rule ip cut in ip saddr 10.77.0.11-10.77.0.13 iifname eth0 drop'");
    wait_until("another holds it", 20, || {
        // In this order, both are seen only if both held it at once.
        let is_taken = holders(hosts).iter().any(|it| it.name != holder.name);
        assert!(
            !is_taken || holders(std::slice::from_ref(holder)).is_empty(),
            "two hold it"
        );
        is_taken
    });
    holder.sh("nft delete table ip cut");
    await_health(lab);

    inventory
        .set("cluster.endpoint = 'api.site.example:443'")
        .write();
    cluster.apply("--yes").success();
    lab.run("kubeconfig")
        .success()
        .says("server: https://api.site.example:443");
    let names = "openssl s_client -connect 10.77.0.12:6443 </dev/null | openssl x509 -noout -ext subjectAltName";
    retry("the name is in the certificate", 70, || {
        lab.command("sh")
            .args(["-c", &format!("{names} | grep DNS:api.site.example")])
            .run()
            .result()
    });
    cluster.inventory.write();
    cluster.apply("--yes").success();
    wait_until("nobody holds it", 10, || holders(hosts).is_empty());
}

fn the_key_changes_and_secrets_stay_readable(cluster: &Cluster) {
    let (lab, hosts) = (&cluster.lab, &cluster.hosts[..3]);
    cluster.kubectl("create secret generic rotated --from-literal word=swordfish");
    hosts[0].sh("for n in $(seq 20); do kubectl create secret generic many-$n; done");
    lab.run("rotate secrets-key").exits(3).says("--yes");
    lab.run("rotate secrets-key --yes --exclude cp3")
        .exits(3)
        .says("would not get the new key");
    // An API server that is away answers nothing. One without the key answers 500.
    let read = "while :; do kubectl get secret rotated 2>&1 | grep -i 'rotated \\|internal\\|transform'; sleep 2; done >/root/reads";
    for host in hosts {
        host.write("/root/read", read);
        host.sh("systemd-run --quiet --unit read --setenv HOME=/root sh /root/read");
    }
    lab.run_twice("rotate secrets-key --yes", "use-key", 3.0)
        .success()
        .says("cut off");
    for host in hosts {
        host.sh("systemctl stop read; grep -q Opaque /root/reads; ! grep -v Opaque /root/reads");
        host.sh("grep -qa secretbox:v1:key2 /var/lib/etcd/member/snap/db; grep -q key2 /etc/kubernetes/encryption/config.json; ! grep -al -e secretbox:v1:key1 -e '\"key1\"' /var/lib/etcd/member/snap/db /etc/kubernetes/encryption/config.json");
        assert_eq!(word_of(host, "rotated"), "swordfish");
    }
    cluster.apply("").success().says("Nothing to do");
}

fn a_full_etcd_is_relieved(cluster: &Cluster) {
    let (lab, cp1) = (&cluster.lab, &cluster.hosts[0]);
    let fill = || {
        cp1.sh("head -c 300000 /dev/urandom >/run/filler; ! for n in $(seq 150); do kubectl create configmap filler-$(date +%s)-$n --from-file=/run/filler >/dev/null || exit 0; done");
        _ = cluster.await_problem("kbundle apply --repair");
    };
    let mut inventory = cluster.inventory.clone();
    inventory.set("upgrade.return-timeout = '3m'").write();
    fill();
    thread::sleep(Duration::from_secs(5));
    assert_eq!(holders(&cluster.hosts).len(), 1);
    cluster.apply("--yes").exits(3).says("out of quota");
    // A repair makes room while there are free pages, and then the data alone is too large.
    let is_stuck = (0..4).any(|_| {
        let repair = cluster.apply("--repair");
        if repair.succeeded() {
            fill()
        } else {
            repair.exits(1).says("data alone takes");
        }
        !repair.succeeded()
    });
    assert!(is_stuck);
    cp1.sh("kubectl get configmap -o name | grep filler | xargs kubectl delete --wait=false");
    cluster.apply("--repair").success();
    cluster.kubectl("create configmap repaired");

    fill();
    inventory
        .set("cluster.etcd.args.quota-backend-bytes = '200000000'")
        .write();
    cluster.apply("--yes").success();
    cluster.kubectl("create configmap raised --from-file=/run/filler");
    lab.run("status").success().says("of 200 MB");
    prove_cluster(cp1, &NODES);
}

fn backups_are_dated_encrypted_and_need_no_quorum(cluster: &Cluster) {
    let (lab, [cp1, cp2, cp3]) = (&cluster.lab, cluster.hosts.first_chunk().unwrap());
    let sh = |script: &str| lab.command("sh").args(["-ec", script]).run().text();
    let recipients = sh(
        "mkdir dated; age-keygen -o age.key; ssh-keygen -qN '' -t ed25519 -f ssh.key; echo \"['$(age-keygen -y age.key)', '$(cat ssh.key.pub)']\"",
    );
    let secret = sh("grep AGE-SECRET age.key");
    cluster
        .run_with_settings(&format!("backup.recipients = ['{secret}']"), |_| {
            lab.run("backup -o dated")
        })
        .exits(2)
        .never_says(&secret);

    cluster.kubectl("create configmap without-quorum");
    [cp1, cp3].into_iter().for_each(Host::power_off);
    lab.run("backup -o live.backup")
        .success()
        .says("the data that cp2 has");
    // After a reboot its etcd serves nobody.
    cp2.power_off();
    cp2.power_on();
    retry("containerd runs", 60, || {
        cp2.try_sh("pgrep -x etcd").result()
    });
    cluster
        .run_with_settings(&format!("backup.recipients = {recipients}"), |_| {
            lab.run("backup -o dated")
        })
        .success()
        .says("dated/lab_2");
    cp2.sh("test ! -e /var/lib/kbundle/store-v1/etcd-copy; test $(pgrep -cx etcd) -le 1");
    [cp1, cp3].into_iter().for_each(Host::power_on);
    sh("mv dated/lab_*Z.backup.age sealed; ! grep -qa 'PRIVATE KEY' sealed");
    for open in [
        "cat live.backup",
        "age -d -i age.key sealed",
        "age -d -i ssh.key sealed",
    ] {
        sh(&format!(
            "rm -rf x; mkdir x; {open} | tar -xC x; cd x; sha256sum -c --quiet SHA256SUMS; grep -qa without-quorum etcd.db"
        ));
    }
    await_health(lab);
    lab.run("restore sealed --dry-run")
        .exits(3)
        .says("--identity");
    lab.run("restore sealed --dry-run -i id_ed25519")
        .exits(3)
        .says("no --identity opens it");
    for key in ["age.key", "ssh.key"] {
        lab.run(&format!("restore sealed --dry-run -i {key}"))
            .success();
    }
}

fn the_last_control_plane_brings_everything_back(cluster: &Cluster) {
    let (lab, [cp1, cp2, cp3]) = (&cluster.lab, cluster.hosts.first_chunk().unwrap());
    cluster
        .inventory
        .clone()
        .set("upgrade.return-timeout = '5m'")
        .write();
    lab.run("restore --from-host cp2 --confirm lab")
        .exits(3)
        .says("the cluster serves");
    cp1.kubectl("create secret generic late --from-literal word=marlin");
    thread::sleep(Duration::from_secs(1));
    [cp1, cp2, cp3].into_iter().for_each(Host::power_off);
    [cp1, cp3].into_iter().for_each(|host| lab.reinstall(host));
    cp2.power_on();
    cp2.sh("rm -rf /var/lib/kbundle/store-v1/backups");
    retry("containerd runs", 60, || {
        cp2.try_sh("pgrep -x etcd").result()
    });
    lab.run("restore --from-host cp1 --confirm lab")
        .exits(3)
        .says("neither etcd's data nor a backup");
    lab.run_twice("restore --from-host cp2 --confirm lab", "init", 0.5)
        .success();
    assert_eq!(word_of(cp3, "late"), "marlin");
    prove_cluster(cp1, &NODES);
}

mod sweep {
    use kbundle_tests::standard_bundle;

    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn three_control_planes_come_through() {
        run_all(
            || Cluster::of(&NODES),
            &[
                ("floating IP", a_client_outside_outlives_each_control_plane),
                ("rotation", the_key_changes_and_secrets_stay_readable),
                ("backups", backups_are_dated_encrypted_and_need_no_quorum),
                ("from a host", the_last_control_plane_brings_everything_back),
            ],
        );
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn etcd_runs_out_of_quota() {
        a_full_etcd_is_relieved(&Cluster::with(
            &NODES,
            standard_bundle(),
            |_, _, inventory| {
                inventory.set(&format!("cluster.etcd.args.quota-backend-bytes = '25000000'\ncluster.floating-ip = '{FLOATING_IP}'"));
            },
        ));
    }
}
