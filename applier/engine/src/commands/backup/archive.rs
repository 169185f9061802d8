//! The backup file: a plain tar, described in `docs/recovery.md`.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use kbundle_bundles::{Blob, Digest, Hasher};
use kbundle_planner::{
    kube::{ClusterState, Record},
    model::identity::ClusterIdentity,
    text,
};
use kbundle_protocol::{HostFile, Secret, paths};
use serde::{Deserialize, Serialize};
use serde_json::Value;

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
    "/etc/kubernetes/pki/ca.key",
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
pub struct Saved {
    pub cluster: String,
    /// See [`Backup::identity`].
    #[serde(default)]
    pub cluster_id: Option<Digest>,
    /// RFC 3339, by the operator's clock.
    pub created: String,
    pub bundle: Digest,
    pub server: String,
    pub record: Option<Record>,
    pub cluster_configuration: Value,
    pub kubelet_configuration: Value,
}

impl Saved {
    /// A restore puts all of etcd's data in its data directory, wherever flags had put it.
    fn drop_etcd_paths(&mut self) {
        let applied = self
            .record
            .as_mut()
            .map(|record| &mut record.applied.cluster);
        for config in applied.into_iter().chain([&mut self.cluster_configuration]) {
            if let Some(Value::Array(flags)) = config.pointer_mut("/etcd/local/extraArgs") {
                flags.retain(|flag| flag["name"] != "data-dir" && flag["name"] != "wal-dir");
            }
        }
    }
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
        let description = text::json(&Description {
            format: FORMAT,
            content: saved,
        });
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
pub struct Backup {
    pub(crate) saved: Saved,
    pub(crate) snapshot: Blob,
    /// By their paths on a control plane.
    files: BTreeMap<PathBuf, Secret>,
    file: File,
    snapshot_offset: u64,
}

impl Backup {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("opening {}", path.display()))?;
        Self::read(file).with_context(|| format!("{} cannot be restored", path.display()))
    }

    pub(super) fn read(file: File) -> Result<Self> {
        const DAMAGED: &str = "it is damaged or cut short; use another copy";
        let mut archive = tar::Archive::new(io::BufReader::new(&file));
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
        let mut saved: Saved = serde_json::from_value(content)
            .with_context(|| format!("reading its {DESCRIPTION}"))?;
        saved.drop_etcd_paths();
        Ok(Self {
            saved,
            snapshot,
            files,
            file,
            snapshot_offset,
        })
    }

    pub fn cluster(&self) -> &str {
        &self.saved.cluster
    }

    pub fn created(&self) -> &str {
        &self.saved.created
    }

    pub(crate) fn ca(&self) -> &str {
        self.files
            .get(Path::new(paths::CLUSTER_CA))
            .map_or("", Secret::expose)
    }

    /// Which cluster this is a backup of. A cluster's ID starts as the digest of its key for service accounts.
    pub(crate) fn identity(&self) -> ClusterIdentity<'_> {
        let key = self.files.get(Path::new(paths::SERVICE_ACCOUNT_KEY));
        ClusterIdentity {
            ca: self.ca(),
            id: self
                .saved
                .cluster_id
                .or(key.map(|key| Digest::of(key.expose()))),
        }
    }

    /// The cluster's settings, without its nodes.
    pub(crate) fn state(&self) -> ClusterState {
        ClusterState {
            ca: self.ca().to_owned(),
            config: self.saved.cluster_configuration.clone(),
            server: self.saved.server.clone(),
            record: self.saved.record.clone(),
            ..ClusterState::default()
        }
    }

    pub(crate) fn pki(&self) -> Vec<HostFile> {
        self.host_files(true)
    }

    /// What the control plane's components mount, such as the key that Secrets are encrypted with.
    pub(crate) fn mounted_files(&self) -> Vec<HostFile> {
        self.host_files(false)
    }

    fn host_files(&self, pki: bool) -> Vec<HostFile> {
        let files = self
            .files
            .iter()
            .filter(|(path, _)| PKI.iter().any(|known| path.as_path() == Path::new(known)) == pki);
        files
            .map(|(path, text)| HostFile::private(path, text.expose().to_owned()))
            .collect()
    }

    pub(crate) fn snapshot_piece(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut piece = vec![0; length.min(self.snapshot.size.saturating_sub(offset)) as usize];
        self.file
            .read_exact_at(&mut piece, self.snapshot_offset + offset)?;
        Ok(piece)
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
