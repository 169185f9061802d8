//! Deltas of an image that was built again.

use std::{fs, path::Path};

use super::{
    Figure::{Bytes, Seconds},
    Table,
    layout::Layout,
    measure,
    project::Project,
};
use crate::{Lab, Run, Upstream, cache, forky_programs};

/// Writes `base.kb` and `delta.kb` for the operator: the standard bundle with an image of `directory`, and its delta after
/// that was built again with new times and one changed file. Gives the new layer's size in zstd -3, and the delta's build time.
pub fn rebuilt_image(lab: &Lab, directory: &Path) -> (u64, f64) {
    let upstream = Upstream::start();
    let project = Project::built(&upstream);
    let build = |day: u32, flags: &str| {
        let layer = format!(
            r#"seq {day} 20000 >app.conf; tar --sort=name --mtime=2026-01-0{day} -cf layer.tar app.conf -C "$0" ."#
        );
        project.sh(&layer).arg(directory).run().success();
        let mut layout = Layout::empty();
        layout.add_tar(&project.path("layer.tar"));
        project.list(&layout);
        project.kbundle("lock").run().success();
        measure(&mut project.kbundle(&format!("build --offline {flags}"))).seconds
    };
    build(1, "-o base.kb");
    let seconds = build(2, "-o delta.kb --since base.kb");
    for name in ["base.kb", "delta.kb"] {
        fs::copy(project.path(name), lab.path(name)).unwrap();
    }
    let baseline = project.sh("zstd -3 <layer.tar | wc -c").run().text();
    (baseline.parse().unwrap(), seconds)
}

pub fn rebuilt_layers(table: &mut Table) {
    let (system, programs) = (cache::piece(&["rootfs"]).join("usr"), forky_programs());
    for (what, directory) in [
        ("Debian's /usr", system),
        ("Debian with Docker and dnf", programs),
    ] {
        let lab = Lab::new();
        let (baseline, seconds) = rebuilt_image(&lab, &directory);
        let size = fs::metadata(lab.path("delta.kb")).unwrap().len();
        let measure = format!("delta of {what}, over the layer in zstd -3");
        table.ratio(&measure, Bytes(size), Bytes(baseline), Some(0.02));
        table.figure("  its build", Seconds(seconds), None);

        let _hosts = lab.boot_bare(1, 1);
        let stage = |name| {
            lab.stage_command(&lab.path(name), &[])
                .run()
                .success()
                .elapsed
        };
        stage("base.kb");
        let watch = lab.watch_memory();
        table.figure(
            "  staging it",
            Seconds(stage("delta.kb").as_secs_f64()),
            None,
        );
        let peak = Bytes(watch.finish().agent);
        table.figure("  the agent's peak memory", peak, Some(Bytes(384_000_000)));
    }
}
