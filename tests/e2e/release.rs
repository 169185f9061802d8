//! Clusters from what a release pipeline hands over: signed media, or images in the site's registry.

use std::fs;

use kbundle_tests::{Lab, Run, Upstream, prove_cluster, standard_bundle};

mod sweep {
    use super::*;

    /// The password is `open sesame`.
    const HTPASSWD: &str = "puller:$2b$04$f8KsXpl0AWqBj2smBmiYM.2DJsT3FHbJygmY8ybUelUBRGlUQCIjC";

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_cluster_comes_up_from_a_signed_split_bundle() {
        let lab = Lab::new();
        let [cp1, w1] = lab.boot_all(["cp1", "w1"]);
        // The worker's node IP is on a network that the control plane only has a route to, and CoreDNS may not run there.
        w1.add_interface("eth1", "10.78.0.21/24");
        cp1.sh(&format!("ip route add 10.78.0.0/24 via {}", w1.ip));
        lab.command("sh")
            .args([
                "-c",
                "for key in release other; do ssh-keygen -q -t ed25519 -N '' -f $key; done",
            ])
            .run()
            .success();
        lab.write(
            "signers",
            format!(
                "release@example.com {}",
                fs::read_to_string(lab.path("release.pub")).unwrap()
            ),
        );
        lab.inventory()
            .control_plane(&cp1)
            .worker(&w1)
            .set_host(&w1, "node-ip = '10.78.0.21'\ntaints = ['a:NoSchedule']")
            .set("signers = 'signers'")
            .write();
        let upstream = Upstream::start();
        upstream
            .cached_build_command(&lab.path(""))
            .args(["--split", "40MB"])
            .run()
            .success();
        assert!(lab.path("bundle.kb.003").exists());

        let run = |command| lab.kbundle([command, "bundle.kb.001", "--hosts", "hosts.toml"]);
        let logins = || cp1.sh("journalctl --unit ssh | grep -c Accepted || true");
        run("apply").exits(3).never_says("Connecting");
        lab.kbundle(["sign", "bundle.kb.001", "--key", "other"])
            .success();
        run("stage").exits(3).never_says("Connecting");
        assert_eq!(logins(), "0");

        lab.kbundle(["sign", "bundle.kb.001", "--key", "release"])
            .success();
        run("apply").success().says("signed by release@example.com");
        assert_eq!(logins(), "1");
        prove_cluster(&cp1, &["cp1", "w1"]);

        lab.write(
            "Corefile",
            format!("# Edited\n{}", include_str!("../fixtures/Corefile")),
        );
        run("apply").success().says("wait for CoreDNS");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_cluster_comes_up_from_the_sites_registry() {
        let lab = Lab::new();
        let [cp1, w1] = lab.boot_all(["cp1", "w1"]);
        let (ip, address) = (Lab::OPERATOR_IP, format!("{}:5443/edge", Lab::OPERATOR_IP));
        lab.certificate_authority("site-ca", None);
        let request = format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=registry -CA site-ca.crt -CAkey site-ca.key \
         -addext subjectAltName=IP:{ip} -addext basicConstraints=CA:FALSE -keyout tls.key -out tls.crt"
        );
        lab.command("sh").args(["-c", &request]).run().success();
        lab.write(
            "htpasswd",
            format!("{HTPASSWD}\n{}", HTPASSWD.replace("puller", "fetcher")),
        );
        lab.write("password", "open sesame\n");
        lab.write(
            ".docker/config.json",
            format!(r#"{{"auths": {{"{ip}:5443": {{"auth": "cHVsbGVyOm9wZW4gc2VzYW1l"}}}}}}"#),
        );
        let config = serde_json::json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": lab.path("registry")}},
            "auth": {"htpasswd": {"realm": "site", "path": "htpasswd"}},
            "http": {"addr": format!("{ip}:5443"), "tls": {"certificate": "tls.crt", "key": "tls.key"}},
        });
        lab.write("registry.yml", config.to_string());
        let mut inventory = lab.inventory();
        inventory.control_plane(&cp1).worker(&w1);
        inventory.set(&format!("[registry]\naddress = '{address}'\nca = 'site-ca.crt'\nusername = 'puller'\npassword.file = 'password'")).write();
        assert_eq!(
            lab.apply(&["--json"]).exits(3).blockers(),
            ["reachability: cp1 w1"]
        );

