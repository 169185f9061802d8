//! `kbundle test`, which boots a cloud image in QEMU.

mod sweep {
    use std::{fs, path::Path};

    use kbundle_tests::{Lab, Output, Run, Upstream, cloud_image, kbundle_bin, wait_until};
    use serde_json::json;

    /// It starts a static pod, whose image it spells backwards so that no build can find it.
    const OPERATOR: &str = r#"set -e; sleep 10; image=$(echo 2:repleh/moc.elpmaxe | rev)
printf 'apiVersion: v1\nkind: Pod\nmetadata: {name: helper}\nspec: {containers: [{name: main, image: "%s"}]}\n' "$image" >/pods/helper.yaml
exec sleep 3600"#;

    /// As a user who can reach neither KVM nor any network.
    fn test_with_operator(program: &str, script: &str, flags: &[&str]) -> Output {
        let (upstream, lab) = (Upstream::start(), Lab::new());
        let container = json!({"name": "main", "image": "busybox:1.37", "imagePullPolicy": "Always", "command": ["sh", "-c", program], "volumeMounts": [{"name": "pods", "mountPath": "/pods"}]});
        let spec = json!({"containers": [container], "volumes": [{"name": "pods", "hostPath": {"path": "/etc/kubernetes/manifests"}}]});
        lab.write("operator.json", json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "operator"}, "spec": spec}).to_string());
        let mut build = upstream.cached_build_command(&lab.path(""));
        lab.write(
            "kbundle.toml",
            upstream.manifest() + "[[addon]]\nname = 'operator'\nmanifests = 'operator.json'\n",
        );
        build.run().success();
        lab.inventory().write();
        lab.write("script", script);
        fs::copy(kbundle_bin(), lab.path("kbundle")).unwrap();
        fs::create_dir(lab.path("scratch")).unwrap();
        lab.command("chown")
            .args(["-R", "nobody", "."])
            .run()
            .success();

        let image = cloud_image();
        let written = |path: &Path| path.metadata().unwrap().modified().unwrap();
        let before = written(&image);
        let mut test = lab.command("setpriv");
        test.args("--reuid nobody --regid nogroup --clear-groups ./kbundle test bundle.kb --hosts hosts.toml --run script --json --image".split(' '));
        let mut running = test
            .arg(&image)
            .args(flags)
            .env("TMPDIR", lab.path("scratch"))
            .start();
        wait_until("the emulated test to end", 1800, || !running.is_running());
        let output = running.wait();
        eprintln!("kbundle test took {:.0?}", output.elapsed);
        assert_eq!(
            fs::read_dir(lab.path("scratch")).unwrap().count(),
            0,
            "{}",
            output.printed()
        );
        assert_eq!(written(&image), before);
        lab.command("pgrep")
            .args(["-u", "nobody", "qemu"])
            .run()
            .exits(1);
        output
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_sound_bundle_passes_on_uefi() {
        let uefi = ["--firmware", "/usr/share/ovmf/OVMF.fd"];
        let output =
            test_with_operator("exec sleep 3600", "kubectl get pod operator -o name", &uefi);
        let result = &output.success().json("tested")[0];
        assert_eq!(
            (&result["passed"], &result["output"]),
            (&json!(true), &json!("pod/operator\n"))
        );
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn it_names_the_image_that_an_operator_has_in_its_code() {
        let output = test_with_operator(OPERATOR, "true", &[]);
        let result = &output.exits(1).json("tested")[0];
        assert_eq!(
            (&result["passed"], &result["missing-images"]),
            (&json!(false), &json!(["example.com/helper:2"]))
        );
    }
}
