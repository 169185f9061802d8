//! `build --since` and `merge`.

use kbundle_bundles::Digest;

use crate::{
    upstream::{Flavour, noise},
    world::World,
};

#[test]
fn a_delta_carries_only_what_changed_and_merges_to_the_same_bytes() {
    let world = World::new();
    world.run("build").ok();
    world.server.kubernetes("1.34.4");
    world.edit("kbundle.toml", "version = \"1\"", "version = \"2\"");
    world.sh("kbundle lock --update; kbundle build --level max; kbundle build --level max --since edge-1.kb").ok();
    let [base, full, delta] =
        ["edge-1.kb", "edge-2.kb", "edge-2-since-1.kb"].map(|name| world.bundle(name));
    assert_eq!((delta.id(), delta.base()), (full.id(), Some(base.id())));
    assert_eq!(delta.carried(), &full.carried() - &base.carried());
    world
        .run("verify edge-2-since-1.kb")
        .ok()
        .says(&base.id().to_string());
    world.run("inspect edge-2-since-1.kb").ok().says("in base");

    world.empty_store();
    world.sh("kbundle merge edge-1.kb edge-2-since-1.kb -o merged.kb; cmp merged.kb edge-2.kb; ! ls -A | grep -e cache -e .kbundle-").ok();
    world
        .run("merge edge-2.kb edge-2-since-1.kb -o a.kb")
        .exits(3)
        .says(&format!("needs the base {}", base.id()));
    world
        .run("merge edge-2-since-1.kb edge-1.kb -o a.kb")
        .exits(3)
        .says("name the base first");
    world
        .run("merge edge-1.kb edge-2-since-1.kb -o edge-1.kb")
        .exits(2)
        .says("is an input");
    world
        .run("inspect edge-2-since-1.kb --extract runc -o out")
        .exits(3)
        .says("is a delta");
    world
        .run("inspect edge-2-since-1.kb --extract kubelet -o out")
        .ok();
}

#[test]
fn a_delta_carries_what_further_hosts_now_need() {
    let world = World::new();
    world.manifest(
        r#"images = [{ name = "example.com/web:1", only = ["gpu"] }]"#,
        "",
    );
    world.run("build").ok();
    world.run("build --since edge-1.kb -o nothing.kb").ok();
    assert!(world.bundle("nothing.kb").packs().is_empty());
    world.manifest(r#"images = ["example.com/web:1"]"#, "");
    world.run("build --since edge-1.kb -o wider.kb").ok();
    let layers = world.image("example.com/web:1").layers;
    let carried = world.bundle("wider.kb").carried();
    assert!(carried.contains(&layers[1].plain) && !carried.contains(&layers[0].plain));
}

#[test]
fn merge_takes_a_chain() {
    let world = World::new();
    world.run("build -o 1.kb").ok();
    world.server.kubernetes("1.34.4");
    world
        .sh("kbundle lock --update; kbundle build --since 1.kb -o 2.kb")
        .ok();
    world.manifest("", "");
    world
        .sh("kbundle build --since 2.kb -o 3.kb; kbundle build -o whole.kb")
        .ok();
    world
        .sh("kbundle merge 1.kb 2.kb 3.kb -o merged.kb; cmp merged.kb whole.kb")
        .ok();
    let second = world.bundle("2.kb").id();
    world
        .run("merge 1.kb 3.kb 2.kb -o a.kb")
        .exits(3)
        .says(&format!("3.kb needs the base {second}"));
}

/// Publishes `app:TAG` with one layer of these files, and makes it the manifest's only image.
fn publish(world: &World, tag: u64, files: &[Vec<u8>]) {
    let mut layer = tar::Builder::new(Vec::new());
    for content in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mtime(tag * 86_400);
        let name = Digest::of(&content[..8]).short();
        layer.append_data(&mut header, name, &content[..]).unwrap();
    }
    let layer = layer.into_inner().unwrap();
    let layers = |_: &str| vec![(Digest::of(&layer), layer.clone())];
    world.server.image_of(
        &format!("app:{tag}"),
        &["amd64"],
        Flavour::PlainAlone,
        layers,
    );
    world.manifest(&format!("images = ['example.com/app:{tag}']"), "");
}

