//! Whether cost grows faster than the work: in bytes, and in images.

use std::{fs, process::Command};

use super::{
    Figure::{Bytes, Seconds},
    Peaks, Table,
    layout::Layout,
    measure,
    project::Project,
    steps::Steps,
};
use crate::{Lab, Run, Upstream, cache};

const GB: u64 = 1_000_000_000;
const COMMANDS: [&str; 5] = ["lock", "build", "verify", "stage", "import"];

/// What the standard bundle costs with further images, once its own packs are cached.
struct Costs {
    /// For each of [`COMMANDS`].
    seconds: [f64; 5],
    /// The most that `lock`, `build` or `verify` took.
    builder: u64,
    on_hosts: Peaks,
}

pub fn large(table: &mut Table) {
    // The data is there three times: in the bundle, and as layers that are packed and unpacked.
    require_disk(45 * GB);
    let upstream = Upstream::start();
    let sizes: [&[u64]; 3] = [&[], &[3 * GB / 2, GB / 2], &[9 * GB, 3 * GB]];
    let [none, small, large] = sizes.map(|sizes| costs(&upstream, sizes));
    growth(table, "GB: 12 over 2", &none, (&large, 12.0), (&small, 2.0));
    memory(table, &large, &small);
}

pub fn many_images(table: &mut Table) {
    let upstream = Upstream::start();
    let [none, few, many] = [0, 400, 2000].map(|count| costs(&upstream, &vec![100_000; count]));
    growth(
        table,
        "1,000 images: 2,000 over 400",
        &none,
        (&many, 2.0),
        (&few, 0.4),
    );
    memory(table, &many, &few);
}

/// What each unit adds to the standard bundle's cost. A ratio near 1 is linear growth.
fn growth(table: &mut Table, unit: &str, none: &Costs, more: (&Costs, f64), less: (&Costs, f64)) {
    for (at, command) in COMMANDS.iter().enumerate() {
        let each =
            |(costs, units): (&Costs, f64)| Seconds((costs.seconds[at] - none.seconds[at]) / units);
        table.ratio(
            &format!("{command}, for each {unit}"),
            each(more),
            each(less),
            None,
        );
    }
}

fn memory(table: &mut Table, more: &Costs, less: &Costs) {
    for (whose, more, less) in [
        ("builder", more.builder, less.builder),
        ("operator", more.on_hosts.operator, less.on_hosts.operator),
    ] {
        table.ratio(
            &format!("the {whose}'s peak memory"),
            Bytes(more),
            Bytes(less),
            None,
        );
    }
    let agent = Bytes(more.on_hosts.agent.max(less.on_hosts.agent));
    table.figure("the agent's peak memory", agent, Some(Bytes(384_000_000)));
}

/// Each copy of the data goes as soon as the next is made.
fn costs(upstream: &Upstream, image_sizes: &[u64]) -> Costs {
    let (project, mut layout) = (Project::built(upstream), Layout::empty());
    layout.add(image_sizes);
    project.list(&layout);
    let lock = measure(&mut project.kbundle("lock"));
    fs::remove_dir_all(layout.path().join("blobs")).unwrap();
    let build = measure(&mut project.kbundle("build --offline -o bundle.kb"));
    fs::remove_dir_all(project.path("cache")).unwrap();
    let verify = measure(&mut project.kbundle("verify bundle.kb"));

    let lab = Lab::new();
    // The host's disk is the machine's, of which the kubelet would otherwise want 15% free.
    let thresholds =
        "merge.kubelet.evictionHard = { 'nodefs.available' = '1Gi', 'imagefs.available' = '1Gi' }";
    let cp1 = lab.boot("cp1");
    lab.inventory()
        .control_plane(&cp1)
        .set_host(&cp1, thresholds)
        .write();
    let watch = lab.watch_memory();
    let run = |command| {
        lab.kbundle_command([command, "--json"])
            .arg(project.path("bundle.kb"))
            .run()
            .success()
            .clone()
    };
    let staged = run("stage").elapsed;
    let imported = Steps::of(&run("apply")).seconds_of("import");
    let seconds = [
        lock.seconds,
        build.seconds,
        verify.seconds,
        staged.as_secs_f64(),
        imported,
    ];
    let (images, size) = (image_sizes.len(), project.size("bundle.kb"));
    println!(
        "{images} more images, {size} in all: {} took {seconds:.1?} s",
        COMMANDS.join(", ")
    );
    Costs {
        seconds,
        builder: lock.peak.max(build.peak).max(verify.peak),
        on_hosts: watch.finish(),
    }
}

fn require_disk(needed: u64) {
    let (mut df, directory) = (Command::new("df"), cache::root());
    let listing = df
        .args(["--block-size=1", "--output=avail"])
        .arg(&directory)
        .run()
        .text();
    let free: u64 = listing.lines().last().unwrap().trim().parse().unwrap();
    assert!(
        free >= needed,
        "this section needs {} GB in {directory:?}, which has {}; KBUNDLE_LAB_CACHE moves it",
        needed / GB,
        free / GB,
    );
}
