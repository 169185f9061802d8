//! The commands that need no host, beside the tools that people would use instead.

use std::fs;

use super::{Figure::Seconds, Table, layout::Layout, measure, project::Project};
use crate::{Registry, Run, Upstream, Vendor, standard_bundle};

const CHARTS: usize = 40;

pub fn all(table: &mut Table) {
    charts(table);
    let upstream = Upstream::start();
    for (what, sizes) in [
        ("200 images of 100 kB", &[100_000; 200][..]),
        ("2 images of 300 MB", &[300_000_000; 2]),
    ] {
        let (project, mut layout) = (Project::built(&upstream), Layout::empty());
        layout.add(sizes);
        project.list(&layout);
        project.kbundle("build -o full.kb").run().success();
        push(table, what, &project, &layout);
        merge(table, what, &project, &mut layout);
    }
}

fn charts(table: &mut Table) {
    let vendor = Vendor::start(&["iptables", "nftables"]);
    let lock = |count| {
        vendor.list_charts(count);
        fs::remove_file(vendor.path("kbundle.lock")).ok();
        measure(&mut vendor.command("lock", "")).seconds
    };
    // The first fills the store.
    let [_, one, many] = [1, 1, CHARTS + 1].map(lock);
    let began = std::time::Instant::now();
    vendor.sh(&format!(
        "for name in $(seq -f app%g {CHARTS}); do helm template $name chart; helm template $name chart --is-upgrade; done"
    ));
    let by_hand = Seconds(began.elapsed().as_secs_f64());
    table.figure("lock with one chart", Seconds(one), None);
    let measure = format!("{CHARTS} more charts, over helm template");
    table.ratio(&measure, Seconds(many - one), by_hand, None);
}

/// The registry has the standard images already.
fn push(table: &mut Table, what: &str, project: &Project, layout: &Layout) {
    let registry = Registry::empty(|_| {});
    let to = format!("http://{}", registry.address);
    let mut standard = project.kbundle("push");
    standard.arg(standard_bundle()).arg(&to).run().success();
    let kbundle = measure(project.kbundle("push full.kb").arg(&to)).seconds;

    let registry = Registry::empty(|_| {});
    let copy = |name: &str| {
        let (from, to) = (layout.path().display(), registry.address);
        format!(
            "skopeo copy -q --preserve-digests --dest-tls-verify=false oci:{from}:{name} docker://{to}/{name}\n"
        )
    };
    let skopeo = measure(&mut project.sh(&String::from_iter(layout.names().map(copy)))).seconds;
    let measure = format!("push of {what}, over skopeo");
    table.ratio(&measure, Seconds(kbundle), Seconds(skopeo), None);
}

/// Those images are in the base, and the delta has one more.
fn merge(table: &mut Table, what: &str, project: &Project, layout: &mut Layout) {
    layout.add(&[1_000_000]);
    project.list(layout);
    project
        .kbundle("build -o delta.kb --since full.kb")
        .run()
        .success();
    let merged = measure(&mut project.kbundle("merge full.kb delta.kb -o merged.kb")).seconds;
    let repack =
        "tar -xOf full.kb --wildcards 'packs/*' | zstd -dc --long=28 | zstd -3 >repacked.zst";
    let by_hand = measure(&mut project.sh(repack)).seconds;
    let measure = format!("merge with {what}, over zstd -d | zstd -3");
    table.ratio(&measure, Seconds(merged), Seconds(by_hand), None);
}
