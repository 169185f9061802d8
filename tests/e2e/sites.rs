//! Clusters on the networks and under the rules that real sites have.

mod sweep {
    use kbundle_tests::{
        BUSYBOX, Guest, GuestFiles, Host, Lab, Run, Upstream, kbundle_bin, prove_cluster, retry,
        wait_until,
    };

    /// The CA's key, the encryption key and the node's address must all reach a control plane that joins later.
    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_hardened_site_with_two_networks_and_its_own_ca() {
        let lab = Lab::new();
        let [cp1, cp2] = lab.boot_all(["cp1", "cp2"]);
        lab.certificate_authority("root", None);
        lab.certificate_authority("cluster", Some("root"));
        let mut inventory = lab.inventory();
        inventory.set("ssh.user = 'ops'\ncluster.profile = 'cis'\ncluster.ca = { cert = 'cluster.crt', key = 'cluster.key' }");
        for (host, ip) in [(&cp1, "10.78.0.11"), (&cp2, "10.78.0.12")] {
            host.add_interface("eth1", &format!("{ip}/24"));
            host.harden_login();
            host.pretend_to_run("NetworkManager");
            // The default route leads nowhere, and by the other card.
            host.sh(&format!("ip route add default via {}", Lab::OPERATOR_IP));
        }
        inventory
            .control_plane(&cp1)
            .set_host(&cp1, "node-ip = '10.78.0.11'")
            .write();
        lab.apply(&[]).success();
        cp1.kubectl("create secret generic early --from-literal word=unmistakable");

        std::fs::remove_file(lab.path("cluster.key")).unwrap();
        inventory
            .control_plane(&cp2)
            .set_host(&cp2, "node-ip = '10.78.0.12'")
            .write();
        lab.apply(&[]).success();
        prove_cluster(&cp2, &["cp1", "cp2"]);
        assert_eq!(
            cp2.kubectl("get secret early -o 'jsonpath={.data.word}' | base64 -d"),
            "unmistakable"
        );
        assert_eq!(
            cp2.kubectl("get nodes -o 'jsonpath={..addresses[0].address}'"),
            "10.78.0.11 10.78.0.12"
        );
        for host in [&cp1, &cp2] {
            host.sh("grep -rq k8s:enc:secretbox /var/lib/etcd; if grep -rq unmistakable /var/lib/etcd /var/log/kubernetes; then exit 1; fi");
            host.sh("test -s /var/log/kubernetes/audit/audit.log; test -e /run/NetworkManager-reloaded; grep -q cni0 /etc/NetworkManager/conf.d/kbundle.conf");
            assert_eq!(host.sh("stat -c '%U:%G %a' /var/lib/etcd"), "etcd:etcd 700");
            assert_eq!(host.sh("find /etc/kubernetes /etc/cni /var/lib/kubelet/config.yaml /etc/systemd/system/kubelet.service* -type f -perm /077"), "");
        }
        lab.write(
            "server.crt",
            cp2.sh("cat /etc/kubernetes/pki/apiserver.crt"),
        );
        lab.command("openssl")
            .args("verify -CAfile root.crt -untrusted cluster.crt server.crt".split(' '))
            .run()
            .success();

        let kubeconfig = lab.kbundle(["kubeconfig"]).text();
        assert!(kubeconfig.contains(&format!("https://{}:6443", cp1.ip)));
        cp2.write("/root/fetched", kubeconfig);
        cp2.kubectl("--kubeconfig /root/fetched get nodes");
        lab.apply(&[]).success().says("Nothing to do");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_cluster_returns_by_itself_after_a_power_cut() {
        let lab = Lab::new();
        let [cp1, w1, w2] = lab.boot_all(["cp1", "w1", "w2"]);
        // The host's own containerd uses the other cgroup driver, pause image and plugin directory.
        w2.install_containerd("version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nrestrict_oom_score_adj = true\ncni.bin_dir = '/usr/lib/cni'");
        let theirs = || {
            w2.sh("cat /etc/containerd/config.toml; systemctl show -P FragmentPath containerd; command -v containerd runc")
        };
        let (their_runtime, their_hosts) = (theirs(), w1.sh("cat /etc/hosts"));
        w1.write("/etc/resolv.conf", "nameserver 127.0.0.53\n");
        lab.inventory()
            .control_plane(&cp1)
            .worker(&w1)
            .worker(&w2)
            .write();
        lab.apply(&[])
            .success()
            .says("w2: its own containerd is used");
        assert_eq!(theirs(), their_runtime);
        assert_eq!(
            w1.sh("sed '/BEGIN kbundle/,/END kbundle/d' /etc/hosts"),
            their_hosts
        );
        assert!(!w1.sh("cat /var/lib/kbundle/resolv.conf").contains("127."));

        let images = || w1.try_sh("ctr -n k8s.io images ls -q").stdout;
        let lose_busybox =
            || w1.sh("ctr -n k8s.io images ls -q | grep busybox | xargs ctr -n k8s.io images rm");
        lose_busybox();
        lab.apply(&[])
            .success()
            .says("import and pin 1 image")
            .never_says("deliver");

        lose_busybox();
        // As cloud-init and a later sysctl file would have it at the next boot.
        w1.write("/etc/hosts", format!("{their_hosts}\n"));
        w1.write("/etc/sysctl.d/zz-site.conf", "net.ipv4.ip_forward = 0\n");
        [&cp1, &w1, &w2].iter().for_each(|host| host.power_off());
        [&cp1, &w1, &w2].iter().for_each(|host| host.power_on());

        wait_until("the lost image", 60, || images().contains(BUSYBOX));
        retry("the API", 120, || {
            cp1.try_kubectl("get --raw /readyz").result()
        });
        prove_cluster(&cp1, &["cp1", "w1", "w2"]);
        assert_eq!(w1.sh("sysctl -n net.ipv4.ip_forward"), "1");
        lab.apply(&[])
            .success()
            .never_says("prepare the system")
            .never_says("import");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_kubelet_that_is_short_of_disk_spares_the_bundles_images() {
        let lab = Lab::new();
        let cp1 = lab.boot("cp1");
        lab.inventory()
            .control_plane(&cp1)
            .set("merge.kubelet.imageMinimumGCAge = '1s'")
            .write();
        lab.apply(&[]).success();
        cp1.sh(r#"cd $(mktemp -d); tar -cf layer.tar /etc/hostname
            printf '{"architecture":"amd64","os":"linux","rootfs":{"type":"layers","diff_ids":["sha256:%.64s"]}}' "$(sha256sum layer.tar)" >config.json
            echo '[{"Config":"config.json","RepoTags":["unpinned:1"],"Layers":["layer.tar"]}]' >manifest.json
            tar -c * | ctr -n k8s.io images import -"#);
        let images = || cp1.sh("ctr -n k8s.io images ls -q");
        assert!(images().contains("unpinned:1"));

        cp1.sh(r#"sed -i 's/ARGS="/&--eviction-hard=imagefs.available<99% /' /var/lib/kubelet/kubeadm-flags.env
            systemctl restart kubelet"#);
        wait_until("the collector to take the unpinned image", 120, || {
            !images().contains("unpinned:1")
        });
        wait_until("the kubelet to turn to pods for room", 60, || {
            cp1.try_sh("journalctl -u kubelet | grep 'must evict pod'")
                .succeeded()
        });
        assert!(images().contains(BUSYBOX));
    }

    fn add_ipv6(hosts: &[&Host]) {
        for host in hosts {
            host.sh(&format!(
                "ip address add fd77::{}/64 dev eth0 nodad",
                host.ip.octets()[3]
            ));
        }
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn ipv6_only() {
        let lab = Lab::new();
        let [cp1, w1] = lab.boot_all(["cp1", "w1"]);
        add_ipv6(&[&cp1, &w1]);
        lab.command("ip")
            .args("address add fd77::1/64 dev lab nodad".split(' '))
            .run()
            .success();
        [&cp1, &w1]
            .iter()
            .for_each(|host| drop(host.sh("ip -4 address flush dev eth0")));
        let mut inventory = lab.inventory();
        inventory
            .control_plane(&cp1)
            .set_host(&cp1, "address = 'fd77::11'")
            .worker(&w1)
            .set_host(&w1, "address = '[fd77::12]:22'")
            .set("cluster.floating-ip = 'fd77::200'")
            .write();
        w1.sh("ip link add eth0.7 type veth; ip address add fd78::12/64 dev eth0.7 nodad; ip link set eth0.7 up");
        let applied = lab.apply(&["--accept-new-host-keys", "--relay", "--json"]);
        let deliveries = &applied.success().json("applied")[0]["deliveries"];
        assert_eq!(deliveries[1]["sources"][0], "cp1", "{deliveries}");
        assert_eq!(deliveries[1]["ssh-bytes"], 0);
        prove_cluster(&cp1, &["cp1", "w1"]);
        assert_eq!(
            w1.sh("cat /proc/sys/net/ipv6/conf/eth0.7/accept_ra"),
            "2",
            "routers are still heard"
        );
        lab.write("ca.crt", cp1.sh("cat /etc/kubernetes/pki/ca.crt"));
        retry("the floating IP answers", 60, || {
            let ask = "-gfsSm2 --cacert ca.crt https://[fd77::200]:6443/readyz";
            lab.command("curl").args(ask.split(' ')).run().result()
        });
        lab.apply(&[]).success().says("Nothing to do");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn dual_stack_behind_the_sites_balancer_with_kube_proxy_on_nftables() {
        let lab = Lab::new();
        let [lb, cp1, w1] = lab.boot_all(["lb", "cp1", "w1"]);
        add_ipv6(&[&cp1, &w1]);
        lb.sh(&format!("systemd-run --quiet --socket-property ListenStream=8443 /lib/systemd/systemd-socket-proxyd {}:6443", cp1.ip));
        let mut inventory = lab.inventory();
        inventory.set(&format!("[cluster]\nendpoint = '{}:8443'\nkube-proxy = 'nftables'\npod-cidr = ['10.244.0.0/16', 'fd00:44::/56']", lb.ip));
        inventory.control_plane(&cp1).worker(&w1).write();
        let correct = std::fs::read_to_string(lab.path("hosts.toml")).unwrap();
        lab.write(
            "hosts.toml",
            correct.replace(&format!("{}:8443", lb.ip), "10.77.0.99:8443"),
        );
        lab.apply(&[])
            .exits(3)
            .says("reachability")
            .says("10.77.0.99:8443");
        lab.write("hosts.toml", correct);
        lab.apply(&[]).success().never_says("VIP");
        prove_cluster(&cp1, &["cp1", "w1"]);
        w1.sh("nft list table ip6 kube-proxy; ip -6 route | grep 'fd00:44::/64 via fd77::12'");
        assert!(
            cp1.kubectl("get node w1 -o 'jsonpath={.status.addresses}'")
                .contains("fd77::13")
        );
        lab.kbundle(["kubeconfig"])
            .success()
            .says(&format!("https://{}:8443", lb.ip));
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn no_kube_proxy_no_pod_network_and_two_clusters_in_one_inventory() {
        let lab = Lab::new();
        let [one, two] = lab.boot_all(["one", "two"]);
        for host in [&one, &two] {
            lab.inventory()
                .set("cluster.kube-proxy = 'none'\ncluster.pod-network = 'none'")
                .control_plane(host)
                .write();
            lab.command("sed")
                .args(["-i", "/^corefile/d", "hosts.toml"])
                .run()
                .success();
            lab.apply(&[])
                .success()
                .says("until a pod network is installed");
        }
        assert_eq!(
            one.kubectl("get daemonsets --all-namespaces --output name"),
            ""
        );
        // No host has a name server to forward to.
        let corefile = one.kubectl("get -n kube-system configmap coredns -o yaml");
        assert!(
            corefile.contains("kubernetes cluster.local") && !corefile.contains("forward"),
            "{corefile}"
        );
        one.sh("test ! -e /etc/cni/net.d/10-kbundle.conflist");
        lab.inventory()
            .control_plane(&one)
            .control_plane(&two)
            .write();
        assert_eq!(
            lab.apply(&["--json"]).exits(3).blockers(),
            ["other-cluster: two"]
        );
    }

    /// An emulated guest is too slow for a cluster. The fixture bundle takes it as far as containerd, which it lacks.
    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn swap_modules_and_sysctls_are_set_and_survive_a_reboot() {
        let files = GuestFiles::new();
        files.copy_program(&kbundle_bin());
        std::fs::write(
            files.path("/root/bundle.kb"),
            include_bytes!("../fixtures/formats/bundle-v1.kb"),
        )
        .unwrap();
        let inventory = "cluster = { kube-proxy = 'ipvs' }\nhost = [{ local = true, role = 'master', skip-checks = ['disk', 'memory'] }]";
        std::fs::write(files.path("/root/hosts.toml"), inventory).unwrap();
        let mut guest = Guest::boot(files);
        guest.sh("dd if=/dev/zero of=/swap bs=1M count=8; chmod 600 /swap; mkswap /swap; swapon /swap
                  echo '/swap none swap defaults' >>/etc/fstab; echo net.ipv4.ip_forward=0 >/etc/sysctl.d/zz.conf");
        let apply = format!("cd /root; '{}' apply bundle.kb", kbundle_bin().display());
        guest
            .try_sh(&format!("{apply} --dry-run"))
            .success()
            .says("turn swap off")
            .says("ip_vs_rr");
        guest.sh(
            "mkdir -p /etc/modprobe.d; echo 'install overlay /bin/false' >/etc/modprobe.d/cis.conf",
        );
        guest.try_sh(&apply).exits(3).says("overlay");
        // A file and a script stand for SELinux.
        guest.sh(r#"rm /etc/modprobe.d/cis.conf; mkdir -p /run/fs/cgroup /run/fs/selinux; echo 1 >/run/fs/selinux/enforce
 printf '#!/bin/sh\necho "$@" >>/run/labelled' >/usr/sbin/restorecon; chmod +x /usr/sbin/restorecon"#);
        let selinux = "mount --rbind /sys/fs/cgroup /run/fs/cgroup; mount --rbind /run/fs /sys/fs";
        guest
            .try_sh(&format!(
                "unshare -m sh -ec \"{selinux}; {apply} --skip-check selinux\""
            ))
            .exits(1)
            .says("prepare the system: done")
            .says("containerd.service did not start");

        guest.sh("grep -q /opt/kbundle /run/labelled; grep -q /etc/systemd/system /run/labelled");
        let state = "wc -l </proc/swaps; grep -cE '^(br_netfilter|ip_vs_rr|overlay) ' /proc/modules; sysctl -n net.ipv4.ip_forward net.bridge.bridge-nf-call-iptables";
        assert_eq!(guest.sh(state), "1\n3\n1\n1");
        guest.reboot();
        wait_until("the upkeep service", 120, || {
            guest
                .try_sh("systemctl is-active kbundle-upkeep")
                .succeeded()
        });
        assert_eq!(guest.sh(state), "1\n3\n1\n1");
        guest.sh("modprobe -r br_netfilter");
        wait_until("the module is back", 60, || {
            guest.try_sh(state).stdout.trim() == "1\n3\n1\n1"
        });
    }

    fn comes_up(kubernetes: &str, containerd_major: u32) {
        let lab = Lab::new();
        Upstream::start_with(kubernetes, containerd_major)
            .cached_build_command(&lab.path(""))
            .args(["--level", "fast"])
            .run()
            .success();
        let [cp1, cp2, w1] = lab.boot_all(["cp1", "cp2", "w1"]);
        lab.inventory()
            .control_plane(&cp1)
            .control_plane(&cp2)
            .worker(&w1)
            .write();
        lab.kbundle(["apply", "bundle.kb"]).success();
        prove_cluster(&cp2, &["cp1", "cp2", "w1"]);
        let versions = cp1.kubectl("get node w1 -o wide");
        assert!(
            versions.contains(kubernetes)
                && versions.contains(&format!("containerd://{containerd_major}.")),
            "{versions}"
        );
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn kubernetes_1_31() {
        comes_up("1.31.4", 1);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn kubernetes_1_32() {
        comes_up("1.32.3", 1);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn kubernetes_1_33_on_containerd_2() {
        comes_up("1.33.4", 2);
    }
}
