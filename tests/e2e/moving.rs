//! Hosts get other addresses.

mod sweep {
    use std::fs;

    use kbundle_tests::{Host, Inventory, Lab, Run, prove_cluster};

    use crate::{
        scenario::Cluster,
        unattended::{expire_kubelet, shorten_certificates},
        years::{await_health, word_of},
    };

    const NODES: [&str; 4] = ["cp1", "cp2", "cp3", "w1"];

    fn renumber(lab: &Lab, inventory: &mut Inventory, host: &Host, ip: &str) {
        host.sh(&format!("ip -4 address flush dev eth0; ip address add {ip}/24 dev eth0; systemctl restart kbundle-upkeep kubelet"));
        let known = fs::read_to_string(lab.path("known_hosts")).unwrap();
        let key = known
            .lines()
            .find_map(|line| line.strip_prefix(&format!("{} ", host.ip)))
            .unwrap();
        lab.write("known_hosts", format!("{known}{ip} {key}\n"));
        inventory
            .set_host(host, &format!("address = '{ip}'"))
            .write();
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn some_hosts_move_and_then_all_to_another_network() {
        let cluster = Cluster::of(&NODES);
        let (lab, hosts, mut inventory) = (&cluster.lab, &cluster.hosts, cluster.inventory.clone());
        inventory.set("upgrade.return-timeout = '2m'").write();
        lab.run("readdress").success().says("Nothing to do");
        cluster.kubectl("label node cp2 own=label");
        let assert_works = || {
            prove_cluster(&hosts[1], &NODES);
            await_health(lab);
            cluster.apply("").success().says("Nothing to do");
            assert_eq!(hosts[0].node_field("cp2", ".metadata.labels.own"), "label");
        };

        renumber(lab, &mut inventory, &hosts[0], "10.77.0.21");
        renumber(lab, &mut inventory, &hosts[3], "10.77.0.24");
        cluster.apply("--yes").exits(3).says("kbundle readdress");
        lab.run("status").exits(1).says("kbundle readdress");
        lab.run("readdress").exits(3).says("--yes");
        lab.run("readdress --dry-run")
            .success()
            .says("10.77.0.11 → 10.77.0.21");
        lab.run("readdress --yes")
            .success()
            .never_says("fetch the latest data");
        assert_works();

        cluster.kubectl("create secret generic late --from-literal word=swordfish");
        lab.command("ip")
            .args("address add 10.78.0.1/24 dev lab".split(' '))
            .run()
            .success();
        // As after a journey.
        for host in hosts {
            host.sh("systemctl stop kubelet; pkill -9 '^(etcd|kube-.*|coredns)$' || true");
        }
        shorten_certificates(&hosts[1], "8760h");
        expire_kubelet(&hosts[1], &hosts[3]);
        for (host, last) in hosts.iter().zip(31..) {
            renumber(lab, &mut inventory, host, &format!("10.78.0.{last}"));
        }
        for command in ["kubeconfig", "reboot --dry-run"] {
            lab.run(command)
                .exits(3)
                .says("kbundle readdress")
                .never_says("must run");
        }
        lab.run_twice("readdress --yes", "move", 0.1).success();
        assert_eq!(word_of(&hosts[2], "late"), "swordfish");
        assert_works();
        for host in hosts {
            assert_eq!(host.sh("grep -rl '10[.]77[.]0[.]' /etc/kubernetes/*.conf /etc/kbundle /etc/hosts /etc/systemd/system || true"), "");
        }
    }
}
