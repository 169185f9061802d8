//! Programs that sites have, and that the other tests do not use: Helm 3, dnf 5, Docker and an etcd outside the cluster.

mod sweep {
    use std::{env, fs};

    use kbundle_tests::{
        Host, Lab, Pod, Run, Upstream, Vendor, forky_programs, plain_kubeadm_cluster_with,
        prove_cluster, retry,
    };

    use crate::{
        packages::{pretend, with_rpms},
        scenario::{Cluster, run_all},
    };

    fn bring_forky(host: &Host) {
        host.upload(&forky_programs(), "/forky");
        host.sh("cp /etc/hosts /forky/etc; mount --bind /forky /forky; for place in /proc /sys /dev /run /var/tmp; do mount --rbind $place /forky$place; done");
    }

    fn start_in_forky(host: &Host, command: &str) {
        host.sh(&format!(
            "systemd-run --quiet -p Delegate=yes chroot /forky {command}"
        ));
    }

    fn vendor(site: &str) -> Vendor {
        let vendor = Vendor::with_helm("3.19.0", &["dnf", "dnf-plugins-core", "rpm"]);
        fs::write(vendor.path("site.toml"), site).unwrap();
        vendor
    }

    fn helm_3_installs_upgrades_and_uninstalls(cluster: &Cluster) {
        let cp1 = &cluster.hosts[0];
        let vendor = vendor("");
        vendor.publish_images("app:1 init:1 hook:1 migrate:1");
        for version in ["1.0.0", "1.1.0"] {
            vendor.publish_chart(version);
            let chart = format!(
                "{{ repository = 'oci://apps.example.com/charts', name = 'app', version = '{version}' }}"
            );
            let site = format!("helm = '3.19.0'\n[[addon]]\nname = 'web'\nchart = {chart}");
            fs::write(vendor.path("site.toml"), site).unwrap();
            vendor.build("", "1.kb").success();
            cluster
                .lab
                .run_with("apply --yes", &vendor.path("1.kb"))
                .success();
            cp1.try_sh("helm version; helm list")
                .says("v3.19")
                .says(&format!("app-{version}"));
        }
        cp1.kubectl("get job web-migrate");
        cluster.apply("--yes").success();
        cp1.try_kubectl("get deployment web").exits(1);
    }

    fn dnf_says_whether_a_reboot_is_due(cluster: &Cluster) {
        let cp1 = &cluster.hosts[0];
        let site = "[packages]\n'debian:12' = { names = ['dnf', 'dnf-plugins-core', 'rpm'], from = 'https://debian.example.com bookworm main' }";
        let vendor = with_rpms(vendor(site), "package linux-firmware 1");
        vendor.build("", "1.kb").success();
        cluster
            .lab
            .run_with("apply --yes", &vendor.path("1.kb"))
            .success();
        let firmware = fs::read(vendor.path("built/noarch/linux-firmware-1-1.noarch.rpm"));
        cp1.write("/root/firmware.rpm", firmware.unwrap());
        cp1.sh("mv /usr/bin/dpkg /root; mkdir -p /etc/dnf/vars; echo 9 >/etc/dnf/vars/releasever");
        let ask = || cluster.lab.run("reboot --if-needed --dry-run");
        ask().success().says("no host is due");
        cp1.sh("rpm --install /root/firmware.rpm");
        ask().success().never_says("no host is due");
        cp1.sh("mv /root/dpkg /usr/bin; rm -r /root/.rpmdb");
        cluster.apply("--yes").success();
    }

    fn dnf_5_resolves_and_installs(cluster: &Cluster) {
        let cp1 = &cluster.hosts[0];
        let site = "[packages]\n'rocky:9' = { names = ['tool'], from = 'dvd.iso' }";
        let vendor = with_rpms(vendor(site), "");
        let path = format!(
            "{}/launchers:{}",
            forky_programs().display(),
            env::var("PATH").unwrap()
        );
        let mut build = vendor.build_command("");
        build.env("PATH", path).args(["-o", "1.kb"]).run().success();
        bring_forky(cp1);
        cp1.sh("ln -s /forky/launchers/* /usr/local/bin; ln -s /forky/usr/share/dnf5 /usr/share");
        cp1.try_sh("dnf --version").says("dnf5");
        pretend(cp1, "rocky", "9.4");
        let apply = || cluster.lab.run_with("apply --yes", &vendor.path("1.kb"));
        apply().success();
        assert_eq!(
            cp1.sh("ls /usr/share/site | grep -v firmware | xargs"),
            "data library tool"
        );
        apply().success().says("Nothing to do");
        pretend(cp1, "debian", "12");
        cluster.apply("--yes").success();
    }