        let registry = lab
            .command(Upstream::registry_program())
            .args(["serve", "registry.yml"])
            .start();
        kbundle_tests::wait_until("the registry to listen", 30, || {
            registry.printed().contains("listening on")
        });
        lab.kbundle_command(["push", "--ca-file", "site-ca.crt"])
            .arg(standard_bundle())
            .arg(&address)
            .run()
            .success();
        lab.apply(&["-vv"])
            .success()
            .never_says("import and pin")
            .never_says("sesame");
        prove_cluster(&cp1, &["cp1", "w1"]);
        assert!(
            registry
                .printed()
                .contains("/v2/edge/library/busybox/manifests/1.37?ns=docker.io")
        );
        assert_eq!(
            w1.sh("ls /var/lib/kbundle/store-v1/blobs | wc -l"),
            w1.sh("find /opt/kbundle/current/ -type f | wc -l")
        );
        lab.apply(&[]).success().says("Nothing to do");
        crate::pulling::run_always(
            &cp1,
            "w1",
            &[&format!("{address}/library/busybox:1.37"), "busybox:1.37"],
        );
        lab.run("status").success().never_says("never found");

        // Another image under busybox's tag. Hosts are not sent it, and must give up the one that they have.
        let upstream = Upstream::start();
        upstream.pull(kbundle_tests::BUSYBOX, &lab.path("layout"));
        lab.command("sh").args(["-c", "mv layout first; skopeo copy -q oci:first docker-archive:first.tar; mkdir layout; tar -C layout -xf first.tar; cd layout; config=$(jq -r '.[0].Config' manifest.json); jq '.config.Env += [\"CODE=second\"]' $config >new; mv new $config"]).run().success();
        let mut build = upstream.cached_build_command(&lab.path(""));
        lab.write(
            "kbundle.toml",
            upstream.manifest().replace(
                "\"busybox:1.37\"",
                "{ name = 'busybox:1.37', from = 'oci:layout' }",
            ),
        );
        build.run().success();
        cp1.kubectl("create deployment code --image busybox:1.37 -- sleep 3600");
        cp1.kubectl("rollout status --timeout 60s deployment code");
        lab.run(&format!("push --ca-file site-ca.crt bundle.kb {address}"))
            .success();
        lab.run("apply --yes bundle.kb")
            .success()
            .says("tags of outdated images");
        assert_eq!(
            cp1.kubectl("exec deployment/code -- sh -c 'echo $CODE'"),
            "second"
        );
        cp1.kubectl("delete deployment code");
        lab.run(&format!(
            "push --ca-file site-ca.crt {} {address}",
            standard_bundle().display()
        ))
        .success();
        lab.apply(&["--yes"]).success();
        crate::pulling::run_always(&cp1, "w1", &["busybox:1.37"]);

        // Of the images that the bundle lacks, a new node can have only the one that the site's registry holds.
        let images = [
            "docker.io/coredns/coredns",
            "docker.io/library/side:1",
            "apps.example.com/side:1",
        ];
        let held = format!(
            "{}:{}",
            images[0],
            cp1.kubectl("-n kube-system get deployment coredns -o jsonpath={..image}")
                .rsplit(':')
                .next()
                .unwrap()
        );
        for (name, image) in [
            ("held", &*held),
            ("mirrored", images[1]),
            ("other", images[2]),
        ] {
            w1.sh(&format!(
                "ctr -n k8s.io images tag docker.io/library/busybox:1.37 {image}"
            ));
            cp1.kubectl(&format!(
                "create deployment {name} --image {image} -- sleep 3600"
            ));
            cp1.kubectl(&format!("rollout status --timeout 60s deployment {name}"));
        }
        inventory.clone().worker(&lab.boot("w2")).write();
        lab.apply(&["--dry-run"])
            .exits(3)
            .says(images[1])
            .says(images[2])
            .never_says(images[0]);
        cp1.kubectl("delete deployment held mirrored other");
        inventory.write();

        // The second user is `fetcher`, with the same password.
        let lives = || {
            [
                w1.processes("^containerd$"),
                w1.processes("^(kubelet|kube-proxy)$"),
            ]
        };
        let before = lives();
        let hosts = fs::read_to_string(lab.path("hosts.toml")).unwrap();
        lab.write("hosts.toml", hosts.replace("puller", "fetcher"));
        lab.apply(&["--yes"])
            .success()
            .never_says("drain")
            .never_says("sesame");
        let after = lives();
        assert!(
            after[0] != before[0] && after[1] == before[1],
            "{before:?}, then {after:?}"
        );
        w1.sh("grep -rq fetcher /etc/containerd");

        lab.inventory().control_plane(&cp1).worker(&w1).write();
        drop(registry);
        lab.apply(&["--yes"]).success();
        crate::pulling::run_always(&cp1, "w1", &["busybox:1.37"]);
    }
}
