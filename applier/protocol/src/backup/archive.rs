//! The backup file: a plain tar, described in `docs/guides/recovery.md`.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use kbundle_bundles::{Blob, Digest, Hasher};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Secret, paths};

const FORMAT: u32 = 1;
const DESCRIPTION: &str = "backup.json";
/// Before a file's path on a control plane.
const FILES: &str = "files";
const SNAPSHOT: &str = "etcd.db";
const SUMS: &str = "SHA256SUMS";
/// For all entries together, but the snapshot.
const MAX_TEXT: u64 = 64 << 20;
const BLOCK: u64 = 512;

/// What all control planes share. kubeadm makes the other certificates from these.
pub const PKI: [&str; 8] = [
    paths::CLUSTER_CA,
    paths::CLUSTER_CA_KEY,
    "/etc/kubernetes/pki/etcd/ca.crt",
    "/etc/kubernetes/pki/etcd/ca.key",
    "/etc/kubernetes/pki/front-proxy-ca.crt",
    "/etc/kubernetes/pki/front-proxy-ca.key",
    "/etc/kubernetes/pki/sa.key",
    "/etc/kubernetes/pki/sa.pub",
];

/// What a restore must know before there is an API to ask.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Saved<Record = Value> {
    pub cluster: String,

    #[serde(default)]
    pub cluster_id: Option<Digest>,
    /// RFC 3339, by the control plane's clock.
    pub created: String,
    pub bundle: Digest,
    pub server: String,
    pub record: Option<Record>,
    pub cluster_configuration: Value,
    pub kubelet_configuration: Value,
}

#[derive(Serialize, Deserialize)]
struct Description<T> {
    format: u32,
    content: T,
}

/// Takes the snapshot piece by piece.
pub struct Writer<W: Write> {
    output: Hasher<W>,
    sums: String,
}

fn header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o600);
    header.set_size(size);
    header
}

fn sum(digest: Digest, name: &str) -> String {
    format!("{}  {name}\n", digest.hex())
}

impl<W: Write> Writer<W> {
    pub fn begin(
        mut output: W,
        saved: &Saved,
        files: &BTreeMap<String, Secret>,
        snapshot_size: u64,
    ) -> Result<Self> {
        let description = serde_json::to_string_pretty(&Description {
            format: FORMAT,
            content: saved,
        })? + "\n";
        let files = files
            .iter()
            .map(|(path, text)| (format!("{FILES}{path}"), text.expose()));
        let (mut archive, mut sums) = (tar::Builder::new(Vec::new()), String::new());
        for (name, text) in [(DESCRIPTION.to_owned(), &*description)]
            .into_iter()
            .chain(files)
        {
            archive.append_data(&mut header(text.len() as u64), &name, text.as_bytes())?;
            sums += &sum(Digest::of(text), &name);
        }
        archive.append_data(&mut header(snapshot_size), SNAPSHOT, io::empty())?;
        output.write_all(archive.get_ref())?;
        Ok(Self {
            output: Hasher::new(output),
            sums,
        })
    }

    pub fn write(&mut self, piece: &[u8]) -> io::Result<()> {
        self.output.write_all(piece)
    }

    pub fn finish(self) -> Result<()> {
        let (snapshot, mut output) = self.output.finish();
        output.write_all(&vec![
            0;
            (snapshot.size.next_multiple_of(BLOCK) - snapshot.size)
                as usize
        ])?;
        let sums = self.sums + &sum(snapshot.digest, SNAPSHOT);
        let mut archive = tar::Builder::new(output);
        archive.append_data(&mut header(sums.len() as u64), SUMS, sums.as_bytes())?;
        Ok(archive.into_inner()?.flush()?)
    }
}

/// A backup whose checksums have all held.
pub struct Contents<Record = Value> {
    pub saved: Saved<Record>,
    /// By their paths on a control plane.
    pub files: BTreeMap<PathBuf, Secret>,
    pub snapshot: Blob,
    pub snapshot_offset: u64,
}

impl<Record: DeserializeOwned> Contents<Record> {
    pub fn read(file: impl Read) -> Result<Self> {
        const DAMAGED: &str = "it is damaged or cut short; use another copy";
        let mut archive = tar::Archive::new(io::BufReader::new(file));
        // tar's own errors quote the bytes that they stumble over, which may be a key's.
        let mut entries = archive.entries()?.map(Result::ok);
        let first = entries
            .next()
            .flatten()
            .filter(|entry| *entry.path_bytes() == *DESCRIPTION.as_bytes());
        let mut room = MAX_TEXT;
        let mut text_of = |entry: &mut dyn Read| {
            let mut text = String::new();
            room -= entry
                .take(room)
                .read_to_string(&mut text)
                .ok()
                .context(DAMAGED)? as u64;
            anyhow::Ok(text)
        };
        let description =
            text_of(&mut first.context("it is not a file that `kbundle backup` wrote")?)?;
        let Description::<Value> { format, content } =
            serde_json::from_str(&description).ok().context(DAMAGED)?;
        ensure!(
            format == FORMAT,
            "it has format {format}, from a newer kbundle: use that one"
        );

        let mut sums = sum(Digest::of(&description), DESCRIPTION);
        let (mut files, mut snapshot) = (BTreeMap::new(), None);
        loop {
            let mut entry = entries.next().flatten().context(DAMAGED)?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            if name == SUMS {
                ensure!(text_of(&mut entry)? == sums, DAMAGED);
                break;
            } else if name == SNAPSHOT {
                let offset = entry.raw_file_position();
                let blob = snapshot_of(entry.size(), &mut entry).context(DAMAGED)?;
                sums += &sum(blob.digest, &name);
                snapshot = Some((blob, offset));
            } else if let Ok(path) = Path::new(&name).strip_prefix(FILES)
                && path
                    .components()
                    .all(|part| matches!(part, Component::Normal(_)))
            {
                let text = text_of(&mut entry)?;
                sums += &sum(Digest::of(&text), &name);
                files.insert(Path::new("/").join(path), Secret::from(text));
            } else {
                bail!(DAMAGED);
            }
        }
        if let Some(missing) = PKI.iter().find(|path| !files.contains_key(Path::new(path))) {
            bail!("it lacks {missing}");
        }
        let (snapshot, snapshot_offset) = snapshot.context("it holds no snapshot")?;
        let saved = serde_json::from_value(content)
            .with_context(|| format!("reading its {DESCRIPTION}"))?;
        Ok(Self {
            saved,
            snapshot,
            files,
            snapshot_offset,
        })
    }
}

/// etcd ends a snapshot with the SHA-256 of all before.
fn snapshot_of(size: u64, bytes: impl Read) -> Result<Blob> {
    let mut whole = Hasher::new(bytes);
    let data = Blob::of_reader((&mut whole).take(size.saturating_sub(32)))?;
    let mut checksum = Vec::new();
    whole.read_to_end(&mut checksum)?;
    ensure!(
        checksum == data.digest.as_bytes(),
        "etcd's snapshot does not match its own checksum"
    );
    Ok(whole.finish().0)
}
