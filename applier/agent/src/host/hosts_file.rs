//! kbundle's block in `/etc/hosts`. Every other byte stays as it is.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use kbundle_protocol::ApiName;

use super::files;

const PATH: &str = "/etc/hosts";
const BEGIN: &[u8] = b"# BEGIN kbundle";
const END: &[u8] = b"# END kbundle";

fn read() -> Result<Vec<u8>> {
    Ok(files::if_present(fs::read(PATH))
        .with_context(|| format!("reading {PATH}"))?
        .unwrap_or_default())
}

pub fn holds(entry: Option<&ApiName>) -> Result<bool> {
    let text = read()?;
    Ok(with_entry(&text, entry) == text)
}

pub fn ensure(entry: Option<&ApiName>) -> Result<()> {
    let before = read()?;
    let after = with_entry(&before, entry);
    if after == before {
        return Ok(());
    }
    match files::rewrite(Path::new(PATH), &after) {
        // In a container the file is a mount, which cannot be replaced.
        Err(error)
            if error.downcast_ref().map(std::io::Error::kind)
                == Some(std::io::ErrorKind::ResourceBusy) =>
        {
            fs::write(PATH, &after).with_context(|| format!("writing {PATH}"))
        }
        result => result,
    }
}

/// A new block goes first, where it wins over a stale line for the same name and needs no newline added.
pub fn with_entry(text: &[u8], entry: Option<&ApiName>) -> Vec<u8> {
    let lines: Vec<_> = text.split_inclusive(|&byte| byte == b'\n').collect();
    let marks = |mark| move |line: &&[u8]| line.trim_ascii_end() == mark;
    let end = lines.iter().position(marks(END));
    let begin = end.and_then(|end| lines[..end].iter().rposition(marks(BEGIN)));
    let block = begin.zip(end).map_or(0..0, |(begin, end)| begin..end + 1);
    let ours = entry.map_or(Vec::new(), |ApiName { name, address }| {
        [
            BEGIN,
            format!("\n{address} {name}\n").as_bytes(),
            END,
            b"\n",
        ]
        .concat()
    });
    [
        lines[..block.start].concat(),
        ours,
        lines[block.end..].concat(),
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(address: &str) -> ApiName {
        ApiName {
            name: "api.local".into(),
            address: address.parse().unwrap(),
        }
    }

    #[test]
    fn other_bytes_survive_adding_changing_and_removing() {
        let theirs = b"127.0.0.1\tlocalhost\r\n# caf\xe9\n\n10.0.0.9 no-newline";
        let added = with_entry(theirs, Some(&entry("10.0.0.1")));
        assert_eq!(
            added,
            [
                b"# BEGIN kbundle\n10.0.0.1 api.local\n# END kbundle\n",
                &theirs[..]
            ]
            .concat()
        );
        let changed = with_entry(&added, Some(&entry("10.0.0.2")));
        assert_eq!(changed, with_entry(theirs, Some(&entry("10.0.0.2"))));
        assert_eq!(with_entry(&changed, None), theirs);
    }

    #[test]
    fn a_block_whose_end_was_deleted_swallows_nothing() {
        let theirs = b"# BEGIN kbundle\n10.0.0.1 api.local\n10.0.0.9 theirs\n";
        let added = with_entry(theirs, Some(&entry("10.0.0.1")));
        assert!(added.ends_with(theirs));
        assert_eq!(with_entry(&added, Some(&entry("10.0.0.1"))), added);
    }
}
