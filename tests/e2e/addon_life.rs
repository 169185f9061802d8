//! An add-on from its installation to its removal, images that are loaded, and hosts that join from deltas.

mod sweep {
    use std::fs;

    use kbundle_tests::{Host, Lab, Pod, Run, Vendor, prove_cluster};
    use serde_json::{Value, json};

    use crate::{
        site_release::{claim, object},
        upgrade::inventory_of,
    };

    const CODE: &str = "apps.example.com/code:1";
    const PLAIN: &str = "[[addon]]\nname = 'plain'\nmanifests = 'plain.yaml'\n";
    const CHART: &str =
        "[[addon]]\nname = 'web'\nnamespace = 'shop'\nchart = 'chart'\nvalues = 'web.yaml'\n";

    fn deployment(name: &str, image: &str, replicas: u32) -> Value {
        let container = json!({"name": "main", "image": image, "command": ["sleep", "3600"]});
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": {"terminationGracePeriodSeconds": 0, "containers": [container]}});
        object(
            "apps/v1",
            "Deployment",
            name,
            json!({"spec": {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}}),
        )
    }

    fn code(control_plane: &Host, name: &str) -> String {
        control_plane.kubectl(&format!("exec deployment/{name} -- sh -c 'echo $CODE'"))
    }

    /// Builds `NAME.kb` in the operator's directory, as a delta if there is a `base`.
    fn build(
        vendor: &Vendor,
        lab: &Lab,
        addons: &str,
        objects: &[Value],
        name: &str,
        base: Option<&str>,
    ) {
        fs::write(
            vendor.path("plain.yaml"),
            String::from_iter(objects.iter().map(|it| format!("---\n{it}\n"))),
        )
        .unwrap();
        fs::write(vendor.path("site.toml"), addons).unwrap();
        // As `lock --update` would.
        fs::remove_file(vendor.path("kbundle.lock")).ok();
        let mut build = vendor.build_command("");
        build.arg("-o").arg(lab.path(&format!("{name}.kb")));
        if let Some(base) = base {
            build.arg("--since").arg(lab.path(&format!("{base}.kb")));
        }
        build.run().success();
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn an_add_on_is_changed_rolled_and_removed() {
        let (vendor, lab) = (Vendor::start(&["iptables", "nftables"]), Lab::new());
        vendor.publish_images("app:1 app:2 init:1 hook:1 migrate:1 latest-only:latest");
        vendor.publish_build("code:1", "first");
        let both = format!("{PLAIN}{CHART}");
        let mut objects = vec![
            deployment("code", CODE, 1),
            deployment("eager", "apps.example.com/latest-only", 1),
        ];
        build(&vendor, &lab, &both, &objects, "1", None);
        let hosts = lab.boot_all(["cp1", "w1"]);
        let [cp1, _] = &hosts;
        let mut inventory = inventory_of(&lab, &hosts);
        lab.write("password", "open sesame\n");
        inventory
            .set("addon.web.secrets.auth.password.file = 'password'\nupgrade.keep = 9")
            .write();
        lab.run("apply 1.kb").success();
        assert_eq!(code(cp1, "code"), "first");

        // Nothing differs but the image behind a tag.
        vendor.publish_build("code:1", "second");
        build(&vendor, &lab, &both, &objects, "2", Some("1"));
        lab.run("apply 2.kb")
            .exits(3)
            .says(&format!("restart Deployment default/code, for {CODE}"))
            .never_says("eager");
        lab.run("apply --yes 2.kb").success().says("To roll back");
        assert_eq!(code(cp1, "code"), "second");
        lab.run("apply 2.kb").success().says("Nothing to do");

        objects[0] = deployment("code", CODE, 2);
        objects.push(object(
            "v1",
            "Secret",
            "key",
            json!({"stringData": {"key": "unmistakable"}}),
        ));
        vendor.sh("sed -i s/app:1/app:2/ chart/values.yaml");
        build(&vendor, &lab, &both, &objects, "3", Some("2"));
        lab.write("password", "close sesame\n");
        inventory
            .set("addon.web.values = { greeting = 'unmistakable', size = 3 }")
            .write();
        let plan = lab.run("apply --dry-run 3.kb");
        for line in [
            "change Deployment default/code: spec.replicas",
            "add Secret default/key",
            "stop using apps.example.com/app:1",
            "use apps.example.com/app:2",
            "change the value greeting",
            "set the value size to 3",
            "change the value auth.password",
            "change Deployment shop/web: spec.template",
        ] {
            plan.success().says(line);
        }
        plan.never_says("sesame").never_says("unmistakable");
        lab.run("apply --yes 3.kb").success();

        // Only the second failure's events are shown, and neither release is offered as a way back.
        inventory.set("addon.plain.timeout = '15s'").write();
        for (name, other) in [
            ("no-such-program", "nor-this"),
            ("nor-this", "no-such-program"),
        ] {
            let mut broken = objects.clone();
            broken[1]["spec"]["template"]["spec"]["containers"][0]["command"] = json!([name]);
            broken[1]["spec"]["strategy"] =
                json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
            build(&vendor, &lab, &both, &broken, name, Some("3"));
            lab.run(&format!("apply --yes {name}.kb"))
                .exits(1)
                .says(&format!("\"{name}\": executable"))
                .never_says(&format!("\"{other}\": executable"));
        }
        inventory.set("addon.plain.timeout = '5m'").write();
        lab.run("apply --yes 3.kb")
            .success()
            .never_says("To roll back");

        objects.push(claim("rows"));
        build(&vendor, &lab, &both, &objects, "4", Some("3"));
        lab.run("apply --dry-run 4.kb")
            .exits(3)
            .says("default/rows: there is no default StorageClass");
        let default = json!({"metadata": {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}, "provisioner": "example.com/none"});
        objects.push(object("storage.k8s.io/v1", "StorageClass", "none", default));
        build(&vendor, &lab, &both, &objects, "4", Some("3"));
        lab.run("apply --yes 4.kb").success();
        let template = json!({"metadata": {"name": "data"}, "spec": {"storageClassName": "fast"}});
        let set = object(
            "apps/v1",
            "StatefulSet",
            "db",
            json!({"spec": {"volumeClaimTemplates": [template]}}),
        );
        vendor.sh(&format!("echo '{set}' >chart/templates/db.yaml"));
        build(&vendor, &lab, &both, &objects, "fast", Some("4"));
        vendor.sh("rm chart/templates/db.yaml");
        lab.run("apply --dry-run fast.kb")
            .exits(3)
            .says("storage")
            .says("fast");

        // The chart is dropped, with Helm itself, and the manifests are disabled.
        build(&vendor, &lab, PLAIN, &objects, "5", Some("4"));
        inventory.clone().set("addon.web.hold = true").write();
        lab.run("apply --yes 5.kb")
            .success()
            .never_says("uninstall");
        inventory.set("addon.plain.enabled = false").write();
        lab.run("apply 5.kb")
            .success()
            .says("Left for a later run: uninstall add-on web");
        cp1.kubectl("get -n shop deployment web");
        let plan = lab.run("apply --dry-run 5.kb");
        plan.says("delete Deployment shop/web")
            .says("delete Secret default/key")
            .says("keep PersistentVolumeClaim default/rows");
        lab.run("apply --yes 5.kb").success();
        let left = || {
            cp1.kubectl("get -A deployments,secrets,pvc,storageclasses -o name | grep -v -e coredns -e kbundle || true")
        };
        assert_eq!(left(), "persistentvolumeclaim/rows");
        assert_eq!(
            cp1.kubectl("get pods --field-selector status.phase=Running -o name"),
            ""
        );
        cp1.kubectl("get crd widgets.example.com");
        lab.run("apply 5.kb")
            .success()
            .says("Nothing to do")
            .never_says("add-on plain");
        lab.run("status").success();
        inventory.set("addon.plain.prune = ['claims']").write();
        lab.run("apply --yes 5.kb").success();
        assert_eq!(left(), "");

        inventory.set("addon.plain.enabled = true").write();
        lab.run("apply --yes 4.kb")
            .success()
            .says("install add-on web");
        assert_eq!(code(cp1, "code"), "second");

        // The manifests turn into a chart of another name, and back. Their claim stays.
        let uid = || cp1.kubectl("get pvc rows -o 'jsonpath={.metadata.uid}'");
        let first = uid();
        vendor.sh("mkdir -p own/templates; cp plain.yaml own/templates; printf 'apiVersion: v2\\nname: own\\nversion: 1.0.0' >own/Chart.yaml");
        build(
            &vendor,
            &lab,
            &format!("[[addon]]\nname = 'renamed'\nchart = 'own'\n{CHART}"),
            &objects,
            "renamed",
            Some("4"),
        );
        lab.run("apply renamed.kb")
            .exits(3)
            .says("hand PersistentVolumeClaim rows to add-on renamed");
        // Helm waits for the claim, and nothing gives volumes here.
        let volume = json!({"spec": {"storageClassName": "none", "capacity": {"storage": "1Mi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/rows"}}});
        crate::scenario::try_create(cp1, &object("v1", "PersistentVolume", "rows", volume))
            .success();
        lab.run("apply --yes renamed.kb").success();
        lab.run("apply --yes 4.kb").success();
        assert_eq!(uid(), first);

        inventory.set("addon.plain.enabled = false").write();
        lab.run("apply --dry-run 4.kb")
            .says("delete Deployment default/code");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_blank_host_gets_loaded_images_and_the_base_of_a_delta_from_the_others() {
        let (vendor, lab) = (Vendor::start(&["iptables", "nftables"]), Lab::new());
        let mut base = None;
        for name in ["0", "1", "2", "3"] {
            vendor.publish_build(&format!("step:{name}"), name);
            let steps = (0..=name.parse().unwrap()).map(|it: u8| {
                deployment(
                    &format!("step{it}"),
                    &format!("apps.example.com/step:{it}"),
                    0,
                )
            });
            build(
                &vendor,
                &lab,
                PLAIN,
                &Vec::from_iter(steps),
                name,
                base.replace(name),
            );
        }
        let hosts = lab.boot_all(["cp1", "w1", "w2"]);
        let [cp1, w1, w2] = &hosts;
        let mut inventory = inventory_of(&lab, &hosts[..2]);
        inventory.write();
        lab.run("apply 3.kb")
            .exits(3)
            .says("no host in the run has");
        for name in ["0", "1", "2", "3"] {
            lab.run(&format!("apply --yes {name}.kb")).success();
        }

        let save = |code: &str, to: &str| {
            vendor.publish_build("hot:1", code);
            vendor.sh(&format!(
                "skopeo copy -q --src-tls-verify=false docker://$REGISTRY/hot:1 {}",
                to.replace('@', &lab.path("").display().to_string())
            ));
        };
        save("first", "docker-archive:@first.tar:example.com/hot:1");
        save("second", "oci:@second:1");
        inventory.clone().set("signers = 'id_ed25519.pub'").write();
        lab.run("load first.tar").exits(3).says("allow-load = true");
        inventory
            .clone()
            .set("signers = 'id_ed25519.pub'\nallow-load = true")
            .write();
        lab.run("load first.tar")
            .success()
            .says("Loaded example.com/hot:1 on 2 hosts");
        inventory.write();
        lab.run("load first.tar").success().says("Nothing to do");
        lab.run("load first.tar --name busybox:1.37")
            .exits(3)
            .says("the bundle has an image named");
        crate::scenario::try_create(cp1, &deployment("hot", "example.com/hot:1", 1)).success();
        cp1.kubectl("rollout status --timeout 60s deployment hot");
        assert_eq!(code(cp1, "hot"), "first");
        lab.run("load second").exits(3).says("--name");
        lab.run("load second --name example.com/hot:1 --yes")
            .success();
        assert_eq!(code(cp1, "hot"), "second");
        lab.run("apply 3.kb").success().says("Nothing to do");
        lab.run("backup -o saved").success();

        // One holder's kubelet has rotted, so the next is asked.
        cp1.sh("printf rot | dd of=/var/lib/kbundle/store-v1/blobs/$(sha256sum </usr/local/bin/kubelet | cut -c-64) bs=1 seek=9 conv=notrunc");
        inventory.worker(w2).write();
        lab.run("apply 3.kb --timings")
            .success()
            .says("from other hosts");
        for (image, code) in [
            ("apps.example.com/step:1", "1"),
            ("example.com/hot:1", "second"),
        ] {
            let pod = Pod::create(cp1, "w2", image);
            pod.wait_until_running();
            assert_eq!(pod.try_sh("echo $CODE").text(), code);
        }
        lab.run("apply --repair --yes 3.kb").success();
        lab.run("status")
            .success()
            .says("example.com/hot:1 is loaded");

        lab.reinstall(w1);
        lab.run("restore saved --bundle 3.kb --confirm lab")
            .success();
        prove_cluster(cp1, &["cp1", "w1", "w2"]);
        lab.run("load --forget example.com/hot:1").success();
        lab.run("status").never_says("is loaded");
        w2.sh("! { ctr -n k8s.io images ls -q; cat /var/lib/kbundle/store-v1/images.json; } | grep hot:1");
    }
}
