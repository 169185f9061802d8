//! The keeper's lines for the journal.

pub fn log(line: std::fmt::Arguments<'_>) {
    use std::io::Write;
    // Unlike `eprintln!`, this survives a closed journal: the VIP matters more than its log.
    writeln!(std::io::stderr(), "{line}").ok();
}
