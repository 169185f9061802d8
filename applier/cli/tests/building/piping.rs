//! `-o -`.

use std::{
    fs,
    io::{self, Read},
    process::Stdio,
    thread::sleep,
    time::Duration,
};

use crate::world::{KBUNDLE, Run, World};

const BINARY: [&str; 4] = ["backup", "support", "build", "merge 1.kb delta.kb"];

fn assert_nothing_is_left(world: &World) {
    assert_eq!(fs::read_dir(world.path("home/tmp")).unwrap().count(), 0);
    assert!(!world.path("-").exists());
}

#[track_caller]
fn wait_until(mut holds: impl FnMut() -> bool) {
    let mut tries = (0..3000).inspect(|_| sleep(Duration::from_millis(10)));
    assert!(tries.any(|_| holds()), "it never happened");
}

#[test]
fn a_bundle_goes_to_stdout_and_its_summary_to_stderr() {
    let world = World::new();
    world
        .sh("kbundle build -o 1.kb; kbundle build --since 1.kb -o delta.kb")
        .ok();
    for command in ["build", "merge 1.kb delta.kb"] {
        world
            .sh(&format!("kbundle {command} -q -o - >piped; cmp piped 1.kb"))
            .ok()
            .says("Wrote standard output (")
            .says(&world.digest("1.kb").hex());
        assert_nothing_is_left(&world);
    }
    let ran = world.sh("kbundle build -o ./- >&2; cmp ./- 1.kb");
    ran.ok().says("Wrote ./- (");
}

#[test]
fn a_support_archive_goes_to_stdout() {
    let world = World::new();
    world.unreachable_host("", "");
    let ran = world.sh("kbundle support -o - >piped; tar -tzf piped");
    assert!(ran.ok().stdout.contains("kbundle-support/hosts.toml\n"));
    assert!(ran.stderr.contains("Wrote standard output: "));
    assert_nothing_is_left(&world);
}

#[test]
fn what_cannot_work_is_refused_before_any_work() {
    let world = World::new();
    for command in BINARY {
        world
            .run(&format!("{command} -o - --json"))
            .exits(2)
            .says("leave out --json");
        world
            .sh(&format!("script -qec '{KBUNDLE} {command} -o -' /dev/null"))
            .exits(2)
            .says("is a terminal");
    }
    for command in ["build", "merge 1.kb delta.kb"] {
        world
            .run(&format!("{command} -o - --split 1MB"))
            .exits(2)
            .says("leave out --split");
    }
    world
        .run("inspect 1.kb --extract kubectl -o -")
        .exits(2)
        .says("name a directory");
    assert!(!world.path("kbundle.lock").exists());
    assert_nothing_is_left(&world);
}

#[test]
fn a_write_that_fails_fails_the_command() {
    let world = World::new();
    world.unreachable_host("", "");
    for command in ["build -o -", "support -o -"] {
        let (_, closed) = io::pipe().unwrap();
        let full = fs::File::create("/dev/full").unwrap();
        let read_only = fs::File::open(world.path("hosts.toml")).unwrap();
        for stdout in [Stdio::from(closed), full.into(), read_only.into()] {
            let ran = world.command(command).stdout(stdout).ran();
            ran.exits(1)
                .says("is incomplete")
                .never_says("Wrote standard output");
            assert_nothing_is_left(&world);
        }
    }
}

#[test]
fn a_backup_is_made_in_private_and_goes_however_the_run_ends() {
    let world = World::new();
    world.unreachable_host("", "stat -c %a $TMPDIR/kbundle-output-* >mode");
    let ran = world.sh("umask 0; kbundle backup -o -");
    assert_eq!(ran.exits(3).stdout, "");
    assert_eq!(world.read("mode"), b"700\n");
    assert_nothing_is_left(&world);

    world.unreachable_host(
        "",
        "echo $PPID >waiting; while kill -0 $PPID; do sleep 0.1; done",
    );
    let mut backup = world.command("backup -q -o -");
    let mut backup = backup.stdout(Stdio::null()).spawn().unwrap();
    wait_until(|| world.path("waiting").exists());
    backup.kill().unwrap();
    backup.wait().unwrap();
    wait_until(|| {
        !world
            .sh("ls $TMPDIR")
            .ok()
            .stdout
            .contains("kbundle-output-")
    });
}

#[test]
fn a_signal_ends_the_wait_for_a_reader_that_has_stalled() {
    let world = World::new();
    // Keys stay in the archive, and these make it larger than a pipe.
    let key = |n: u32| format!("{} = 1\n", kbundle_bundles::Digest::of(n.to_string()).hex());
    let keys = String::from_iter((0..4000).map(key));
    world.unreachable_host(&format!("[addon.web.values]\n{keys}"), "");
    let mut support = world.command("support -q -o -");
    let support = support.stdout(Stdio::piped()).stderr(Stdio::null());
    let mut support = support.spawn().unwrap();
    let mut stdout = support.stdout.take().unwrap();
    stdout.read_exact(&mut [0]).unwrap();
    assert_nothing_is_left(&world);
    world.sh(&format!("kill {}", support.id())).ok();
    wait_until(|| support.try_wait().unwrap().is_some());
    assert_eq!(support.wait().unwrap().code(), Some(1));
}
