//! What `tests/bench` runs: kbundle beside its baselines. A missed target is printed, and fails nothing.

mod memory;
mod meters;
mod table;
mod timing;

pub use memory::{MemoryWatch, Peaks};
pub use table::{Figure, Table};
pub use timing::{Usage, measure, median_seconds};

use crate::Lab;

pub struct Section {
    pub name: &'static str,
    pub about: &'static str,
    run: fn(&mut Table),
}

pub const SECTIONS: &[Section] = &[];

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
