//! `build --since` and `merge`.

use crate::world::World;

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
