//! What `init` and `ready` give people. That takes `tests/run --upstream`: with the mirrors, the lab's own releases and add-on stand in.

mod sweep {
    use std::{
        fs,
        path::{Path, PathBuf},
    };

    use kbundle_tests::{Host, KUBERNETES, Lab, Manner, Run, Upstream, prove_cluster};

    use crate::upgrade::inventory_of;

    /// Each list shares a cluster, which has one pod network.
    const READY: [&str; 4] = [
        "kube-network-policies local-path metallb traefik metrics-server cert-manager",
        "flannel",
        "calico",
        "cilium",
    ];

    /// A manifest for each minor release, oldest first, with where its artifacts come from.
    fn releases() -> Vec<(Upstream, String)> {
        if !Upstream::is_real() {
            let mirrors = ["1.33.4", KUBERNETES].map(|version| Upstream::start_with(version, 2));
            return Vec::from(mirrors.map(|mirror| {
                let manifest = mirror.manifest();
                (mirror, manifest)
            }));
        }
        let ready = Path::new(env!("CARGO_MANIFEST_DIR")).join("../manifests/ready");
        let mut paths = Vec::from_iter(fs::read_dir(ready).unwrap().map(|it| it.unwrap().path()));
        paths.retain(|path| path.is_file());
        paths.sort();
        let read = |path| {
            fs::read_to_string(path)
                .unwrap()
                .replace("images = []", "images = ['busybox:1.37']")
        };
        Vec::from_iter(
            paths
                .into_iter()
                .map(|path| (Upstream::start(), read(path))),
        )
    }

    fn build(lab: &Lab, upstream: &Upstream, manifest: &str) -> PathBuf {
        let mut build = upstream.cached_build_command(&lab.path(""));
        lab.write("kbundle.toml", manifest);
        build.run().success();
        fs::remove_file(lab.path("kbundle.lock")).unwrap();
        lab.path("bundle.kb")
    }

    /// Kubernetes 1.35 and later refuse cgroup v1.
    fn boot(lab: &Lab) -> [Host; 2] {
        let needs_a_kernel =
            Upstream::is_real() && !Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
        ["cp1", "w1"].map(|name| match needs_a_kernel {
            true => lab.boot_vm(name, Manner::Ubuntu),
            false => lab.boot(name),
        })
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn each_minor_upgrades_into_the_next_and_keeps_its_patches() {
        let lab = Lab::new();
        let hosts = boot(&lab);
        let cp1 = &hosts[0];
        cp1.sh(r#"mkdir /etc/patches; echo '{"spec": {"revisionHistoryLimit": 7}}' >/etc/patches/corednsdeployment.json"#);
        inventory_of(&lab, &hosts)
            .set_host(cp1, "merge.init.patches.directory = '/etc/patches'")
            .write();
        let mut versions = Vec::new();
        for (upstream, manifest) in releases() {
            lab.run_with("apply --yes", &build(&lab, &upstream, &manifest))
                .success();
            prove_cluster(cp1, &["cp1", "w1"]);
            assert_eq!(cp1.kubectl("get -n kube-system deployment coredns -o 'jsonpath={.spec.revisionHistoryLimit}'"), "7");
            versions.push(cp1.node_field("w1", ".status.nodeInfo.kubeletVersion"));
        }
        assert!(
            versions.len() > 1 && versions.is_sorted_by(|a, b| a < b),
            "{versions:?}"
        );
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_ready_add_ons_run() {
        let (upstream, manifest) = releases().pop().unwrap();
        let clusters = if Upstream::is_real() {
            &READY[..]
        } else {
            &["made-up"]
        };
        for names in clusters {
            let lab = Lab::new();
            lab.write(
                "made-up.yaml",
                "{apiVersion: v1, kind: ConfigMap, metadata: {name: made-up}}",
            );
            let table = |name| match name {
                "made-up" => "[[addon]]\nname = 'made-up'\nmanifests = 'made-up.yaml'\n".to_owned(),
                _ => format!("[[addon]]\nready = '{name}'\n"),
            };
            let addons: String = names.split(' ').map(table).collect();
            let bundle = build(&lab, &upstream, &(manifest.clone() + &addons));
            let hosts = boot(&lab);
            inventory_of(&lab, &hosts);
            let applied = lab.run_with("apply", &bundle);
            names
                .split(' ')
                .fold(applied.success(), |it, name| it.says(name));
            prove_cluster(&hosts[0], &["cp1", "w1"]);
            lab.run("status").success();
        }
    }
}
