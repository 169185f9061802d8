//! Whether cost grows faster than the work: in bytes, and in images.

use std::fs;
use std::process::Command;

use super::Figure::{Bytes, Seconds};
use super::layout::Layout;
use super::project::Project;
use super::{Peaks, Table, measure};
use crate::{Lab, Run, Upstream, cache};

const GB: u64 = 1_000_000_000;
const COMMANDS: [&str; 4] = ["lock", "build", "verify", "stage"];

/// What the standard bundle costs with further images, once its own packs are cached.
struct Costs {
    /// For each of [`COMMANDS`].
    seconds: [f64; 4],
    /// The most that `lock`, `build` or `verify` took.
    builder: u64,
    staging: Peaks,
}

pub fn large(table: &mut Table) {
    // The store holds the layers and their packs while the bundle is written.
    require_disk(40 * GB);
    let upstream = Upstream::start();
    let sizes: [&[u64]; 3] = [&[], &[3 * GB / 2, GB / 2], &[9 * GB, 3 * GB]];
    let [none, small, large] = sizes.map(|sizes| costs(&upstream, sizes));
    for (at, command) in COMMANDS.iter().enumerate() {
        let each =
            |costs: &Costs, gigabytes| Seconds((costs.seconds[at] - none.seconds[at]) / gigabytes);
        let measure = format!("{command}, for each GB: 12 GB over 2 GB");
        table.ratio(&measure, each(&large, 12.0), each(&small, 2.0), None);
    }
    memory(table, &large, &small);
}

pub fn many_images(table: &mut Table) {
    let upstream = Upstream::start();
    let [none, few, many] = [0, 200, 2000].map(|count| costs(&upstream, &vec![100_000; count]));
    for (at, command) in COMMANDS.iter().enumerate() {
        let [none, few, many] = [&none, &few, &many].map(|costs| Seconds(costs.seconds[at]));
        table.ratio(
            &format!("{command}: 2,000 images over 200"),
            many,
            few,
            Some(10.0),
        );
        table.figure(&format!("{command} with none"), none, None);
    }
    memory(table, &many, &few);
}

fn memory(table: &mut Table, more: &Costs, less: &Costs) {
    for (whose, more, less) in [
        ("builder", more.builder, less.builder),
        ("operator", more.staging.operator, less.staging.operator),
    ] {
        table.ratio(
            &format!("the {whose}'s peak memory"),
            Bytes(more),
            Bytes(less),
            None,
        );
    }
    let agent = Bytes(more.staging.agent.max(less.staging.agent));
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
    lab.inventory().control_plane(&lab.boot("cp1")).write();
    let mut stage = lab.kbundle_command(["stage", "--hosts", "hosts.toml"]);
    let watch = lab.watch_memory();
    let staged = stage.arg(project.path("bundle.kb")).run().success().elapsed;
    let seconds = [
        lock.seconds,
        build.seconds,
        verify.seconds,
        staged.as_secs_f64(),
    ];
    let (images, size) = (image_sizes.len(), project.size("bundle.kb"));
    println!(
        "{images} more images, {size} in all: {} took {seconds:.1?} s",
        COMMANDS.join(", ")
    );
    Costs {
        seconds,
        builder: lock.peak.max(build.peak).max(verify.peak),
        staging: watch.finish(),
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
