//! Bundles with a pod network, charts, manifests, packages, files and hooks.

use std::fs;

use kbundle_tests::{Host, Lab, Run, Vendor, kbundle_bin, kill_during, prove_cluster, retry};

use crate::upgrade::inventory_of;

const DRIVER: &str = r#"{ name = "apps.example.com/driver:1", only = ["worker"] }, "#;

fn vendor() -> Vendor {
    let vendor = Vendor::start(&["iptables", "nftables"]);
    vendor.publish_images("network:1 app:1 app:2 init:1 hook:1 migrate:1 driver:1");
    vendor.publish_chart("1.0.0");
    vendor
}

fn releases(control_plane: &Host) -> String {
    control_plane.sh("helm list --all-namespaces --no-headers | awk '{ print $1, $2, $3, $8, $9 }'")
}

fn variable(control_plane: &Host, name: &str) -> String {
    control_plane.kubectl(&format!(
        "exec -n shop deployment/web -c app -- sh -c 'echo ${name}'"
    ))
}

mod sweep {
    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_whole_site_comes_from_one_bundle_and_the_next_upgrades_a_chart() {
        let (vendor, lab) = (vendor(), Lab::new());
        vendor
            .build("", "1.kb")
            .exits(1)
            .says(r#""apps.example.com/driver:1", # extras: Gadget/first"#);
        vendor.build(DRIVER, "1.kb").success();
        let (first, second) = (vendor.path("1.kb"), vendor.path("2.kb"));
        lab.run_with("inspect", &first)
            .says("Job/web-hook of add-on web")
            .says("file /etc/systemd/system/site.service (0640)")
            .says("hook joined");

        let hosts = lab.boot_all(["cp1", "w1"]);
        let [cp1, w1] = &hosts;
        w1.sh("dpkg --purge iptables nftables libip6tc2 libnftables1; ! command -v iptables; hostname blank; echo blank >/etc/hostname");
        let apt = "find /etc/apt /var/lib/apt/lists -type f | sort | xargs sha256sum";
        let (apt_before, files) = (w1.sh(apt), cp1.files());
        let mut inventory = inventory_of(&lab, &hosts);
        lab.write("password", "open sesame\n");
        inventory.set("defaults.set-hostname = true\ncluster.pod-cidr = '10.200.0.0/16'\naddon.web.secrets.auth.password.file = 'password'");
        inventory
            .clone()
            .set("addon.web.values.image = 'apps.example.com/app:2'")
            .write();
        lab.run_with("apply", &first)
            .exits(3)
            .says("Deployment/web needs apps.example.com/app:2, which the bundle lacks");
        assert!(
            cp1.files()
                .changes_since(&files)
                .iter()
                .all(|it| !it.contains("kbundle"))
        );

        inventory.write();
        lab.run_with("apply --dry-run", &first)
            .success()
            .says("nftables")
            .says("create /etc/systemd/system/site.service")
            .says("run the hook joined");
        lab.run_with("apply -vv", &first)
            .success()
            .never_says("sesame");
        prove_cluster(cp1, &["cp1", "w1"]);
        assert_eq!(
            w1.sh("ls /etc/cni/net.d; hostname; cat /etc/hostname"),
            "10-theirs.conflist\nw1\nw1"
        );
        assert_eq!(w1.sh(apt), apt_before);
        w1.sh("iptables --version; systemctl start site; test -e /root/site-ran; test $(stat -c %a /etc/systemd/system/site.service) = 640");
        cp1.sh(
            "test ! -e /etc/systemd/system/site.service; ! ctr -n k8s.io images list -q | grep driver",
        );
        assert_eq!(
            releases(cp1),
            "db default 1 deployed app-1.0.0\nweb shop 1 deployed app-1.0.0"
        );
        assert_eq!(
            [variable(cp1, "GREETING"), variable(cp1, "PASSWORD")],
            ["pods in 10.200.0.0/16", "open sesame"]
        );
        cp1.kubectl("get -n extras gadget/first configmap/passing");
        lab.run_with("apply", &first)
            .success()
            .says("Nothing to do");

        vendor.sh("sed -i s/app:1/app:2/ chart/values.yaml; sed -i 's/revision: one/revision: two/' chart/crds/*; sed -i '/^---/,$d' extras/a-user.yaml");
        vendor.sh("sed -i s/first/second/ extras/job.yaml");
        vendor.publish_chart("1.1.0");
        cp1.kubectl("set env -n shop deployment/web -c app GREETING=edited");
        vendor.sh("sed -i '/charts.example.com/s/1.0.0/1.1.0/' site.toml");
        vendor.build(DRIVER, "2.kb").success();
        let lives = || {
            hosts
                .each_ref()
                .map(|host| host.processes("^(kubelet|containerd|kube-apiserver|kube-proxy|etcd)$"))
        };
        let before = lives();
        lab.run_with("apply", &second)
            .exits(3)
            .says("chart app 1.0.0 → 1.1.0")
            .says("--yes");
        lab.run_with("apply --yes", &second)
            .success()
            .never_says("drain")
            .never_says("add-on db");
        assert_eq!(lives(), before);
        assert_eq!(
            releases(cp1),
            "db default 1 deployed app-1.0.0\nweb shop 2 deployed app-1.1.0"
        );
        assert_eq!(
            cp1.kubectl("get -n shop deployment web -o 'jsonpath={..containers[0].image}'"),
            "apps.example.com/app:2"
        );
        assert_eq!(
            cp1.kubectl("get crd -l revision=two -o name | cut -d/ -f2"),
            "widgets.example.com"
        );
        assert_eq!(
            cp1.kubectl("get -n extras configmap passing --ignore-not-found"),
            ""
        );
        assert_eq!(cp1.kubectl("logs -n extras job/once"), "second");
        assert_eq!(
            w1.sh("cat /root/hooks"),
            "before-prepare w1 worker blank /usr/sbin/iptables\nafter-join w1 worker joined /usr/sbin/iptables"
        );
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_site_bundle_is_reproduced_from_its_sources_and_from_its_lock_alone() {
        let vendor = vendor();
        vendor.sh(r#"printf '[[addon]]\nname = "local"\nchart = "chart"\n' >>site.toml"#);
        vendor.build(DRIVER, "1.kb").success();
        let rebuild = |store: &str, flags: &[&str]| {
            let mut build = vendor.build_command(DRIVER);
            build
                .env("XDG_CACHE_HOME", vendor.path(store))
                .args(["-o", "2.kb"])
                .args(flags)
                .run()
                .success();
            vendor.sh("cmp 1.kb 2.kb; rm 2.kb");
        };
        vendor.sh("mv kbundle.lock first.lock; find chart extras -exec touch {} +; chmod -R o= chart; sed -i 's/$/\r/' web.yaml hook.sh");
        rebuild("second", &[]);
        vendor.sh(
            "cmp first.lock kbundle.lock; rm -r served chart extras *.yaml hook.sh site.service",
        );
        rebuild("third", &["--locked", "--offline", "--from", "1.kb"]);

        let kbundle = kbundle_bin().display().to_string();
        vendor.sh(&format!("{kbundle} verify 1.kb; {kbundle} sbom 1.kb | grep pkg:deb/debian/iptables; {kbundle} inspect 1.kb --extract local -o out; helm lint out/app-1.0.0.tgz"));
        let pushed = vendor.sh(&format!(
            "{kbundle} push 1.kb http://$REGISTRY/site 2>&1 || true"
        ));
        assert!(pushed.contains("two charts differ"), "{pushed}");
        vendor.sh("head -n -3 site.toml >less; mv less site.toml");
        vendor
            .build_command(DRIVER)
            .env("XDG_CACHE_HOME", vendor.path("third"))
            .args(["-o", "2.kb"])
            .run()
            .success();
        vendor.sh(&format!("{kbundle} push 2.kb http://$REGISTRY/site; helm pull --plain-http oci://$REGISTRY/site/charts/app --version 1.0.0"));
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn an_image_for_a_group_goes_to_that_group_alone() {
        let (vendor, lab) = (vendor(), Lab::new());
        // The vendor's other images all share busybox's layers.
        let layer = vendor.sh(
            r#"tar -cf layer.tar site.toml; layer=$(sha256sum layer.tar | cut -c-64); echo $layer
            printf '{"architecture":"amd64","os":"linux","rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' $layer >config.json
            echo '[{"Config":"config.json","RepoTags":["gpu:1"],"Layers":["layer.tar"]}]' >manifest.json
            tar -cf gpu.tar layer.tar config.json manifest.json"#,
        );
        let gpu = r#"{ name = "gpu:1", from = "docker-archive:gpu.tar", only = ["gpu"] }"#;
        vendor.build(&format!("{DRIVER}{gpu}, "), "1.kb").success();
        let hosts = lab.boot_all(["cp1", "w1", "w2"]);
        inventory_of(&lab, &hosts)
            .set("group.gpu = {}")
            .set_host(&hosts[2], "groups = ['gpu']")
            .write();
        lab.run_with("apply", &vendor.path("1.kb")).success();
        let shown =
            |script: &str, text: &str| hosts.each_ref().map(|host| host.sh(script).contains(text));
        let images = "ctr -n k8s.io images list -q";
        assert_eq!(shown(images, "driver:1"), [false, true, true]);
        assert_eq!(shown(images, "gpu:1"), [false, false, true]);
        assert_eq!(shown("find /var/lib/kbundle", &layer), [false, false, true]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn an_add_on_explains_its_failure_and_survives_interruption_and_loss() {
        let (vendor, lab) = (vendor(), Lab::new());
        vendor.build(DRIVER, "1.kb").success();
        let (bundle, hosts) = (vendor.path("1.kb"), lab.boot_all(["cp1", "w1"]));
        let [cp1, w1] = &hosts;
        w1.write("/etc/systemd/system/site.service", "# theirs");
        let mut inventory = inventory_of(&lab, &hosts);
        inventory
            .clone()
            .set("[addon.web]\ntimeout = '20s'\nvalues.command = 'no-such-program'")
            .write();
        lab.run_with("apply", &bundle)
            .exits(1)
            .says("add-on web")
            .says("pod web-")
            .says(r#""no-such-program": executable file not found"#);
        assert_eq!(releases(cp1), "web shop 1 failed app-1.0.0");

        // Helm is ended while it waits, and leaves a revision that it would take for another's.
        let mut apply = lab.kbundle_command(["apply", "--yes", "--json"]);
        apply.arg(&bundle);
        kill_during(apply, "addon", 6.0);
        assert!(cp1.sh("helm history -n shop web").contains("pending-"));
        inventory.write();
        retry("a dry run gives a plan", 60, || {
            lab.run_with("apply --dry-run", &bundle).result()
        });
        lab.run_with("apply --yes", &bundle).success();
        assert_eq!(variable(cp1, "GREETING"), "pods in 10.244.0.0/16");

        // Without the media, a control plane renders the chart.
        let id = cp1.sh("ls /var/lib/kbundle/store-v1/bundles | head -1");
        inventory
            .clone()
            .set("addon.web.values.image = 'apps.example.com/app:2'")
            .write();
        lab.run(&format!("apply --yes {id}"))
            .exits(3)
            .says("needs apps.example.com/app:2");
        inventory
            .set("addon.web.values.greeting = 'from the site'")
            .write();
        lab.run(&format!("apply --yes --limit cp1 {id}"))
            .success()
            .says("wait for a run that also includes w1: web");
        cp1.sh("helm uninstall db");
        w1.sh("echo >>/etc/systemd/system/site.service");
        lab.run("status")
            .exits(1)
            .says("replace /etc/systemd/system/site.service");
        lab.run(&format!("apply --yes {id}"))
            .success()
            .says("install add-on db");
        assert_eq!(variable(cp1, "GREETING"), "from the site");

        fs::write(vendor.path("site.toml"), "").unwrap();
        vendor.build("", "2.kb").success();
        lab.run_with("apply --yes", &vendor.path("2.kb"))
            .success()
            .says("uninstall add-on db")
            .says("add-on network is part of the pod network");
        assert_eq!(w1.sh("cat /etc/systemd/system/site.service"), "# theirs");
        cp1.try_kubectl("get deployment db").exits(1);
        lab.run("reset --confirm lab").success();
        // Nothing shows that the add-on made it, and not the site.
        w1.sh("test -e /etc/cni/net.d/10-theirs.conflist");
    }
}
