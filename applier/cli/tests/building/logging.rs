//! The log that each run leaves.

use std::fs;

use crate::world::{Run, World};

const LOGS: &str = "home/.local/state/kbundle/logs";

#[test]
fn a_quiet_run_logs_what_a_verbose_one_says() {
    let world = World::new();
    let said = world.sh("export KBUNDLE_LOG_DIR=elsewhere; kbundle build -v -o a.kb 2>&1");
    let logged = world.sh(&format!(
        "rm -r cache a.kb kbundle.lock; kbundle build -q -o a.kb >/dev/null; cat {LOGS}/build-*"
    ));
    assert!(said.ok().stdout.lines().count() > 5);
    // Which image fetches a layer that several share is a race.
    for line in said.stdout.lines().filter(|it| !it.contains("/blobs/")) {
        logged.ok().says(&format!("Z {line}\n"));
    }
    logged.says("build -q -o a.kb").says("exit status 0");
    assert_eq!(
        world.sh(&format!("stat -c %a {LOGS} {LOGS}/*")).stdout,
        "700\n600\n"
    );
}

#[test]
fn a_failure_names_its_log_and_the_log_has_no_credentials() {
    let world = World::new();
    world.manifest(r#"images = ["example.com/missing:1"]"#, "");
    world.run("lock").exits(1).says(&format!("{LOGS}/lock-"));
    world
        .run("lock --mirror docker.io=https://me:hunter2@example.com")
        .exits(2);
    world
        .run("push a.kb me:hunter2@example.com")
        .never_says("hunter2");
    world.write("hosts.toml", "unheard-of = 'hunter2'");
    world.run("status").exits(2);
    world
        .sh(&format!("cat {LOGS}/*"))
        .says("error: ")
        .says("exit status 1")
        .never_says("hunter2");
}

#[test]
fn old_logs_go_and_nothing_else() {
    let world = World::new();
    for year in 1000..1060 {
        world.write(&format!("{LOGS}/prune-{year}-01-01T000000.000000Z.log"), "");
    }
    let others = ["prune-0notes.log", "apply-1000-01-01T000000.000000Z.log"]
        .map(|name| format!("{LOGS}/{name}"));
    others.iter().for_each(|name| world.write(name, ""));
    world.run("prune").ok();
    assert_eq!(fs::read_dir(world.path(LOGS)).unwrap().count(), 52);
    assert!(others.iter().all(|name| world.path(name).exists()));
    world
        .sh(&format!("cat {LOGS}/prune-*"))
        .says("exit status 0");
}

#[test]
fn a_run_goes_on_without_a_place_for_its_log() {
    let world = World::new();
    let ran = world
        .command("prune")
        .env("KBUNDLE_LOG_DIR", "kbundle.toml")
        .ran();
    ran.ok().says("leaves no log").says("Removed");
}
