//! Add-ons of plain manifests, files and hooks. Charts and packages need real tools, and are in `tests/e2e`.

use crate::{
    upstream::{BOTH, Flavour},
    world::World,
};

const ADDON: &str = "[[addon]]\nname = \"web\"\nmanifests = \"web\"";

fn pod(container: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: web}}\nspec:\n  containers: [{{{container}}}]\n"
    )
}

#[test]
fn images_are_found_and_a_changed_manifest_moves_the_lock() {
    let world = World::new();
    world.server.image("web:2", "web 2", &BOTH, Flavour::Oci);
    world.manifest("", &format!("{ADDON}\nonly = [\"worker\"]"));
    world.write("web/deep/pod.yml", pod("image: 'example.com/web:1'"));
    world.write("web/README.md", "no manifest");
    world.run("build -o 1.kb").ok();
    world.run("inspect 1.kb").ok().says("Pod/web of add-on web");
    assert_eq!(world.image("example.com/web:1").only.to_string(), "worker");

    world.write(
        "web/deep/pod.yml",
        format!(
            "\u{feff}{}",
            pod("image: 'example.com/web:1'").replace('\n', "\r\n")
        ),
    );
    world.run("build --locked -o 2.kb").ok();
    assert_eq!(world.digest("1.kb"), world.digest("2.kb"));

    world.edit("web/deep/pod.yml", "web:1", "web:2");
    world
        .run("build --locked -o 2.kb")
        .exits(3)
        .says("add-on web");
    world.run("build -o 2.kb").ok();
    world
        .run("diff 1.kb 2.kb")
        .says("~ web: digest")
        .says("version 1 -> 2");
}

#[test]
fn enforcing_network_policy_is_locked_and_shown() {
    let world = World::new();
    world.write("web/pod.yaml", pod("image: 'example.com/web:1'"));
    world.manifest("", ADDON);
    world.run("build -o 1.kb").ok();
    world
        .sh("cat kbundle.lock")
        .ok()
        .never_says("network-policy");
    world.run("inspect 1.kb").ok().never_says("NetworkPolicy");

    world.manifest("", &format!("{ADDON}\nnetwork-policy = true"));
    world.run("lock --check").exits(3).says("add-on web");
    world.run("build -o 2.kb").ok();
    world.sh("cat kbundle.lock").says("network-policy = true");
    world.run("inspect 2.kb").says("enforces NetworkPolicy");
    world.run("diff 1.kb 2.kb").says("~ web: ");

    world.manifest("", &format!("{ADDON}\nnetwork-policy = false"));
    world.run("build -o 3.kb").ok();
    let differences = world.run("diff 1.kb 3.kb");
    differences.says("manifest").never_says("web");
}

#[test]
fn what_would_fail_offline_fails_the_build() {
    let world = World::new();
    world.manifest("", ADDON);
    world.write(
        "web/pod.yaml",
        pod("image: 'example.com/web:1', imagePullPolicy: Always"),
    );
    world.run("lock").ok();

    world.write(
        "web/pod.yaml",
        pod("image: 'example.com/web:1', args: ['--helper=example.com/helper:3', 'org/thing:4']"),
    );
    world
        .run("lock")
        .exits(1)
        .says("example.com/helper:3")
        .says("docker.io/org/thing:4")
        .says("exclude-images");
    world
        .server
        .image("helper:3", "helper", &BOTH, Flavour::Oci);
    world.write(
        "vendor.txt",
        "# Version 3\r\n\r\nexample.com/helper:3\r\nexample.com/helper:3\r\n",
    );
    let excluding = format!("{ADDON}\nexclude-images = [\"org/thing\"]");
    world.manifest("image-lists = [\"vendor.txt\"]", &excluding);
    world.run("build -o 1.kb").ok();
    world
        .run("inspect 1.kb")
        .says("listed; Pod/web of add-on web");
    world.manifest("", &excluding);
    world.run("lock").exits(1).says("example.com/helper:3");
}