fn files(count: usize, size: usize) -> Vec<Vec<u8>> {
    let noise = noise("files", count * size);
    noise.chunks(size).map(<[u8]>::to_vec).collect()
}

/// Builds `1.kb`, and after `change` both `2.kb` and `delta.kb`. Gives the delta's share of the layer.
fn rebuilt(world: &World, mut files: Vec<Vec<u8>>, change: impl Fn(&mut Vec<Vec<u8>>)) -> f64 {
    publish(world, 1, &files);
    world.run("build --level fast -o 1.kb").ok();
    change(&mut files);
    publish(world, 2, &files);
    world.empty_store();
    world
        .sh("kbundle build --level fast -o delta.kb --since 1.kb; kbundle build --level fast -o 2.kb
             kbundle verify delta.kb; kbundle merge 1.kb delta.kb -o merged.kb; cmp merged.kb 2.kb")
        .ok();
    let packed: u64 = world
        .bundle("delta.kb")
        .packs()
        .iter()
        .map(|it| it.compressed.size)
        .sum();
    packed as f64 / files.iter().map(Vec::len).sum::<usize>() as f64
}

#[test]
fn a_rebuilt_layer_is_a_patch() {
    let world = World::new();
    let share = rebuilt(&world, files(200, 10_000), |files| {
        files[70] = noise("new", 9_000)
    });
    assert!(share < 0.02, "{share}");
    world
        .run("inspect delta.kb --extract example.com/app:2 -o out")
        .exits(3)
        .says("kbundle merge");

    let first = world.digest("delta.kb");
    world.empty_store();
    world
        .run("build --level fast -o delta.kb --offline --from 1.kb --from 2.kb --since 1.kb")
        .ok();
    assert_eq!(world.digest("delta.kb"), first);
    world.empty_store();
    world
        .run("build --level fast -o again.kb --offline --from delta.kb --from 1.kb")
        .ok();
    assert_eq!(world.digest("again.kb"), world.digest("2.kb"));

    let patch = world
        .bundle("delta.kb")
        .packs()
        .last()
        .unwrap()
        .compressed
        .size;
    world.flip("delta.kb", |length| length - 1536 - patch as usize / 2);
    world
        .run("verify delta.kb")
        .exits(3)
        .says("example.com/app:2");
}

#[test]
fn a_layer_too_large_for_memory_is_patched_wherever_its_files_move() {
    let world = World::new();
    let share = rebuilt(&world, files(320, 500_000), |files| {
        files.rotate_left(170);
        files[5].insert(1000, 7);
    });
    assert!(share < 0.002, "{share}");
}

#[test]
fn patches_follow_each_other_and_need_no_more_than_the_named_file() {
    let (world, mut files) = (World::new(), files(50, 10_000));
    for tag in 1..=4 {
        files.push(noise(&tag.to_string(), 1000));
        publish(&world, tag, &files);
        world.run(&format!("build -o full-{tag}.kb")).ok();
    }
    let delta = |tag, since: &str| {
        world.manifest(&format!("images = ['example.com/app:{tag}']"), "");
        world
            .run(&format!("build -o {tag}.kb --since {since}"))
            .ok();
        world.bundle(&format!("{tag}.kb")).patched().len()
    };
    assert_eq!(
        [
            delta(2, "full-1.kb"),
            delta(3, "full-2.kb"),
            delta(4, "3.kb")
        ],
        [1, 1, 0]
    );
    world
        .sh("kbundle merge full-1.kb 2.kb 3.kb -o merged.kb; cmp merged.kb full-3.kb")
        .ok();
}

#[test]
fn a_lock_of_the_first_recipe_gets_no_patch() {
    let (world, mut files) = (World::new(), files(50, 10_000));
    publish(&world, 1, &files);
    world.run("build -o 1.kb").ok();
    files.pop();
    publish(&world, 2, &files);
    world.run("lock").ok();
    world.edit("kbundle.lock", "v2-zstd", "v1-zstd");
    world.run("build --locked -o delta.kb --since 1.kb").ok();
    assert!(world.bundle("delta.kb").patched().is_empty());
}
