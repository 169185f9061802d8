//! Pins stay until someone moves them.

use kbundle_bundles::{Digest, Platform, Purpose};

use crate::{
    upstream::{BOTH, Flavour, script},
    world::World,
};

#[test]
fn a_lock_pins_defaults_audiences_and_upstreams_names() {
    let world = World::new();
    world
        .server
        .image("etcd:3.5.16-0", "older etcd", &BOTH, Flavour::Oci);
    world.server.image(
        "labring/lvscare:v5.0.1",
        "lvscare",
        &BOTH,
        Flavour::DockerList,
    );
    world.manifest(
        r#"images = [{ name = "example.com/web:1", only = ["gpu"] }]"#,
        "etcd = \"3.5.16-0\"\n[lvscare]\nimage = \"ghcr.io/labring/lvscare:v5.0.1\"",
    );
    world
        .run("lock")
        .ok()
        .says("Wrote kbundle.lock: Kubernetes 1.34.3")
        .says("mirror's word alone: cni-plugins");

    let lock = world.lock();
    let entries = lock.artifacts().map(|it| {
        format!(
            "{} {}",
            it.name().replace("registry.k8s.io/", ""),
            it.only()
        )
    });
    assert_eq!(
        Vec::from_iter(entries).join("; "),
        "cni-plugins all; containerd all; crictl all; kubeadm all; kubectl control-plane; kubelet all; runc all; \
         example.com/web:1 gpu; ghcr.io/labring/lvscare:v5.0.1 all; coredns/coredns:v1.12.1 all; \
         etcd:3.5.16-0 control-plane; kube-apiserver:v1.34.3 control-plane; \
         kube-controller-manager:v1.34.3 control-plane; kube-proxy:v1.34.3 all; \
         kube-scheduler:v1.34.3 control-plane; pause:3.10.1 all",
    );
    let files = lock.binaries[..2]
        .iter()
        .flat_map(|it| &it.files)
        .map(|file| file.path.as_str());
    assert_eq!(
        Vec::from_iter(files),
        [
            "cni/bridge",
            "cni/loopback",
            "bin/containerd",
            "bin/containerd-shim-runc-v2",
            "bin/ctr"
        ]
    );
    assert_eq!(
        lock.binaries[3].source,
        "https://dl.k8s.io/release/v1.34.3/bin/linux/amd64/kubeadm"
    );
    assert_eq!(lock.images[1].purpose, Purpose::Lvscare);
    assert!(
        !String::from_utf8(world.read("kbundle.lock"))
            .unwrap()
            .contains("127.0.0.1")
    );
}

#[test]
fn what_moves_upstream_changes_nothing_until_updated() {
    let world = World::new();
    world.run("build -o before.kb").ok();
    let moved = world
        .server
        .image("web:1", "newer web", &BOTH, Flavour::Oci);
    world.server.kubernetes("1.34.4");
    world.empty_store();
    world.server.requests();

    world
        .run("lock")
        .ok()
        .says("up to date")
        .never_says("mirror");
    assert!(world.server.requests().is_empty());
    world.run("build -o after.kb").ok();
    assert_eq!(world.digest("before.kb"), world.digest("after.kb"));

    world
        .run("lock --update web")
        .ok()
        .says("~ example.com/web (linux/amd64): digest")
        .says(&moved.short())
        .never_says("1.34.4");
    world
        .server
        .image("web:1", "newest web", &BOTH, Flavour::Oci);
    world
        .run("lock --update kubernetes")
        .ok()
        .says("~ kubelet (linux/amd64): version 1.34.3 -> 1.34.4");
    assert_eq!(world.image("example.com/web:1").top().digest, moved);
    assert_eq!(
        world.image("registry.k8s.io/kube-proxy:v1.34.4").purpose,
        Purpose::KubeProxy
    );

    let all = world.run("lock --update --json").ok().json();
    assert_eq!(all["changes"].as_array().unwrap().len(), 1, "{all}");
    assert_eq!(all["changes"][0]["name"], "example.com/web");
    world
        .run("lock --update wbe")
        .exits(2)
        .says("nothing named \"wbe\"");
}

#[test]
fn a_pinned_default_stays_until_it_is_updated_or_too_old() {
    let world = World::new();
    world.server.containerd("1.7.24");
    world.manifest("", "[runtime]\ncontainerd = \"1.7.24\"");
    world.run("lock").ok();
    world.manifest("", "");
    world.run("lock --check").ok();
    let old = world.read("kbundle.lock");
    world
        .run("lock --update containerd")
        .ok()
        .says("version 1.7.24 -> 2.3.4");

    world.write("kbundle.lock", old);
    world.server.kubernetes("1.36.1");
    world.server.tools("1.36");
    world.edit("kbundle.toml", "1.34", "1.36");
    world
        .run("lock")
        .ok()
        .says("version 1.7.24 -> 2.3.4")
        .says("~ crictl (linux/amd64): version 1.34.0 -> 1.36.0");
    world.edit(
        "kbundle.toml",
        "\"1.36\"",
        "\"1.36\"\n[runtime]\ncontainerd = \"1.7.24\"",
    );
    world
        .run("lock")
        .exits(2)
        .says("containerd 1.7.24 is too old for Kubernetes 1.36");
}

