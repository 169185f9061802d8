//! What `tests/bench` runs: kbundle beside its baselines. A missed target is printed, and fails nothing.

mod cluster_commands;
mod delivery;
mod file_commands;
mod growth;
mod install;
mod layout;
mod memory;
mod meters;
mod pack;
mod patches;
mod project;
mod steps;
mod table;
mod timing;
mod upgrade;
mod usual_installer;

pub use delivery::{small_delta, with_image};
pub use memory::{MemoryWatch, Peaks};
pub use patches::rebuilt_image;
pub use table::{Figure, Table};
pub use timing::{Usage, measure, median_seconds};

use crate::Lab;

pub struct Section {
    pub name: &'static str,
    pub about: &'static str,
    run: fn(&mut Table),
}

pub const SECTIONS: &[Section] = &[
    Section {
        name: "pack",
        about: "size, build, verify, delta and rebuild",
        run: pack::default_level,
    },
    Section {
        name: "max",
        about: "size at --level max",
        run: pack::max_level,
    },
    Section {
        name: "patches",
        about: "deltas of layers that were built again",
        run: patches::rebuilt_layers,
    },
    Section {
        name: "install",
        about: "three control planes and two workers",
        run: install::fast_link,
    },
    Section {
        name: "slow-link",
        about: "the same with the operator's link at 100 Mbit/s, and --relay",
        run: install::slow_link,
    },
    Section {
        name: "upgrade",
        about: "1.33.4 to 1.34.3 on three control planes and two workers",
        run: upgrade::minor,
    },
    Section {
        name: "files",
        about: "lock with many charts, push and merge",
        run: file_commands::all,
    },
    Section {
        name: "commands",
        about: "the other commands, on a small cluster and a larger one",
        run: cluster_commands::all,
    },
    Section {
        name: "relay",
        about: "stage --relay to 30 hosts",
        run: delivery::relay,
    },
    Section {
        name: "many-hosts",
        about: "staging a small bundle to 200 hosts",
        run: delivery::many_hosts,
    },
    Section {
        name: "large",
        about: "12 GB that can't be compressed, with a layer of 9 GB",
        run: growth::large,
    },
    Section {
        name: "many-images",
        about: "2,000 distinct images",
        run: growth::many_images,
    },
];

/// The sections with these names, or all for none. The error is a name that is unknown.
pub fn sections<'a>(names: &[&'a str]) -> Result<Vec<&'static Section>, &'a str> {
    if names.is_empty() {
        return Ok(SECTIONS.iter().collect());
    }
    let find = |&name: &&'a str| SECTIONS.iter().find(|it| it.name == name).ok_or(name);
    names.iter().map(find).collect()
}

/// Prints each section's table as soon as it is measured.
pub fn run(sections: &[&Section]) {
    Lab::prepare();
    println!("{}", meters::machine());
    for Section { name, about, run } in sections {
        println!("\n== {name}: {about}");
        let mut table = Table::default();
        run(&mut table);
        print!("\n{table}");
    }
}
