//! Programs and images from wherever they are.

use kbundle_bundles::{Digest, oci};
use serde_json::json;

use crate::{
    upstream::{BOTH, Flavour, gzip, layer, script, tar},
    world::World,
};

#[test]
fn every_kind_of_manifest_and_layer_gives_the_same_plain_layers() {
    let world = World::new();
    let flavours = [
        Flavour::Oci,
        Flavour::DockerList,
        Flavour::ZstdAlone,
        Flavour::PlainAlone,
    ];
    for flavour in flavours {
        let top = world.server.image("web:1", "web", &["amd64"], flavour);
        for (name, original) in [
            ("example.com/web:1".to_owned(), false),
            (format!("example.com/web@{top}"), true),
        ] {
            world.manifest(
                &format!("images = [{{ name = \"{name}\", original-layers = {original} }}]"),
                "",
            );
            world
                .sh("rm -rf cache kbundle.lock; kbundle build; kbundle verify edge-1.kb")
                .ok();
            let image = world.image(&name);
            assert_eq!(
                (image.top().digest, image.layers[1].plain.digest),
                (top, Digest::of(layer("web", "amd64")))
            );
            let carried = if original {
                image.layers[1].upstream.blob()
            } else {
                image.layers[1].plain
            };
            assert!(
                world.bundle("edge-1.kb").carried().contains(&carried),
                "{flavour:?}"
            );
        }
    }
}

#[test]
fn a_digest_in_a_name_outranks_the_tag_and_the_mirror() {
    let world = World::new();
    world.run("lock").ok();
    let first = world.server.image("app:1", "first", &BOTH, Flavour::Oci);
    world.server.image("app:1", "second", &BOTH, Flavour::Oci);
    world.manifest(&format!("images = [\"example.com/app:1@{first}\"]"), "");
    world.run("lock").ok().never_says("mirror's word");
    assert_eq!(world.image("example.com/app:1").top().digest, first);

    let claimed = Digest::of("claimed");
    world
        .server
        .put(&format!("/v2/app/manifests/{claimed}"), "{}");
    world.edit("kbundle.toml", &first.hex(), &claimed.hex());
    world
        .run("lock")
        .exits(1)
        .says("differs from the digest in its name")
        .says(&Digest::of("{}").hex());
}

#[test]
fn images_that_are_absent_obsolete_or_inconsistent_are_named() {
    let world = World::new();
    world.server.put(
        "/v2/old/manifests/1",
        r#"{"schemaVersion":1,"fsLayers":[]}"#,
    );
    world
        .server
        .image_of("liar:1", &["amd64"], Flavour::Oci, |_| {
            vec![(Digest::of("a"), gzip(b"b"))]
        });
    for (name, expected) in [
        ("absent", "404 Not Found"),
        ("old", "schema 2"),
        ("liar", "but the image's config says"),
    ] {
        world.manifest(&format!("images = [\"example.com/{name}:1\"]"), "");
        world
            .run("lock")
            .exits(1)
            .says(&format!("example.com/{name}:1: "))
            .says(expected);
    }
}

#[test]
fn programs_come_from_files_and_urls() {
    let world = World::new();
    let crun = zstd::encode_all(&tar(&[("usr/bin/runc", &script("own runc"))])[..], 1).unwrap();
    world.server.put("/files/runc-1.4.3.tar.zst", crun.clone());
    world.server.put("/files/kubectl", script("own kubectl"));
    world.write("own/kubelet amd64", script("own kubelet"));
    let sources = format!(
        r#"[sources]
        kubelet = "file:own/kubelet {{arch}}"
        kubectl = "https://example.com/kubectl"
        runc = {{ from = "https://example.com/runc-{{version}}.tar.zst", sha256.amd64 = "{}" }}"#,
        Digest::of(&crun).hex(),
    );
    world.manifest("", &sources);
    world
        .run("build")
        .ok()
        .says("nothing vouches for https://example.com/kubectl")
        .never_says("vouches for https://example.com/runc");
    for (name, position) in [("kubectl", 4), ("kubelet", 5), ("runc", 6)] {
        assert_eq!(
            world.lock().binaries[position].files[0].digest,
            Digest::of(script(&format!("own {name}")))
        );
    }

    world.write("own/kubelet amd64", script("rebuilt"));
    world
        .run("build")
        .exits(1)
        .says("differs from its pin")
        .says(&Digest::of(script("rebuilt")).hex());
    world
        .run("build --offline --locked")
        .exits(1)
        .says("differs from its pin");
    world.run("lock --update kubelet").ok().says("~ kubelet");
    world.edit(
        "kbundle.toml",
        &Digest::of(&crun).hex(),
        &Digest::of("").hex(),
    );
    world
        .run("lock")
        .exits(1)
        .says("differs from the manifest's sha256");
}

