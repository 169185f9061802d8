//! Every accident on the way is caught and named.

use std::{fs, io::Write, num::NonZeroU64, os::unix::fs::FileExt, path::PathBuf};

use kbundle_bundles::{Bundle, Level, Output, Purpose};
use tempfile::TempDir;

use crate::sample::{Sample, noise, refusal, save, verify};

/// What the message must say for damage at each offset, worked out by the `tar` crate.
fn expectations(bytes: &[u8]) -> Vec<String> {
    let artifacts = [
        "holds kubelet, ",
        "holds kubectl, registry.k8s.io/etcd:1",
        "holds example.com/web:1",
    ];
    let mut expected = Vec::new();
    for (position, entry) in tar::Archive::new(bytes).entries().unwrap().enumerate() {
        let entry = entry.unwrap();
        let (name, data) = match position {
            0 => ("the index".to_owned(), "the index does not match"),
            1 => (
                "the list of contents".to_owned(),
                "the list of contents does not match",
            ),
            _ => (
                format!("pack {}", &entry.path().unwrap().to_str().unwrap()[6..18]),
                artifacts[position - 2],
            ),
        };
        expected.resize(expected.len() + 512, format!("the header of {name}"));
        expected.resize(expected.len() + entry.size() as usize, data.to_owned());
        expected.resize(
            expected.len().next_multiple_of(512),
            format!("the padding after {name}"),
        );
    }
    expected[..7].fill("its first header is damaged".to_owned());
    expected.resize(bytes.len(), "the end-of-archive marker".to_owned());
    expected
}

#[test]
fn every_flipped_byte_is_named() {
    let bytes = Sample::small().bytes(Level::Default);
    let saved = save(&bytes);
    for (at, expected) in expectations(&bytes).into_iter().enumerate() {
        saved
            .as_file()
            .write_all_at(&[bytes[at] ^ (1 << (at % 8))], at as u64)
            .unwrap();
        let message = verify(saved.path())
            .expect_err(&format!("byte {at}"))
            .to_string();
        assert!(
            message.contains("damaged") && message.contains(&expected),
            "byte {at}: {message}"
        );
        saved
            .as_file()
            .write_all_at(&bytes[at..=at], at as u64)
            .unwrap();
    }
    verify(saved.path()).unwrap();
}

#[test]
fn every_cut_is_called_truncated() {
    let bytes = Sample::small().bytes(Level::Default);
    let saved = save(&bytes);
    for length in (0..bytes.len()).rev() {
        saved.as_file().set_len(length as u64).unwrap();
        let message = verify(saved.path()).unwrap_err().to_string();
        assert!(
            message.contains(&format!("truncated: it has {length} of")),
            "{message}"
        );
    }
}

#[test]
fn every_missing_byte_and_any_extra_one_is_caught() {
    let bytes = Sample::small().bytes(Level::Default);
    let saved = save(&bytes[1..]);
    for at in 0..bytes.len() {
        let message = verify(saved.path()).unwrap_err().to_string();
        assert!(
            message.contains("damaged") || message.contains("truncated"),
            "byte {at}: {message}"
        );
        saved
            .as_file()
            .write_all_at(&bytes[at..=at], at as u64)
            .unwrap();
    }
    assert!(refusal(&[&bytes[..], &[0]].concat()).contains("1 bytes more than its index says"));
}

#[test]
fn a_file_that_shrinks_after_opening_is_an_error() {
    let saved = save(&Sample::small().bytes(Level::Default));
    let bundle = Bundle::open(saved.path()).unwrap();
    saved.as_file().set_len(600).unwrap();
    assert!(
        bundle
            .verify(|_| {})
            .unwrap_err()
            .to_string()
            .contains("truncated while in use")
    );
}

fn split(bytes: &[u8], size: u64) -> (TempDir, Vec<PathBuf>) {
    let directory = TempDir::new().unwrap();
    let mut output = Output::create(&directory.path().join("a.kb"), NonZeroU64::new(size)).unwrap();
    output.write_all(bytes).unwrap();
    let parts = output.commit().unwrap().files;
    (directory, parts)
}

#[test]
fn each_missing_short_or_damaged_part_is_named() {
    let mut sample = Sample::small();
    sample.image(
        "example.com/large",
        Purpose::Listed,
        &[],
        &[&noise(1, 9000)],
    );
    let (_directory, parts) = split(&sample.bytes(Level::Default), 2000);
    assert!(parts.len() > 10);
    for part in &parts {
        let whole = fs::read(part).unwrap();
        let blamed = |expected: &str| {
            let error = verify(&parts[0]).unwrap_err();
            assert!(
                error.path == *part && error.to_string().contains(expected),
                "{part:?}: {error}"
            );
        };
        fs::remove_file(part).unwrap();
        blamed(if *part == parts[0] {
            "No such file"
        } else {
            "this part is missing"
        });
        fs::write(part, &whole[..whole.len() / 2]).unwrap();
        blamed("truncated");
        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        fs::write(part, flipped).unwrap();
        blamed("damaged");
        fs::write(part, whole).unwrap();
    }
    verify(&parts[0]).unwrap();
    assert!(
        verify(&parts[1])
            .unwrap_err()
            .to_string()
            .contains("name the first")
    );
}

#[test]
fn an_unfinished_output_leaves_the_old_file_and_nothing_else() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("a.kb");
    fs::write(&path, "old").unwrap();
    for split in [None, NonZeroU64::new(2)] {
        Output::create(&path, split)
            .unwrap()
            .write_all(b"unfinished")
            .unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}
