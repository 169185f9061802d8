//! An OCI layout of made-up images, whose layers can't be compressed.

use std::{
    fs,
    io::{self, BufWriter, Read, Write},
    path::Path,
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempDir};

use crate::{cache, upstream::ARCH};

const OCI: &str = "application/vnd.oci.image";
const NAME: &str = "io.containerd.image.name";

pub struct Layout {
    directory: TempDir,
    manifests: Vec<Value>,
    /// A cipher's stream: faster than /dev/urandom, and the same in every run.
    noise: Child,
}

impl Layout {
    pub fn empty() -> Self {
        let directory = cache::scratch();
        fs::create_dir_all(directory.path().join("blobs/sha256")).unwrap();
        fs::write(
            directory.path().join("oci-layout"),
            r#"{"imageLayoutVersion":"1.0.0"}"#,
        )
        .unwrap();
        let (mut noise, zeros) = (Command::new("openssl"), "0".repeat(32));
        noise.args([
            "enc",
            "-aes-128-ctr",
            "-bufsize",
            "65536",
            "-in",
            "/dev/zero",
        ]);
        noise
            .args(["-K", &zeros, "-iv", &zeros])
            .stdout(Stdio::piped());
        Self {
            directory,
            manifests: Vec::new(),
            noise: noise.spawn().unwrap(),
        }
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.manifests
            .iter()
            .map(|it| it["annotations"][NAME].as_str().unwrap())
    }

    /// Adds an image for each size, with one layer that holds a file of that size.
    pub fn add(&mut self, sizes: &[u64]) {
        for &size in sizes {
            let layer = self.layer(size);
            self.add_image(layer);
        }
        self.write_index();
    }

    /// Adds an image whose one layer is this tar.
    pub fn add_tar(&mut self, tar: &Path) {
        let mut blob = NewBlob::within(self.path());
        io::copy(&mut fs::File::open(tar).unwrap(), &mut blob).unwrap();
        self.add_image(self.keep("layer.v1.tar", blob));
        self.write_index();
    }

    fn add_image(&mut self, layer: Value) {
        let config = json!({
            "os": "linux",
            "architecture": ARCH,
            "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
        });
        let manifest = json!({
            "schemaVersion": 2,
            "config": self.document("config", &config),
            "layers": [layer],
        });
        let mut entry = self.document("manifest", &manifest);
        let name = format!("example.com/noise:{}", self.manifests.len());
        entry["annotations"] = json!({ NAME: name, "org.opencontainers.image.ref.name": name });
        self.manifests.push(entry);
    }

    fn write_index(&self) {
        let index = json!({ "schemaVersion": 2, "manifests": self.manifests });
        fs::write(self.path().join("index.json"), index.to_string()).unwrap();
    }

    fn layer(&mut self, size: u64) -> Value {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(size);
        let buffered = BufWriter::with_capacity(1 << 20, NewBlob::within(self.path()));
        let mut archive = tar::Builder::new(buffered);
        let noise = self.noise.stdout.as_mut().unwrap().take(size);
        archive.append_data(&mut header, "noise", noise).unwrap();
        let Ok(blob) = archive.into_inner().unwrap().into_inner() else {
            panic!("can't write a layer to {:?}", self.path());
        };
        self.keep("layer.v1.tar", blob)
    }

    fn document(&self, kind: &str, content: &Value) -> Value {
        let mut blob = NewBlob::within(self.path());
        blob.write_all(content.to_string().as_bytes()).unwrap();
        self.keep(&format!("{kind}.v1+json"), blob)
    }

    fn keep(&self, kind: &str, NewBlob(file, hash): NewBlob) -> Value {
        let hash = hex::encode(hash.finalize());
        let file = file
            .persist(self.path().join("blobs/sha256").join(&hash))
            .unwrap();
        json!({
            "mediaType": format!("{OCI}.{kind}"),
            "digest": format!("sha256:{hash}"),
            "size": file.metadata().unwrap().len(),
        })
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        let _ = self.noise.kill();
        let _ = self.noise.wait();
    }
}

struct NewBlob(NamedTempFile, Sha256);

impl NewBlob {
    fn within(directory: &Path) -> Self {
        Self(NamedTempFile::new_in(directory).unwrap(), Sha256::new())
    }
}

impl Write for NewBlob {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .write(bytes)
            .inspect(|&written| self.1.update(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
