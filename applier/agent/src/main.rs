//! The small program that kbundle runs on hosts.

fn main() {}
