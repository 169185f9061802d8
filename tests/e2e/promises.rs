//! What the first release made and documented, carried forward by today's kbundle.

mod sweep {
    use std::{fs, path::Path, process::Command};

    use kbundle_tests::{
        KUBERNETES, Lab, Run, Upstream, bundle_of, first_manual, first_release, kbundle_bin,
        prove_cluster,
    };

    use crate::{
        manual::{block_in, run_block},
        upgrade::assert_runs,
    };

    /// Leaves `edge.kb` and `delta.kb` in `directory`, as the first release made them.
    fn locks_give_the_same_bytes(directory: &Path) {
        let upstream = Upstream::start_with("1.33.4", 1);
        let run = |program: &Path, store: &str, line: &str| {
            let mut command = Command::new(program);
            command.args(line.split(' ')).current_dir(directory);
            if line.starts_with("build") {
                command
                    .args(["--level", "fast"])
                    .args(upstream.mirror_flags());
            }
            command
                .env("XDG_CACHE_HOME", directory.join(store))
                .run()
                .success();
        };
        let old = |line: &str| run(&first_release(), "old-store", line);
        let new = |line: &str| run(&kbundle_bin(), "new-store", line);
        let read = |name: &str| fs::read(directory.join(name)).unwrap();
        let write = |text: String| fs::write(directory.join("kbundle.toml"), text).unwrap();

        write(upstream.manifest());
        old("build -o edge.kb");
        let lock = read("kbundle.lock");
        new("build --locked -o again.kb");
        assert!(read("again.kb") == read("edge.kb") && read("kbundle.lock") == lock);

        fs::write(directory.join("motd"), "from the delta").unwrap();
        let file = "\n[[file]]\nfrom = 'motd'\nto = '/etc/site-motd'\n";
        write(upstream.manifest().replace("\"1.0.0\"", "\"1.0.1\"") + file);
        old("build -o full.kb");
        old("build --since edge.kb -o delta.kb");
        new("build --locked --since edge.kb -o again-delta.kb");
        new("merge edge.kb delta.kb -o merged.kb");
        assert!(read("again-delta.kb") == read("delta.kb") && read("merged.kb") == read("full.kb"));
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn its_lock_bundle_delta_cluster_and_backup_serve_its_manuals_commands() {
        let (released, next, lab) = (first_release(), bundle_of(KUBERNETES), Lab::new());
        locks_give_the_same_bytes(&lab.path(""));
        fs::copy(next, lab.path("edge-2.kb")).unwrap();
        let follow = |page: &str, word: &str| {
            run_block(&lab, &block_in(&first_manual(&format!("/{page}.md")), word))
        };

        let hosts = lab.boot_all(["cp-0", "cp-1", "worker-3"]);
        let ([first, second, worker], names) = (&hosts, ["cp-0", "cp-1", "worker-3"]);
        let mut inventory = lab.inventory();
        inventory.control_plane(first).control_plane(second);
        inventory
            .worker(worker)
            .set("cluster.name = 'edge'")
            .write();
        let old = |line: &str| _ = lab.command(&released).args(line.split(' ')).run().success();
        old("apply edge.kb");
        first.kubectl("create configmap before --from-literal=is=kept");
        old("backup -o edge.backup");
        first.kubectl("create configmap after");

        let lives = || {
            hosts
                .each_ref()
                .map(|it| it.processes("^(kubelet|containerd|kube-.*|etcd|coredns)$"))
        };
        let before = lives();
        follow("delivery", "stage");
        lab.run("apply edge.kb").success();
        assert_eq!(lives(), before);
        follow("applying", "apply");
        lab.run("apply delta.kb --yes")
            .success()
            .says("whose programs it has")
            .never_says("install the programs");
        assert_eq!(worker.sh("cat /etc/site-motd"), "from the delta");

        follow("recovery", "restore");
        assert_eq!(
            first.kubectl("get configmap before after --ignore-not-found -o name"),
            "configmap/before"
        );
        prove_cluster(first, &names);

        follow("upgrading", "backup");
        assert_runs(KUBERNETES, &lab, &hosts);
        assert_eq!(
            first.kubectl("get configmap before -o 'jsonpath={.data.is}'"),
            "kept"
        );
        follow("health", "certs");
        prove_cluster(first, &names);

        follow("recovery", "remove");
        inventory.remove(second).remove(worker).write();
        prove_cluster(first, &["cp-0"]);
        follow("recovery", "reset");
        first.sh("test ! -e /opt/kbundle; test ! -e /etc/kubernetes");
    }
}