    fn what_docker_saves_is_loaded(cluster: &Cluster) {
        let (cp1, maker) = (&cluster.hosts[0], cluster.lab.boot("maker"));
        bring_forky(&maker);
        let scratch = cluster.lab.path("busybox");
        let pod = Pod::create(cp1, "cp1", kbundle_tests::BUSYBOX);
        pod.wait_until_running();
        let mut export = cp1.command("kubectl");
        export.args(["exec", &pod.name, "--", "tar", "c", "/bin"]);
        assert!(
            export
                .stdout(fs::File::create(&scratch).unwrap())
                .status()
                .unwrap()
                .success()
        );
        maker.write("/var/tmp/root.tar", fs::read(&scratch).unwrap());
        start_in_forky(
            &maker,
            "/usr/sbin/dockerd --iptables=false --ip6tables=false --bridge=none --ip-forward=false --group=0 --data-root=/var/tmp/docker",
        );
        let docker = |line: &str| maker.try_sh(&format!("chroot /forky docker {line}"));
        retry("Docker runs", 60, || docker("version").result());
        docker("import /var/tmp/root.tar example.com/saved:1").success();
        docker("save -o /var/tmp/saved.tar example.com/saved:1").success();
        let mut fetch = maker.command("cat");
        let saved = fs::File::create(cluster.lab.path("saved.tar")).unwrap();
        assert!(
            fetch
                .arg("/var/tmp/saved.tar")
                .stdout(saved)
                .status()
                .unwrap()
                .success()
        );
        cluster.lab.run("load saved.tar").success();
        Pod::create(cp1, "cp1", "example.com/saved:1").wait_until_running();
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn helm_3_dnf_and_docker_serve_as_well() {
        run_all(
            || Cluster::of(&["cp1"]),
            &[
                ("Helm 3", helm_3_installs_upgrades_and_uninstalls),
                ("needs-restarting", dnf_says_whether_a_reboot_is_due),
                ("dnf 5", dnf_5_resolves_and_installs),
                ("Docker", what_docker_saves_is_loaded),
            ],
        );
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn hosts_join_a_cluster_whose_etcd_is_external() {
        let lab = Lab::new();
        let [etcd, old, cp2] = lab.boot_all(["etcd", "old", "cp2"]);
        bring_forky(&etcd);
        let url = format!("http://{}:2379", etcd.ip);
        start_in_forky(
            &etcd,
            &format!(
                "etcd --data-dir /var/tmp/etcd --listen-client-urls {url} --advertise-client-urls {url}"
            ),
        );
        plain_kubeadm_cluster_with(&old, &Upstream::start(), |config| {
            let (start, rest) = config.split_once(r#""local":"#).unwrap();
            let end = rest.split_once('}').unwrap().1;
            format!(r#"{start}"external":{{"endpoints":["{url}"]}}{end}"#)
        });
        prove_cluster(&old, &["old"]);
        let mut inventory = lab.inventory();
        inventory.control_plane(&old).control_plane(&cp2);
        inventory.set_host(&old, "managed = false").write();
        lab.apply(&[]).success();
        cp2.sh("pgrep -x kube-apiserver; test ! -e /etc/kubernetes/manifests/etcd.yaml");
        let range = old.kubectl("get node cp2 -o 'jsonpath={.spec.podCIDR}'");
        old.sh(&format!("ip route add {range} via {}", cp2.ip));
        lab.apply(&[]).success().never_says("not proven");
        prove_cluster(&cp2, &["cp2"]);
        lab.run("backup -o saved").exits(3).says("external");
        lab.run("remove cp2 --yes").success();
        prove_cluster(&old, &["old"]);
    }
}
