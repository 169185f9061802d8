//! What control planes do with nobody there.

use kbundle_tests::Host;

/// Has the cluster's CAs sign a control plane's certificates anew, to last so long. Nothing is restarted.
pub fn shorten_certificates(host: &Host, life: &str) {
    let config = format!(
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\nlocalAPIEndpoint: {{advertiseAddress: {}}}\n---\n\
         apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: {}\n\
         encryptionAlgorithm: ECDSA-P256\ncertificateValidityPeriod: {life}\n",
        host.ip,
        host.sh("kubeadm version -o short")
    );
    host.write("/root/brief.yaml", config);
    host.sh("kubeadm certs renew all --config /root/brief.yaml");
}

/// Gives a kubelet a certificate that lasts a second, from a control plane whose own were shortened.
pub fn expire_kubelet(signer: &Host, host: &Host) {
    let pem = signer.sh(&format!(
        "kubeadm kubeconfig user --config /root/brief.yaml --org system:nodes --client-name system:node:{} --validity-period 1s |
         sed -n 's/.*client-.*-data: //p' | while read -r data; do echo $data | base64 -d; done",
        host.name
    ));
    host.write(
        "/var/lib/kubelet/pki/kubelet-client-current.pem",
        pem + "\n",
    );
}

mod sweep {
    use std::{
        thread,
        time::{Duration, Instant},
    };

    use kbundle_tests::{Traffic, prove_cluster, retry, standard_bundle};

    use super::*;
    use crate::{
        scenario::Cluster,
        years::{ask_etcd, await_health, word_of},
    };

    const NODES: [&str; 4] = ["cp1", "cp2", "cp3", "w1"];

