//! Imports images from the store into containerd, and pins them against the kubelet's collector.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
    path::Path,
    process::Command,
};

use anyhow::Result;
use kbundle_bundles::{Blob, Digest};
use kbundle_protocol::{HostImage, ImageSet, paths};
use serde_json::json;

use crate::{command, files, store::Store};

const PINNED: &str = "io.cri-containerd.pinned=pinned";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";

fn ctr(set: &ImageSet) -> Command {
    let mut ctr = command::new(Path::new(paths::CURRENT).join("bin/ctr"));
    ctr.arg("--address")
        .arg(&set.socket)
        .args(["--namespace", "k8s.io"]);
    ctr
}

/// Upstream's manifest names compressed layers, so the image gets one that names the carried layers.
fn manifest(image: &HostImage) -> Vec<u8> {
    let describe = |media_type: &str, blob: Blob| json!({"digest": blob.digest, "mediaType": media_type, "size": blob.size});
    let layers: Vec<_> = image
        .layers
        .iter()
        .map(|layer| describe(&layer.media_type, layer.blob()))
        .collect();
    let config = describe(CONFIG, image.config);
    json!({"config": config, "layers": layers, "mediaType": MANIFEST, "schemaVersion": 2})
        .to_string()
        .into_bytes()
}

/// The images that containerd lacks under one of their names, or has not pinned.
fn lacking(set: &ImageSet) -> Result<Vec<&HostImage>> {
    let mut list = ctr(set);
    list.args(["images", "list"]);
    let can_ask = Path::new(list.get_program()).exists()
        && std::os::unix::net::UnixStream::connect(&set.socket).is_ok();
    let listing = if can_ask {
        command::attempt(list)?.checked("ctr images list")?
    } else {
        String::new()
    };
    let rows: BTreeMap<_, _> = listing
        .lines()
        .filter_map(|row| row.split_once(' '))
        .collect();
    let present = |image: &&HostImage| {
        let digest = Digest::of(manifest(image)).to_string();
        let shows = |name: &str, text: &str| rows.get(name).is_some_and(|row| row.contains(text));
        // The pin comes last, so it also shows that the import ran to its end.
        shows(image.name(), PINNED) && image.names.iter().all(|name| shows(name, &digest))
    };
    Ok(set.images.iter().filter(|image| !present(image)).collect())
}

/// The names of the images that are not in containerd, or not listed for restoring at boot.
pub fn missing(store: &Store, set: &ImageSet) -> Result<Vec<String>> {
    let listed = files::read_kept::<ImageSet>(&store.image_list())?
        .map(|set| set.images)
        .unwrap_or_default();
    let lacking = lacking(set)?;
    let missing = set
        .images
        .iter()
        .filter(|image| lacking.contains(image) || !listed.contains(image));
    Ok(missing.map(|image| image.name().to_owned()).collect())
}

pub fn import(store: &Store, set: ImageSet) -> Result<()> {
    import_lacking(store, &set)?;
    files::write_kept(&store.image_list(), &set)
}

pub fn restore(store: &Store) -> Result<()> {
    files::read_kept(&store.image_list())?.map_or(Ok(()), |set| import_lacking(store, &set))
}

fn import_lacking(store: &Store, set: &ImageSet) -> Result<()> {
    let images = lacking(set)?;
    if images.is_empty() {
        return Ok(());
    }
    let mut import = ctr(set);
    import.args(["images", "import", "--local=true"]);
    if let Some(snapshotter) = &set.snapshotter {
        import.args(["--snapshotter", snapshotter]);
    }
    import.arg("-");
    let feed = |input| write_layout(store, &images, BufWriter::with_capacity(1 << 18, input));
    command::fed(import, feed)?.checked("ctr images import")?;
    // containerd does not sync the layers that it unpacks, and a power cut would leave them empty.
    if let Ok(root) = std::fs::File::open(&set.root) {
        rustix::fs::syncfs(root)?;
    }
    for image in images {
        let mut label = ctr(set);
        label.args(["images", "label", image.name(), PINNED]);
        command::attempt(label)?.checked("ctr images label")?;
    }
    Ok(())
}

/// Streams an OCI layout as a tar.
fn write_layout(store: &Store, images: &[&HostImage], output: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(output);
    let header = |path: &str, size| {
        let mut header = tar::Header::new_gnu();
        header.set_path(path)?;
        header.set_mode(0o644);
        header.set_size(size);
        header.set_cksum();
        io::Result::Ok(header)
    };
    let blob_path = |digest: Digest| format!("blobs/sha256/{}", digest.hex());

    let mut small = BTreeMap::from([(
        "oci-layout".to_owned(),
        br#"{"imageLayoutVersion":"1.0.0"}"#.to_vec(),
    )]);
    let mut named = Vec::new();
    for image in images {
        let manifest = manifest(image);
        let Blob { digest, size } = Blob::of(&manifest);
        small.insert(blob_path(digest), manifest);
        named.extend(image.names.iter().map(|name| {
            json!({"mediaType": MANIFEST, "digest": digest, "size": size, "annotations": {"io.containerd.image.name": name}})
        }));
    }
    small.insert(
        "index.json".to_owned(),
        json!({"schemaVersion": 2, "manifests": named})
            .to_string()
            .into_bytes(),
    );

    let blobs: std::collections::BTreeSet<_> =
        images.iter().flat_map(|image| image.blobs()).collect();
    for blob in blobs {
        let output = archive.get_mut();
        output.write_all(header(&blob_path(blob.digest), blob.size)?.as_bytes())?;
        store.copy_out(blob, &mut *output)?;
        output.write_all(&[0; 512][..(blob.size.next_multiple_of(512) - blob.size) as usize])?;
    }
    // The index comes last, so a damaged blob ends the stream before any image has a name.
    for (path, bytes) in small {
        archive.append(&header(&path, bytes.len() as u64)?, &*bytes)?;
    }
    archive.into_inner()?.flush()
}