#[test]
fn the_next_bundle_is_made_from_the_manifest_that_one_carries() {
    let world = World::new();
    world
        .server
        .image("helper:3", "helper", &BOTH, Flavour::Oci);
    world.write("vendor.txt", "example.com/helper:3\n");
    world.write("web/pod.yaml", pod("image: 'example.com/web:1'"));
    world.manifest(
        "# a private remark\nimage-lists = [{ file = 'vendor.txt', only = ['worker'] }]",
        ADDON,
    );
    world.run("build -o 1.kb").ok();
    world.empty_store();
    world.run("inspect 1.kb --extract manifest -o next").ok();
    world
        .sh("cat next/*")
        .says("example.com/helper:3")
        .never_says("private remark");
    world
        .sh("kbundle build -f next/kbundle.toml --offline --from 1.kb -o 2.kb; cmp 1.kb 2.kb")
        .ok();
    world.edit(
        "next/kbundle.toml",
        "name = \"web\"",
        "name = \"web\"\nnamespace = \"shop\"",
    );
    world
        .run("build -f next/kbundle.toml --offline --from 1.kb -o 2.kb")
        .ok();
    world
        .run("diff 1.kb 2.kb")
        .says("namespace default -> shop");

    // A lock from before bundles had manifests gives the bytes that it always gave.
    let mut lock = world.lock();
    lock.manifest = None;
    world.write("kbundle.lock", kbundle_manifests::lock_text(&lock).unwrap());
    world.run("build -o 3.kb").ok();
    assert_eq!(world.bundle("3.kb").lock(), &lock);
    world
        .run("inspect 3.kb --extract manifest -o none")
        .exits(1)
        .says("carries no manifest");
}

#[test]
fn files_and_hooks_are_carried_and_rebuilt_without_their_sources() {
    let world = World::new();
    let file = |role| {
        format!("[[file]]\nfrom = \"{role}.conf\"\nto = \"/etc/site.conf\"\nonly = [\"{role}\"]\n")
    };
    world.manifest(
        "",
        &format!(
            "{}{}[[hook]]\nscript = \"go.sh\"\nwhen = \"after-join\"",
            file("worker"),
            file("master")
        ),
    );
    world.write("worker.conf", b"\xff\r\n");
    world.write("master.conf", "");
    world.write("go.sh", "true\r\n");
    world.run("build -o 1.kb").ok();
    world
        .run("inspect 1.kb --extract /etc/site.conf -o files")
        .ok();
    world.run("inspect 1.kb --extract go.sh -o hooks").ok();
    assert_eq!(
        [
            world.read("files/worker-worker.conf"),
            world.read("hooks/go.sh")
        ],
        [&b"\xff\r\n"[..], b"true\n"]
    );

    world.empty_store();
    world
        .sh("rm *.conf go.sh; kbundle build --locked --offline --from 1.kb -o 2.kb; cmp 1.kb 2.kb")
        .ok();
}

#[test]
fn the_list_of_hidden_images_can_be_pasted() {
    let world = World::new();
    world
        .server
        .image("helper:3", "helper", &BOTH, Flavour::Oci);
    world.write(
        "web/pod.yaml",
        pod("image: 'example.com/web:1', args: ['--helper=example.com/helper:3']"),
    );
    world.manifest("", ADDON);
    let paste = "kbundle lock 2>&1 | sed -n '/^images = /,/^]/p' | cat - kbundle.toml >pasted; mv pasted kbundle.toml";
    world.sh(paste).ok();
    world.run("lock").ok().says("example.com/helper:3");

    // Only the user knows this one's tag.
    world
        .server
        .image("helper:latest", "helper", &BOTH, Flavour::Oci);
    world.write(
        "web/pod.yaml",
        pod("image: 'example.com/web:1', args: ['--image-repository=example.com/helper']"),
    );
    world.manifest("", ADDON);
    world.sh(paste).ok();
    world.run("lock").exits(2).says("helper:<tag>");
}

#[test]
fn an_operator_that_names_no_image_is_pointed_out() {
    let world = World::new();
    world
        .server
        .image("operator:1", "operator", &BOTH, Flavour::Oci);
    world.write("web/pod.yaml", pod("image: 'example.com/operator:1'"));
    world.manifest("", ADDON);
    world.run("lock").ok().never_says("may start images");
    world.write(
        "web/own.yaml",
        "{apiVersion: example.com/v1, kind: Network, metadata: {name: main}}",
    );
    world
        .run("lock")
        .ok()
        .says("may start images for Network/main");
}

