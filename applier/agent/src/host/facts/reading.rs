//! Reads small files and command lines.

use std::{fs, path::Path};

use crate::host::process::Process;

/// Empty for a file that this host lacks.
pub fn text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// A Go program's flag: with one dash or two, and its value after `=` or in the next word.
pub fn flag<'a>(command: &'a [String], names: &[&str]) -> Option<&'a str> {
    command.iter().enumerate().rev().find_map(|(at, word)| {
        let word = word.strip_prefix('-')?.trim_start_matches('-');
        match word.split_once('=') {
            Some((name, value)) => names.contains(&name).then_some(value),
            None => command
                .get(at + 1)
                .filter(|_| names.contains(&word))
                .map(String::as_str),
        }
    })
}

/// The command line of the process of this name that systemd started. A pod may run another.
pub fn command_line(program: &str) -> Vec<String> {
    let is_it = |process: &Process| {
        process
            .stat()
            .is_some_and(|it| it.comm == program && it.ppid == 1)
    };
    Process::all()
        .find(is_it)
        .map(|it| it.words("cmdline"))
        .unwrap_or_default()
}