#[test]
fn what_a_host_could_not_run_fails_the_lock() {
    let world = World::new();
    let arm64 = [&b"\x7fELF"[..], &[0; 14], &[183, 0]].concat();
    for (program, content, expected) in [
        (
            "runc",
            b"<html>Log in".to_vec(),
            "runc is not a Linux program",
        ),
        (
            "runc",
            arm64,
            "runc is built for another platform than linux/amd64",
        ),
        (
            "containerd",
            gzip(&tar(&[("bin/containerd", &script(""))])),
            "a file named containerd-shim-runc-v2",
        ),
        (
            "crictl",
            tar(&[("a/crictl", &script("")), ("b/crictl", &script(""))]),
            "it holds crictl twice",
        ),
        (
            "crictl",
            tar(&[("crictl", &script(""))])[..515].to_vec(),
            "it ends in the middle of crictl",
        ),
    ] {
        world.write("program", content);
        world.manifest("", &format!("[sources]\n{program} = \"file:program\""));
        world.run("lock").exits(1).says(expected);
    }
}

/// What `docker save` wrote before Docker 25: no OCI manifest, and a link for a repeated layer.
fn docker_archive(content: &str) -> Vec<u8> {
    let plain = layer(content, "amd64");
    let diff_id = Digest::of(&plain);
    let config = json!({ "os": "linux", "architecture": "amd64", "rootfs": { "diff_ids": [diff_id, diff_id] } });
    let listing = json!([
        { "Config": "none.json", "RepoTags": ["other:1"], "Layers": [] },
        { "Config": "c.json", "RepoTags": ["app:1"], "Layers": ["a/layer.tar", "b/layer.tar"] },
    ]);
    let files = tar(&[
        ("a/layer.tar", &plain),
        ("c.json", config.to_string().as_bytes()),
        ("./manifest.json", listing.to_string().as_bytes()),
    ]);
    let mut archive = tar::Builder::new(files[..files.len() - 1024].to_vec());
    let mut link = tar::Header::new_gnu();
    link.set_entry_type(tar::EntryType::Symlink);
    link.set_size(0);
    archive
        .append_link(&mut link, "b/layer.tar", "../a/layer.tar")
        .unwrap();
    archive.into_inner().unwrap()
}

#[test]
fn a_docker_archive_is_read_and_noticed_when_it_changes() {
    let world = World::new();
    world.write("app.tar.gz", gzip(&docker_archive("app")));
    world.manifest(
        r#"images = [{ name = "app:1", from = "docker-archive:app.tar.gz" }]"#,
        "",
    );
    world.sh("kbundle build -o first.kb; kbundle verify first.kb; rm -r cache; kbundle build; cmp first.kb edge-1.kb").ok();
    let image = world.image("docker.io/library/app:1");
    assert_eq!(
        (image.manifest.media_type.as_str(), image.layers.len()),
        (oci::MANIFEST, 2)
    );

    world.write("app.tar.gz", docker_archive("rebuilt"));
    world
        .run("lock --check")
        .exits(3)
        .says("app.tar.gz differs from its pin");
    world
        .run("lock")
        .exits(1)
        .says("`kbundle lock --update docker.io/library/app:1`");
    world
        .run("lock --update docker.io/library/app:1")
        .ok()
        .says("~ docker.io/library/app");
    world.edit("kbundle.toml", "app:1", "app:2");
    world.run("lock").exits(1).says("it holds: other:1, app:1");
    world.write("app.tar.gz", &docker_archive("cut")[..1000]);
    world.run("lock").exits(1).says("whole tar archive");
}

#[test]
fn a_layout_can_supply_any_image_even_one_of_kubeadms() {
    let world = World::new();
    world.edit(
        "kbundle.toml",
        "images",
        "platforms = [\"linux/amd64\", \"linux/arm64\"]\nimages",
    );
    world.sh("kbundle build; kbundle inspect edge-1.kb --extract images -o layout; tar -C layout -cf layout.tar .").ok();
    let before = world.lock();
    world.edit(
        "kbundle.toml",
        r#""example.com/web:1""#,
        r#"{ name = "example.com/web:1", from = "oci:layout" }, { name = "registry.k8s.io/pause:3.10.1", from = "oci:layout.tar" }"#,
    );
    world.sh("rm -r cache kbundle.lock").ok();
    world.server.requests();
    world.sh("kbundle build; kbundle verify edge-1.kb").ok();
    assert!(
        !world
            .server
            .requests()
            .iter()
            .any(|it| it.path.starts_with("/v2/web") || it.path.starts_with("/v2/pause"))
    );
    let facts = |lock: &kbundle_bundles::Lock| {
        Vec::from_iter(
            lock.images
                .iter()
                .map(|it| (it.name(), it.purpose, it.config.digest)),
        )
    };
    assert_eq!(facts(&world.lock()), facts(&before));
}

#[test]
fn a_name_in_an_archive_is_bounded_and_its_files_are_not() {
    let world = World::new();
    let large = [script("runc"), vec![b'#'; 3 << 20]].concat();
    let archive = |name_length| {
        let name = "n".repeat(name_length);
        gzip(&tar(&[("skipped", &large), (&name, b""), ("runc", &large)]))
    };
    world.write("archive", archive(2 << 20));
    for (top, tables) in [
        (r#"images = [{ name = "app:1", from = "oci:archive" }]"#, ""),
        ("", "[sources]\nrunc = 'file:archive'"),
    ] {
        world.manifest(top, tables);
        world.run("lock").exits(1).says("over the limit of 1 MiB");
    }
    world.write("archive", archive(4000));
    world.run("lock").ok();
    assert_eq!(world.lock().binaries[6].files[0].digest, Digest::of(large));
}
