//! The connected side, beside `tar` through `gzip` and `zstd`.

use std::{fs, process::Command};

use super::{
    Figure::{self, Bytes, Seconds},
    Table,
    layout::Layout,
    measure, median_seconds,
    project::Project,
};
use crate::{Run, Upstream};

const RUNS: usize = 3;
const TAR_GZIP: &str = "tar -C downloads --sort=name -c . | gzip -6 >downloads.tar.gz";
const TAR_ZSTD: &str = "tar -C downloads --sort=name -c . | zstd -3 >downloads.tar.zst";

pub fn default_level(table: &mut Table) {
    let upstream = Upstream::start();
    let project = with_baseline(&upstream);
    build(table, &project);
    verify(table, &project);
    delta(table, &project);
    rebuild(table, &project);
}

pub fn max_level(table: &mut Table) {
    let upstream = Upstream::start();
    let project = with_baseline(&upstream);
    let build = measure(&mut project.kbundle("build --level max -o bundle.kb"));
    project.kbundle("verify bundle.kb").run().success();
    let (size, baseline) = (project.size("bundle.kb"), project.size("downloads.tar.zst"));
    table.ratio("size, over tar + zstd -3", size, baseline, Some(0.45));
    table.figure("build", Seconds(build.seconds), None);
    table.figure("the builder's peak memory", Bytes(build.peak), None);
}

fn with_baseline(upstream: &Upstream) -> Project<'_> {
    let project = Project::locked(upstream);
    project.download();
    project.sh(TAR_ZSTD).run().success();
    project
}

fn time(mut command: Command) -> Figure {
    Seconds(median_seconds(RUNS, || measure(&mut command).seconds))
}

fn build(table: &mut Table, project: &Project) {
    let mut peak = 0;
    let seconds = median_seconds(RUNS, || {
        fs::remove_dir_all(project.path("cache/kbundle/packs")).unwrap();
        let build = measure(&mut project.kbundle("build --offline -o bundle.kb"));
        peak = peak.max(build.peak);
        build.seconds
    });
    let (baseline, gzip) = (
        project.size("downloads.tar.zst"),
        time(project.sh(TAR_GZIP)),
    );
    table.ratio(
        "size, over tar + zstd -3",
        project.size("bundle.kb"),
        baseline,
        Some(0.55),
    );
    project
        .kbundle("build --level fast -o fast.kb")
        .run()
        .success();
    table.ratio(
        "the same at --level fast",
        project.size("fast.kb"),
        baseline,
        None,
    );
    table.ratio(
        "build with no pack cached, over tar + gzip -6",
        Seconds(seconds),
        gzip,
        Some(0.6),
    );
    table.figure("the builder's peak memory", Bytes(peak), None);
}

fn verify(table: &mut Table, project: &Project) {
    project
        .sh("tar -xOf bundle.kb --wildcards 'packs/*' >packs.zst")
        .run()
        .success();
    let kbundle = time(project.kbundle("verify bundle.kb"));
    let same = time(project.sh("zstd -dc --long=28 packs.zst | sha256sum"));
    table.ratio(
        "verify, over zstd -d | sha256sum of its packs",
        kbundle,
        same,
        Some(0.35),
    );
    let downloads = time(project.sh("zstd -dc downloads.tar.zst | sha256sum"));
    table.ratio("the same, of the tar + zstd -3", kbundle, downloads, None);
}

fn delta(table: &mut Table, project: &Project) {
    let upstream = Upstream::start_with("1.34.0", 1);
    let old = Project::locked(&upstream);
    old.download();
    old.kbundle("build --level fast -o old.kb").run().success();
    project
        .kbundle("build -o delta.kb --since")
        .arg(old.path("old.kb"))
        .run()
        .success();
    let changed = r#"cd downloads
        find . -type f ! -exec cmp -s {} "$0"/{} \; -print | sort | tar -c -T - | zstd -3 >../changed.tar.zst"#;
    project
        .sh(changed)
        .arg(old.path("downloads"))
        .run()
        .success();
    let (size, baseline) = (project.size("delta.kb"), project.size("changed.tar.zst"));
    table.ratio(
        "delta since 1.34.0, over the changed downloads",
        size,
        baseline,
        Some(0.45),
    );
}

fn rebuild(table: &mut Table, project: &Project) {
    let mut layout = Layout::empty();
    let seconds = median_seconds(RUNS, || {
        layout.add(&[2_000_000]);
        project.list(&layout);
        measure(&mut project.kbundle("build -o bundle.kb")).seconds
    });
    table.figure(
        "rebuild with one more image of 2 MB",
        Seconds(seconds),
        Some(Seconds(2.0)),
    );
}
