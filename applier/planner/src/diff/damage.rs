//! What follows from damaged programs.

use kbundle_protocol::Damage;

/// Whether `ctr` is damaged, without which images cannot be listed.
pub fn includes_ctr(damage: &Damage) -> bool {
    damage.files.iter().any(|path| path.ends_with("bin/ctr"))
}

/// What mending it takes, line by line.
pub fn remedies(damage: &Damage) -> Vec<String> {
    let files = damage
        .files
        .iter()
        .map(|path| format!("replace {}", path.display()));
    let units = damage
        .units
        .iter()
        .map(|unit| format!("restart {unit}, which runs a damaged program"));
    files.chain(units).collect()
}
