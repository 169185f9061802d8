//! Holds the manual and the help against the program.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::{CommandFactory, Parser};
use kbundle_manifests::{Manifest, Source, inventory::Inventory};

use crate::Cli;

#[path = "../../../tests/src/first_manual.rs"]
mod first_manual;

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let groups = fs::read_dir(root.join("docs")).unwrap();
    let docs = groups
        .flat_map(|group| fs::read_dir(group.unwrap().path()).unwrap())
        .map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension().is_some_and(|it| it == "md"))
        .chain([root.join("README.md")]);
    pages
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn manual() -> String {
    pages().into_iter().map(|(_, text)| text).collect()
}

fn blocks(manual: &str, language: &str) -> Vec<String> {
    let fence = format!("```{language}\n");
    let blocks = manual.split(&fence).skip(1);
    blocks
        .map(|rest| rest.split("```").next().unwrap().to_owned())
        .collect()
}

/// Gives how many commands of kbundle's the script has.
fn assert_commands_parse(script: &str) -> usize {
    let script = script.replace("\\\n", " ");
    let lines = script.lines().map(str::trim);
    let commands: Vec<_> = lines.filter(|line| line.starts_with("kbundle ")).collect();
    for line in &commands {
        let words = shlex::split(line)
            .unwrap()
            .into_iter()
            .take_while(|word| !word.starts_with(['>', '|', '&']));
        if let Err(error) = Cli::try_parse_from(words) {
            panic!("{line}\n{error}");
        }
    }
    commands.len()
}

#[test]
fn every_help_has_an_example_that_parses() {
    let cli = Cli::command();
    cli.clone().debug_assert();
    let mut pending = vec![&cli];
    while let Some(command) = pending.pop() {
        let examples = command
            .get_after_help()
            .map(ToString::to_string)
            .unwrap_or_default();
        assert!(
            assert_commands_parse(&examples) > 0,
            "{}",
            command.get_name()
        );
        // A wider one is wrapped, and cannot be pasted.
        assert!(examples.lines().all(|line| line.len() <= 80), "{examples}");
        pending.extend(command.get_subcommands());
    }
}

#[test]
fn the_manuals_commands_parse() {
    assert!(assert_commands_parse(&blocks(&manual(), "sh").concat()) > 40);
}

#[test]
fn the_manuals_toml_is_a_manifest_or_an_inventory_or_part_of_one() {
    assert_toml_parses(&manual());
}

mod sweep {
    use super::*;

    #[test]
    fn the_first_releases_commands_and_toml_parse_too() {
        let manual = first_manual::first_manual(".md");
        assert!(assert_commands_parse(&blocks(&manual, "sh").concat()) > 40);
        assert_toml_parses(&manual);
    }
}

fn assert_toml_parses(manual: &str) {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("site")).unwrap();
    for name in [
        "site-ca.pem",
        "longhorn-images.txt",
        "site/longhorn.yaml",
        "wait-for-storage.sh",
    ] {
        fs::write(directory.path().join(name), "").unwrap();
    }
    let completed = |block: &str, rest: &str| {
        let mut table: toml::Table = rest.parse().unwrap();
        table.extend(block.parse::<toml::Table>().unwrap());
        Source::from_bytes(
            &directory.path().join("example.toml"),
            table.to_string().as_bytes(),
        )
        .unwrap()
    };
    let blocks = blocks(manual, "toml");
    assert!(blocks.len() > 10);
    for block in blocks {
        let manifest = Manifest::parse(completed(
            &block,
            "name = 'a'\nversion = '1'\nkubernetes.version = '1.34'",
        ));
        let inventory = Inventory::parse(&completed(
            &block,
            "host = [{ address = 'a', role = 'master' }]",
        ));
        if let (Err(manifest), Err(inventory)) = (manifest, inventory) {
            panic!("{block}\n{manifest}\n{inventory}");
        }
    }
}

#[test]
fn the_manuals_links_lead_somewhere() {
    let anchor = |heading: &str| {
        heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for (path, text) in pages() {
        let links = text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            let has_heading = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            assert!(
                target.exists() && (wanted.is_empty() || has_heading()),
                "{}: {link}",
                path.display()
            );
        }
    }
}
