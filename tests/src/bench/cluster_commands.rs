//! The commands for a running cluster, each timed once.

use std::fs;

use super::{Figure::Seconds, Table, layout::Layout};
use crate::{Lab, Run, Vendor, prove_cluster, retry};

struct Size {
    name: &'static str,
    hosts: &'static [&'static str],
    control_planes: usize,
    charts: usize,
    /// Each holds a megabyte.
    config_maps: usize,
    loaded_images: usize,
}

const SMALL: Size = Size {
    name: "small",
    hosts: &["cp1", "w1", "w2"],
    control_planes: 1,
    charts: 1,
    config_maps: 0,
    loaded_images: 1,
};

const LARGE: Size = Size {
    name: "large",
    hosts: &["cp1", "cp2", "cp3", "w1", "w2"],
    control_planes: 3,
    charts: 5,
    config_maps: 100,
    loaded_images: 50,
};

pub fn all(table: &mut Table) {
    let vendor = Vendor::start(&["iptables", "nftables"]);
    for size in [SMALL, LARGE] {
        run(table, &vendor, &size);
    }
}

fn run(table: &mut Table, vendor: &Vendor, size: &Size) {
    let lab = Lab::new();
    vendor.list_charts(size.charts);
    for release in ["1", "2"] {
        vendor.sh(&format!(
            "sed -i 's/^greeting:.*/greeting: v{release}/' chart/values.yaml"
        ));
        fs::remove_file(vendor.path("kbundle.lock")).ok();
        let mut build = vendor.build_command("");
        build
            .arg("-o")
            .arg(lab.path(&format!("{release}.kb")))
            .run()
            .success();
    }
    let mut images = Layout::empty();
    images.add(&vec![1_000_000; size.loaded_images]);
    let hosts = Vec::from_iter(size.hosts.iter().map(|name| lab.boot(name)));
    lab.list(&hosts, size.control_planes);
    lab.run("apply 1.kb").success();
    hosts[0].sh(&format!(
        "head -c 1000000 /dev/urandom >data; seq {} | xargs -rI@ kubectl create configmap data@ --from-file data",
        size.config_maps
    ));
    retry("status finds nothing wrong", 60, || {
        lab.run("status").result()
    });

    let mut time = |what: &str, line: &str| {
        let output = lab.run_rebooting(&hosts, line);
        print!("{}", output.success().stdout);
        let seconds = Seconds(output.elapsed.as_secs_f64());
        table.figure(&format!("{what}, {}", size.name), seconds, None);
    };
    time("status", "status");
    time("backup", "backup -o saved");
    time("restore", "restore saved --confirm lab --yes --timings");
    time("upgrading the add-ons", "apply 2.kb --yes --timings");
    time(
        "load",
        &format!("load --timings {}", images.path().display()),
    );
    time("reboot of a worker", "reboot --limit w1 --yes --timings");
    time("remove of a worker", "remove w2 --yes --timings");
    prove_cluster(&hosts[0], &["w1"]);
    time("reset", "reset --confirm lab --yes --timings");
}
