//! Hosts with what an earlier install or the site left on them, and hosts that change under a cluster.

mod sweep {
    use kbundle_tests::{
        BUSYBOX, Host, Lab, Pod, Run, bundle_of, prove_cluster, retry, standard_bundle,
    };
    use serde_json::json;

    use crate::{
        probing::dead_webhook,
        scenario::{Cluster, run_all},
    };

    const RESOLVED: &str = "/run/systemd/resolve/resolv.conf";

    /// On 1.31, whose kubelet takes its resolver only from a flag.
    fn start() -> Cluster {
        let bundle = bundle_of("1.31.4");
        Cluster::with(&["cp1", "w1"], &bundle, |lab, hosts, inventory| {
            let [cp1, w1] = hosts else { unreachable!() };
            let corefile = std::fs::read_to_string(lab.path("Corefile")).unwrap();
            lab.write(
                "Corefile",
                corefile + "site.example:53 {\n    forward . /etc/resolv.conf\n}\n",
            );
            cp1.sh("update-alternatives --set iptables /usr/sbin/iptables-legacy; iptables -P FORWARD DROP
                    iptables -A INPUT ! -i cni0 -j ACCEPT; iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT; iptables -A INPUT -j REJECT");
            cp1.write("/etc/resolv.conf", "nameserver 127.0.0.53\n");
            cp1.write(RESOLVED, "nameserver 10.77.0.1\n");
            w1.write(
                "/etc/resolv.conf",
                "nameserver 127.0.0.1\nnameserver 10.77.0.1\nsearch a.example b.example\n",
            );
            w1.write(
                "/etc/systemd/system/kubelet.service.d/proxy.conf",
                "[Service]\nEnvironment=HTTPS_PROXY=http://127.0.0.1:9\n",
            );
            w1.write(
                "/etc/kubernetes/manifests/kube-sealos-lvscare.yaml",
                "{metadata: {name: lvscare}, spec: {containers: [{args: [--vs, '10.103.97.2:6443']}]}}",
            );
            w1.write(
                "/run/systemd/system/kubelet.service.d/docker.conf",
                "[Unit]\nRequires=cri-docker.socket\n",
            );
            w1.sh("iptables -A FORWARD -j REJECT --reject-with icmp-host-prohibited; iptables -A FORWARD -p udp -j ACCEPT
                   iptables-legacy -P FORWARD DROP; iptables-legacy -t nat -N KUBE-SERVICES
                   ip route add blackhole 10.96.0.0/16; ip route add blackhole default table 100; ip rule add to 10.128.0.0/9 lookup 100
                   ip route add blackhole 10.244.0.0/26; ip route add 10.244.1.0/24 via 10.77.0.99
                   nft 'table inet site { chain forward { type filter hook forward priority 0; policy drop; ct state established accept; }; }'");
            inventory.write();
            let refused = lab.run_with("apply --json", &bundle);
            assert_eq!(refused.exits(3).blockers(), ["leftovers: w1"; 8]);
            w1.sh("rm /etc/kubernetes/manifests/* /run/systemd/system/kubelet.service.d/*");
            refused.follow_remedies();
        })
    }

    fn resolver_of_pods(cp1: &Host, node: &str) -> String {
        let pod = Pod::create(cp1, node, BUSYBOX);
        pod.wait_until_running();
        pod.try_sh("cat /etc/resolv.conf").text()
    }

    /// What a power cut leaves in the middle of an import, made by hand.
    fn layers_that_were_not_synced_are_unpacked_again(cluster: &Cluster) {
        let w1 = &cluster.hosts[1];
        let program = "/var/lib/containerd/*.overlayfs/snapshots/*/fs/bin/busybox";
        let import = || {
            w1.sh(&format!("ctr -n k8s.io images rm {BUSYBOX}"));
            cluster.apply("").success().says("import");
        };
        let is_whole = || w1.try_sh(&format!("test -s {program}")).succeeded();
        w1.sh(&format!("truncate --size 0 {program}"));
        import();
        assert!(!is_whole(), "containerd notices by itself");
        let list = w1.sh("cat /var/lib/kbundle/store-v1/images.json");
        let list: serde_json::Value = serde_json::from_str(&list).unwrap();
        let mut images = list["content"]["images"].as_array().unwrap().iter();
        let layer = &images.find(|it| it["names"][0] == BUSYBOX).unwrap()["layers"][0];
        let note = format!("an earlier boot\n{}", layer["digest"].as_str().unwrap());
        w1.write("/var/lib/kbundle/store-v1/unsynced-layers", note);
        import();
        kbundle_tests::wait_until("only a whole copy is left", 30, is_whole);
    }

    fn pods_work_and_have_the_hosts_search_domains(cluster: &Cluster) {
        let cp1 = &cluster.hosts[0];
        prove_cluster(cp1, &["cp1", "w1"]);
        assert!(resolver_of_pods(cp1, "w1").contains(" a.example b.example"));
        cluster.apply("").success().says("Nothing to do");
    }

    fn host_ports_return_after_a_flush(cluster: &Cluster) {
        let (lab, w1) = (&cluster.lab, &cluster.hosts[1]);
        let container = json!({
            "name": "main", "image": BUSYBOX, "command": ["httpd", "-f", "-h", "/etc"], "ports": [{"containerPort": 80, "hostPort": 8080}],
        });
        cluster.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": {"nodeName": "w1", "containers": [container]}}));
        let get = |lab: &Lab| {
            lab.command("curl")
                .args(["-fsSm2", &format!("http://{}:8080/hostname", w1.ip)])
                .run()
                .result()
        };
        assert_eq!(retry("the hostPort answers", 60, || get(lab)).trim(), "web");
        let process = w1.processes("^httpd$");
        w1.sh("systemctl stop kbundle-upkeep; nft flush ruleset");
        assert!(get(lab).is_err());
        w1.sh("systemctl start kbundle-upkeep; nft flush ruleset");
        retry("the hostPort answers again", 30, || get(lab));
        assert_eq!(w1.processes("^httpd$"), process);
    }

    fn what_would_stall_an_upgrade_is_named(cluster: &Cluster) {
        let cp1 = &cluster.hosts[0];
        // Without containers the kubelet refuses it, which spares the next scenario.
        cp1.write(
            "/etc/kubernetes/manifests/kube-scheduler.yaml.bak",
            "metadata: {name: kube-scheduler, namespace: kube-system}",
        );
        cluster.apply("").success();
        let webhook = dead_webhook();
        cluster.create(webhook.clone());
        retry("both are named", 30, || {
            let refused = cluster.lab.run_with("apply --dry-run", standard_bundle());
            refused
                .exits(3)
                .says("kube-scheduler.yaml.bak is a second manifest of kube-scheduler");
            refused
                .printed()
                .contains("failed calling webhook")
                .then_some(())
                .ok_or(refused)
        });
        cp1.sh("rm /etc/kubernetes/manifests/*.bak");
        cp1.kubectl(&format!(
            "delete {} {}",
            webhook["kind"], webhook["metadata"]["name"]
        ));
    }

    fn new_name_servers_reach_pods_and_a_coredns_without_them_is_reported(cluster: &Cluster) {
        let [cp1, w1] = &cluster.hosts[..] else {
            unreachable!()
        };
        w1.write(
            "/etc/resolv.conf",
            "nameserver 10.77.0.2\nsearch c.example\n",
        );
        cluster
            .await_problem("w1: dns: its name servers have changed")
            .never_says("cp1, w1: dns");
        cp1.kubectl("-n kube-system rollout restart deployment coredns");
        assert!(resolver_of_pods(cp1, "w1").contains(" c.example"));
    }

    fn the_only_control_plane_boots_without_resolved_and_a_stopped_kubelet_is_named_at_once(
        cluster: &Cluster,
    ) {
        let cp1 = &cluster.hosts[0];
        cp1.write("/etc/resolv.conf", "nameserver 10.77.0.1\n");
        cp1.sh("systemctl disable kubelet");
        cp1.power_off();
        cp1.power_on();
        cp1.sh(&format!(
            "systemctl is-system-running --wait || true; test ! -e {RESOLVED}"
        ));
        let refused = cluster.apply("--json");
        refused
            .exits(3)
            .says("the only control plane must run")
            .says("cp1: kubelet is stopped")
            .never_says("waiting up to");
        refused.follow_remedies();
        prove_cluster(cp1, &["cp1", "w1"]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn leftovers_are_named_or_harmless_and_changes_are_followed() {
        run_all(start, &[
            ("power cut", layers_that_were_not_synced_are_unpacked_again),
            ("leftovers", pods_work_and_have_the_hosts_search_domains),
            ("flush", host_ports_return_after_a_flush),
            ("upgrade", what_would_stall_an_upgrade_is_named),
            ("name servers", new_name_servers_reach_pods_and_a_coredns_without_them_is_reported),
            ("boot", the_only_control_plane_boots_without_resolved_and_a_stopped_kubelet_is_named_at_once),
        ]);
    }
}