#[test]
fn a_stale_lock_fails_the_check_without_a_request() {
    let world = World::new();
    world
        .run("build --locked")
        .exits(3)
        .says("kbundle.lock does not exist");
    world.run("lock").ok();
    let lock = world.digest("kbundle.lock");
    world.server.requests();
    let web = r#"images = ["example.com/web:1"]"#;
    for (top, tables, expected) in [
        ("", "", "- example.com/web (linux/amd64)"),
        (
            r#"images = ["example.com/web:2"]"#,
            "",
            "example.com/web:2 (linux/amd64) is not pinned",
        ),
        (
            r#"images = [{ name = "example.com/web:1", only = ["gpu"] }]"#,
            "",
            "hosts all -> gpu",
        ),
        (
            &format!("{web}\noriginal-layers = true"),
            "",
            "layers plain -> original",
        ),
        (
            &format!("{web}\nplatforms = [\"linux/arm64\"]"),
            "",
            "kubelet 1.34.3 (linux/arm64) is not pinned",
        ),
        (
            web,
            "etcd = \"3.5.16-0\"",
            "etcd:3.5.16-0 (linux/amd64) is not pinned",
        ),
        (
            web,
            "[runtime]\nrunc = \"1.3.0\"",
            "runc 1.3.0 (linux/amd64) is not pinned",
        ),
        (web, "[runtime]\ncrictl = false", "- crictl"),
        (
            web,
            "[sources]\nrunc = \"file:runc\"",
            "runc 1.4.3 (linux/amd64) is not pinned",
        ),
    ] {
        world.manifest(top, tables);
        for command in ["lock --check", "build --locked"] {
            world
                .run(command)
                .exits(3)
                .says("run `kbundle lock`")
                .says(expected);
        }
    }
    assert!(world.server.requests().is_empty() && !world.path("edge-1.kb").exists());
    assert_eq!(world.digest("kbundle.lock"), lock);
}

#[test]
fn content_that_differs_shows_both_digests() {
    let world = World::new();
    let path = "/k8s/release/v1.34.3/bin/linux/amd64/kubelet";
    let swapped = Digest::of(script("swapped")).to_string();
    world.run("lock").ok();
    let pinned = world.lock().binaries[5].digest.to_string();
    world.empty_store();
    world.server.put(path, script("swapped"));
    world
        .run("build")
        .exits(1)
        .says("kubelet (linux/amd64)")
        .says("differs from its pin")
        .says(&pinned)
        .says(&swapped);
    world
        .run("lock --update")
        .exits(1)
        .says("differs from upstream's checksum file")
        .says(&pinned)
        .says(&swapped);

    world.server.kubernetes("1.34.3");
    world.empty_store();
    let layer = world.image("example.com/web:1").layers[1].upstream.digest;
    world
        .server
        .put(&format!("/v2/web/blobs/{layer}"), script("swapped"));
    world
        .run("build")
        .exits(1)
        .says("example.com/web:1")
        .says(&layer.to_string())
        .says(&swapped);
    assert!(!world.path("edge-1.kb").exists());
}

#[test]
fn an_edited_lock_does_not_become_a_bundle() {
    let world = World::new();
    world.run("lock").ok();
    let (web, pause) = (
        world.image("example.com/web:1"),
        world.image("registry.k8s.io/pause:3.10.1"),
    );
    world.edit(
        "kbundle.lock",
        &web.layers[1].plain.digest.hex(),
        &pause.layers[1].plain.digest.hex(),
    );
    world
        .run("build")
        .exits(1)
        .says("the lock is wrong about example.com/web:1");
    world.edit("kbundle.lock", "format = 1", "format = 2");
    world.run("build").exits(3).says("use a newer kbundle");
}

#[test]
fn a_second_platform_comes_from_the_pinned_index_and_has_its_own_packs() {
    let world = World::new();
    world.run("lock").ok();
    let index = world.image("example.com/web:1").index;
    world.server.image("web:1", "moved", &BOTH, Flavour::Oci);
    world.edit(
        "kbundle.toml",
        "images",
        "platforms = [\"linux/amd64\", \"linux/arm64\"]\nimages",
    );
    world
        .run("build")
        .ok()
        .says("+ example.com/web (linux/arm64)");
    world.run("verify edge-1.kb").ok();

    let bundle = world.bundle("edge-1.kb");
    let webs = bundle
        .lock()
        .images
        .iter()
        .filter(|image| image.repository == "example.com/web");
    assert_eq!(
        Vec::from_iter(webs.map(|image| &image.index)),
        [&index, &index]
    );
    for platform in [Platform::Amd64, Platform::Arm64] {
        let own = bundle
            .lock()
            .artifacts()
            .filter(|it| it.platform() == Some(platform));
        let own = Vec::from_iter(own.flat_map(|it| it.blobs()));
        let is_own = |segment: &kbundle_bundles::Segment| own.contains(&segment.blob);
        let sent = Vec::from_iter(
            bundle
                .packs()
                .iter()
                .filter(|pack| pack.segments.iter().any(is_own)),
        );
        assert!(
            sent.len() < bundle.packs().len()
                && sent.iter().all(|pack| pack.segments.iter().all(is_own))
        );
    }
}