    fn count_in_journal(host: &Host, words: &str) -> usize {
        host.sh("journalctl -u kbundle-maintenance -o cat")
            .matches(words)
            .count()
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn eight_minute_certificates_serve_for_half_an_hour() {
        let cluster = Cluster::with(&NODES, standard_bundle(), |_, _, inventory| {
            inventory.set("merge.cluster.certificateValidityPeriod = '8m'\nbackup = { interval = '4m', keep = 3 }\ncluster.floating-ip = '10.77.0.200'");
        });
        let (control_planes, w1) = (&cluster.hosts[..3], &cluster.hosts[3]);
        let (traffic, began) = (Traffic::start(&control_planes[0], w1), Instant::now());
        // The API server compacts what was deleted within ten minutes.
        control_planes[0].sh("head -c 700000 /dev/urandom >/run/filler; kubectl create namespace bulk
            for n in $(seq 180); do kubectl -n bulk create configmap filler-$n --from-file=/run/filler; done; kubectl delete namespace bulk --wait=false");
        let size = |host| {
            ask_etcd(host, "maintenance/status", "{}")["dbSize"]
                .as_str()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        assert!(size(&control_planes[0]) > 120_000_000);
        while began.elapsed() < Duration::from_secs(30 * 60) {
            thread::sleep(Duration::from_secs(10));
            assert_eq!(
                w1.sh("grep -B2 lost /root/ask-*.log || true"),
                "",
                "after {:?}",
                began.elapsed()
            );
        }
        traffic.assert_nothing_was_lost();
        for host in control_planes {
            let (renewals, defragmentations) = (
                count_in_journal(host, "renewed the"),
                count_in_journal(host, "defragmented"),
            );
            eprintln!(
                "{}: {renewals} renewals, {defragmentations} defragmentations, {} bytes",
                host.name,
                size(host)
            );
            assert!((4..=6).contains(&renewals) && size(host) < 60_000_000);
            retry("it keeps three backups", 20, || {
                host.try_sh("test $(ls /var/lib/kbundle/store-v1/backups | wc -l) = 3")
                    .result()
            });
        }
        await_health(&cluster.lab);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn control_planes_that_boot_with_expired_certificates_mend_themselves() {
        let cluster = Cluster::with(&NODES[..3], standard_bundle(), |_, _, inventory| {
            _ = inventory.set("cluster.profile = 'cis'")
        });
        let (lab, hosts) = (&cluster.lab, &cluster.hosts);
        for host in hosts {
            host.sh("systemctl stop kbundle-maintenance");
            shorten_certificates(host, "1s");
            expire_kubelet(host, host);
        }
        hosts.iter().for_each(Host::power_off);
        hosts.iter().for_each(Host::power_on);
        for host in hosts {
            retry("it has mended itself", 240, || {
                (count_in_journal(host, "renewed the") == 1)
                    .then_some(())
                    .ok_or(host.sh("journalctl -u kbundle-maintenance"))
            });
            assert_eq!(host.sh("find /etc/kubernetes -type f -perm /077"), "");
        }
        await_health(lab);
        prove_cluster(&hosts[0], &NODES[..3]);

        // A third of a year is 121 days.
        let days_left = |host: &Host| {
            host.sh("kubeadm certs check-expiration | awk '$1 == \"apiserver\" {print $7}'")
        };
        for (host, life) in hosts.iter().zip(["2880h", "3000h"]) {
            host.sh("systemctl stop kbundle-maintenance");
            shorten_certificates(host, life);
        }
        cluster.apply("--yes").success();
        assert_eq!(
            [days_left(&hosts[0]), days_left(&hosts[1])],
            ["364d", "124d"]
        );
        assert_eq!(
            count_in_journal(&hosts[0], "renewed the"),
            1,
            "it was the service, and not `apply`"
        );

        hosts[2].sh("systemctl stop kbundle-maintenance");
        shorten_certificates(&hosts[2], "2880h");
        hosts[2].sh("mv /etc/kubernetes/pki/ca.key /root; systemctl start kbundle-maintenance");
        cluster
            .await_problem("it cannot renew its certificates")
            .says("ca.key");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_control_plane_is_restored_from_its_own_backups() {
        let cluster = Cluster::with(&["cp1"], standard_bundle(), |_, hosts, _| {
            hosts[0].shrink_disk(4000)
        });
        let (lab, cp1, mut inventory) =
            (&cluster.lab, &cluster.hosts[0], cluster.inventory.clone());
        let count = |directory: &str| {
            cp1.sh(&format!(
                "ls {directory} | grep -c '^lab_cp1_.*backup$' || true"
            ))
        };
        let await_count = |directory, wanted: &str| {
            retry("so many backups are kept", 60, || {
                Some(count(directory))
                    .filter(|it| it != wanted)
                    .map_or(Ok(()), Err)
            })
        };
        inventory
            .set("upgrade.return-timeout = '5m'\nbackup = { interval = '5s', keep = 3 }")
            .write();
        cluster.apply("").success();
        await_count("/var/lib/kbundle/store-v1/backups", "3");
        lab.run("status")
            .success()
            .says("Newest backup: 0m old, on cp1");
        // Above the kubelet's threshold, and within the margin.
        cp1.sh("fallocate -l $(($(stat -f -c '(%a - %b * 155 / 1000) * %S' /var))) /var/filler");
        await_count("/var/lib/kbundle/store-v1/backups", "1");
        _ = cluster.await_problem("has no room");
        cp1.sh("rm /var/filler; touch /srv/file; mkdir /srv/backups; echo mine >/srv/backups/own.backup");

        inventory
            .set("backup.directory = '/srv/file/backups'")
            .write();
        cluster.apply("").exits(1).says("/srv/file/backups");
        inventory.set("backup.directory = '/srv/backups'").write();
        cp1.sh("cp /etc/fstab /root; echo 'server:/backups /srv/backups nfs noauto' >>/etc/fstab");
        cluster.apply("").exits(1).says("is not mounted");
        cp1.sh("cp /root/fstab /etc");
        cluster.apply("").success();
        cp1.kubectl("create secret generic kept --from-literal word=swordfish");
        lab.run("backup -o before-rotation.backup").success();
        lab.run("rotate secrets-key --yes").success();
        // By hand, so that only the manifest shows it.
        cp1.sh("cd /etc/kubernetes; sed 's|^    - --leader-elect=.*|&\\n    - --v=1|' manifests/kube-scheduler.yaml >new; mv new manifests/kube-scheduler.yaml; rm /srv/backups/lab_*");
        await_count("/srv/backups", "3");
        cp1.sh("grep -q mine /srv/backups/own.backup; test -z \"$(find /srv/backups -name 'lab_*' -perm /077)\"; systemctl stop kubelet; pkill -9 -x etcd; rm -r /var/lib/etcd/member");
        lab.run("restore --from-host cp1 --confirm lab")
            .success()
            .says("/srv/backups/lab_cp1_");
        assert_eq!(word_of(cp1, "kept"), "swordfish");
        cp1.sh("grep -e --v=1 /etc/kubernetes/manifests/kube-scheduler.yaml");
        lab.run("restore before-rotation.backup --confirm lab")
            .success();
        assert_eq!(word_of(cp1, "kept"), "swordfish");
        prove_cluster(cp1, &["cp1"]);
    }
}
