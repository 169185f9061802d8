//! Staging to many hosts: what the operator's link carries, and whether cost grows faster than their number.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{
    Figure::{Bytes, Seconds},
    Table,
    layout::Layout,
    project::Project,
};
use crate::{Lab, Run, Upstream, standard_bundle};

pub fn relay(table: &mut Table) {
    let (bundle, lab) = (standard_bundle(), Lab::new());
    lab.boot_bare(30, 3);
    let (before, cpu_seconds, watch) = (lab.bytes_sent(), lab.cpu_seconds(), lab.watch_memory());
    let staged = lab.stage_command(bundle, &["--relay"]).run();
    print!("{}", staged.success().stdout);
    let (sent, size) = (
        lab.bytes_sent() - before,
        fs::metadata(bundle).unwrap().len(),
    );
    table.ratio(
        "sent by the operator, over the bundle",
        Bytes(sent),
        Bytes(size),
        Some(1.5),
    );
    table.figure("time", Seconds(staged.elapsed.as_secs_f64()), None);
    table.figure(
        "processor time for each host",
        Seconds((lab.cpu_seconds() - cpu_seconds) / 30.0),
        None,
    );
    table.figure(
        "the agent's peak memory",
        Bytes(watch.finish().agent),
        Some(Bytes(384_000_000)),
    );
}

/// Every bundle has Kubernetes in it, so the small one is a delta, for hosts that hold its base.
pub fn many_hosts(table: &mut Table) {
    let lab = Lab::new();
    let delta = small_delta(&lab, 5_000_000);
    let hosts = lab.boot_bare(201, 1);
    let (base, hosts) = hosts.split_at(1);
    lab.list(base, 1);
    lab.stage_command(standard_bundle(), &[]).run().success();

    let stage = |count: usize, flags: &[&str]| {
        hosts.iter().for_each(|host| host.share_blobs_of(&base[0]));
        lab.list(&hosts[..count], 3);
        let watch = lab.watch_memory();
        let staged = lab.stage_command(&delta, flags).run();
        staged
            .success()
            .says(&format!("on {count} hosts"))
            .never_says("over SSH");
        (
            Seconds(staged.elapsed.as_secs_f64() / count as f64),
            watch.finish(),
        )
    };
    let (few, _) = stage(20, &[]);
    for (how, flags) in [("by SSH", &[][..]), ("by relay", &["--relay"])] {
        let (many, peaks) = stage(200, flags);
        table.ratio(
            &format!("time for each host: 200 {how} over 20 by SSH"),
            many,
            few,
            None,
        );
        let measure = format!("the operator's peak memory, 200 {how}");
        table.figure(&measure, Bytes(peaks.operator), Some(Bytes(1_000_000_000)));
        table.figure(
            &format!("the agent's peak memory, 200 {how}"),
            Bytes(peaks.agent),
            Some(Bytes(384_000_000)),
        );
    }
}

/// A delta on the standard bundle, with one more image of this size, in the operator's directory.
pub fn small_delta(lab: &Lab, size: u64) -> PathBuf {
    with_image(lab.path("delta.kb"), size, Some(standard_bundle()))
}

/// Builds the standard bundle with one more image of this size, whole or as a delta.
pub fn with_image(output: PathBuf, size: u64, since: Option<&Path>) -> PathBuf {
    let upstream = Upstream::start();
    let (project, mut layout) = (Project::built(&upstream), Layout::empty());
    layout.add(&[size]);
    project.list(&layout);
    project.kbundle("lock").run().success();
    let mut build = project.kbundle("build --offline -o");
    build.arg(&output);
    if let Some(base) = since {
        build.arg("--since").arg(base);
    }
    build.run().success();
    output
}