#[test]
fn a_foreign_platform_alone_still_asks_the_native_kubeadm() {
    let world = World::new();
    let foreign = if cfg!(target_arch = "aarch64") {
        "amd64"
    } else {
        "arm64"
    };
    world.server.release(
        &format!("/k8s/release/v1.34.3/bin/linux/{foreign}/kubeadm"),
        script("\nexit 1"),
    );
    world.manifest(&format!("platforms = [\"linux/{foreign}\"]"), "");
    world.run("lock").ok();
    assert!(
        world
            .lock()
            .artifacts()
            .all(|it| it.platform().unwrap().architecture() == foreign)
    );
}

#[test]
fn an_image_that_lacks_a_platform_fails_by_name() {
    for flavour in [Flavour::Oci, Flavour::PlainAlone] {
        let world = World::new();
        world.server.image("web:1", "web", &["amd64"], flavour);
        world.edit(
            "kbundle.toml",
            "images",
            "platforms = [\"linux/amd64\", \"linux/arm64\"]\nimages",
        );
        world
            .run("lock")
            .exits(1)
            .says("example.com/web:1: it has no linux/arm64, only [linux/amd64]");
        assert!(!world.path("kbundle.lock").exists());
    }
}

#[test]
fn the_ready_made_manifests_lock() {
    let ready = std::fs::read_dir(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../manifests/ready"
    ))
    .unwrap();
    let ready = Vec::from_iter(
        ready
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_file()),
    );
    assert!(ready.len() >= 3);
    for path in ready {
        let minor = path
            .file_stem()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_start_matches("kubernetes-");
        let world = World::new();
        world.server.kubernetes(&format!("{minor}.2"));
        world.server.tools(minor);
        world.server.image(
            "labring/lvscare:v5.0.1",
            "lvscare",
            &BOTH,
            Flavour::DockerList,
        );
        world.write("kbundle.toml", std::fs::read(&path).unwrap());
        world
            .run("lock")
            .ok()
            .says(&format!("Kubernetes {minor}.2"));
        assert_eq!(
            world.image("ghcr.io/labring/lvscare:v5.0.1").purpose,
            Purpose::Lvscare
        );
    }
}

#[test]
fn a_lock_cannot_ship_one_program_under_anothers_digest() {
    let world = World::new();
    world.run("build -o before.kb").ok();
    world
        .run("build -o kbundle.toml")
        .exits(2)
        .says("is an input");
    let sound = world.lock();
    let runc = sound
        .binaries
        .iter()
        .find(|it| it.name == "runc")
        .unwrap()
        .blob();
    for name in ["kubelet", "containerd"] {
        let mut lock = sound.clone();
        let binary = lock.binaries.iter_mut().find(|it| it.name == name).unwrap();
        (binary.files[0].digest, binary.files[0].size) = (runc.digest, runc.size);
        let text = kbundle_manifests::lock_text(&lock).unwrap();
        world.write("kbundle.lock", &text);
        world
            .run("build --locked")
            .exits(1)
            .says("the lock pins")
            .says(name);

        world.write("moved.lock", text.replace("https://", "https://elsewhere."));
        world.run("diff before.kb moved.lock").says("contents");
    }
}

#[test]
fn an_etcd_that_cannot_restore_is_raised_unless_it_is_pinned() {
    let world = World::new();
    world.server.kubernetes_with("1.34.0", "etcd:3.6.4-0");
    let etcd = |line: &str| {
        world.run(line).ok();
        world
            .lock()
            .images
            .into_iter()
            .find(|it| it.purpose == Purpose::Etcd)
            .unwrap()
            .tag
            .unwrap()
    };
    world.manifest("", "etcd = '3.6.4-0'");
    assert_eq!(etcd("lock"), "3.6.4-0");
    world.manifest("", "");
    assert_eq!(etcd("lock"), "3.6.4-0");
    assert_eq!(etcd("lock --update"), "3.6.5-0");
}

#[test]
fn etcd_is_raised_for_a_new_minor_whose_kubeadm_asks_for_the_pinned_one() {
    let world = World::new();
    let server = &world.server;
    server.image("etcd:3.5.26-0", "later etcd", &BOTH, Flavour::Oci);
    for (minor, tag) in [("1.32", "3.5.21-0"), ("1.33", "3.5.26-0")] {
        server.kubernetes_with(&format!("{minor}.9"), "etcd:3.5.21-0");
        server.tools(minor);
        let text = format!("name = 'edge'\nversion = '1'\nkubernetes.version = '{minor}.9'");
        world.write("kbundle.toml", text);
        world.run("lock").ok();
        world.image(&format!("registry.k8s.io/etcd:{tag}"));
    }
}