#[test]
fn a_ready_add_on_brings_its_hidden_images_and_keeps_its_locked_version() {
    let world = World::new();
    world
        .server
        .image("helper:3", "helper", &BOTH, Flavour::Oci);
    for version in ["1.1.1", "2.0.0"] {
        let container = format!(
            "image: 'example.com/web:1', args: ['{version}', '--helper=example.com/helper:3']"
        );
        world.server.put(
            &format!("/raw/kubernetes-sigs/kube-network-policies/v{version}/install.yaml"),
            pod(&container),
        );
    }
    let locks = |flags: &str, version: &str| {
        world.run(&format!("lock{flags}")).ok();
        let addon = &world.lock().addons[0];
        assert!(
            addon.network_policy && addon.manifests[0].source.contains(version),
            "{addon:?}"
        );
    };
    let ready = "[[addon]]\nready = 'kube-network-policies'";
    world.manifest("", &format!("{ready}\nversion = 'v2.0.0'"));
    locks("", "2.0.0");
    assert_eq!(
        world.image("example.com/helper:3").purpose,
        kbundle_bundles::Purpose::Addon
    );
    world.manifest("", ready);
    locks(" --check", "2.0.0");
    locks(" --update kube-network-policies", "1.1.1");
}

#[test]
fn diff_shows_texts_and_no_secret() {
    let world = World::new();
    let private = "[[file]]\nfrom = 'key'\nto = '/etc/key'\nmode = '0600'";
    world.manifest(
        "",
        &format!("{ADDON}\n{private}\n[[hook]]\nscript = 'go.sh'\nwhen = 'after-join'"),
    );
    world.write(
        "web/same.yaml",
        "{apiVersion: v1, kind: Namespace, metadata: {name: same}}",
    );
    for (number, flags) in [(1, ""), (2, " --since 1.kb")] {
        let secret = format!(
            "{{apiVersion: v1, kind: Secret, metadata: {{name: login}}, stringData: {{word: hush{number}}}}}"
        );
        world.write(
            "web/all.yaml",
            format!(
                "{}---\n{secret}",
                pod(&format!("image: 'example.com/web:1', name: v{number}"))
            ),
        );
        world.write("key", format!("hush{number}"));
        world.write("go.sh", format!("echo {number}\nPASSWORD=hush{number}\n"));
        world.run(&format!("build -o {number}.kb{flags}")).ok();
    }
    for later in ["2.kb", "kbundle.lock"] {
        world
            .run(&format!("diff 1.kb {later}"))
            .ok()
            .says("web: Pod/web\n")
            .says("+  containers: [{image: 'example.com/web:1', name: v2}]")
            .says("-echo 1\n  +echo 2")
            .says("it is a Secret")
            .never_says("hush")
            .never_says("Namespace");
    }

    // Neither delta carries the hook's text, and a new hook has no earlier one.
    world.run("build -o 3.kb --since 2.kb").ok();
    world.write("go.sh", "echo 4\n");
    world.write("new.sh", "echo new\n");
    world
        .sh(r#"printf '\n[[hook]]\nscript = "new.sh"\nwhen = "after-join"\n' >>kbundle.toml"#)
        .ok();
    world.run("build -o 4.kb --since 3.kb").ok();
    world
        .run("diff 3.kb 4.kb")
        .ok()
        .says("-echo 2")
        .says("+echo new");
    world.empty_store();
    world.run("diff 1.kb kbundle.lock").ok().says("not at hand");
}

#[test]
fn a_hook_keeps_the_pin_that_the_first_release_gave_it() {
    let world = World::new();
    world.manifest("", "[[hook]]\nscript = 'go.sh'\nwhen = 'after-join'");
    world.write("go.sh", "true\r");
    world.run("lock").ok();
    assert_eq!(world.lock().hooks[0].script.digest, world.digest("go.sh"));
}

#[test]
fn diff_shows_the_text_of_a_files_new_variant() {
    let world = World::new();
    let file = |role: &str| {
        world.write(role, format!("for the {role}\n"));
        format!("[[file]]\nfrom = '{role}'\nto = '/etc/site.conf'\nonly = ['{role}']\n")
    };
    world.manifest("", &file("worker"));
    world.run("build -o 1.kb").ok();
    world.manifest("", &(file("worker") + &file("master")));
    world.run("build -o 2.kb").ok();
    world.run("diff 1.kb 2.kb").ok().says("+for the master");
}

#[test]
fn a_file_from_a_mirror_is_pointed_out() {
    let world = World::new();
    world.run("lock").ok();
    world.server.put("/files/motd", "hello");
    let file = "[[file]]\nfrom = 'https://example.com/motd'\nto = '/etc/motd'";
    world.manifest("", file);
    world
        .run("lock")
        .ok()
        .says("mirror's word alone: /etc/motd");
}

#[test]
fn kustomize_fetches_nothing() {
    let world = World::new();
    world.manifest("", ADDON);
    for key in ["resources", "transformers", "patchesStrategicMerge"] {
        let text = format!("{key}: ['https://example.com/a.yaml']");
        world.write("web/kustomization.yaml", text);
        world.run("lock").exits(1).says("not on this machine");
    }
}
