//! Imports images from the store into containerd, and pins them against the kubelet's collector.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, BufWriter, Write},
    os::unix::net::UnixStream,
    panic::resume_unwind,
    path::Path,
    process::Command,
    thread,
};

use anyhow::Result;
use kbundle_bundles::{Blob, Digest};
use kbundle_protocol::{HostImage, ImageSet, MANIFEST_TYPE, paths};
use serde_json::json;

use super::unsynced;
use crate::{
    host::{command, files},
    store::Store,
    trees::tree,
};

const PIN: &str = "io.cri-containerd.pinned";
const ROOT: &str = "containerd.io/gc.root";
/// Each image is pinned under a name that starts so. A pull would take the pin from any other, and the kubelet is not shown this.
const PIN_NAME: &str = "kbundle.invalid/pin/";
/// Below this size, streaming a layer costs less than starting ctr for it.
const WORTH_SHARING: u64 = 16 << 20;
/// Their filters must fit on one command line.
const IMAGES_A_CALL: usize = 200;

fn ctr(set: &ImageSet) -> Command {
    ctr_at(&set.socket)
}

fn ctr_at(socket: &Path) -> Command {
    let mut ctr = command::new(Path::new(paths::CURRENT).join("bin/ctr"));
    ctr.arg("--address")
        .arg(socket)
        .args(["--namespace", "k8s.io"]);
    ctr
}

pub(super) fn ask(set: &ImageSet, arguments: &[&str]) -> Result<String> {
    let mut ctr = ctr(set);
    ctr.args(arguments);
    command::attempt(ctr)?.checked(&format!("ctr {}", arguments[..2].join(" ")))
}

/// Every name that containerd may have for an image, starting with the one that people know.
pub fn all_names(image: &HostImage) -> impl Iterator<Item = String> {
    // A pull by tag adds the manifest's digest, and the CRI plugin adds the configuration's.
    let tagged = image
        .names
        .iter()
        .filter(|it| !it.contains('@'))
        .filter_map(|it| it.rsplit_once(':'));
    let pulled = tagged.map(|(repository, _)| format!("{repository}@{}", image.manifest_digest()));
    image
        .names
        .iter()
        .cloned()
        .chain(pulled)
        .chain([pin_name(image), image.config.digest.to_string()])
}

fn pin_name(image: &HostImage) -> String {
    format!("{PIN_NAME}{}", image.manifest_digest().hex())
}

/// The names that containerd has and that match one of the filters, or all. None if it is not running.
pub fn names(socket: &Path, filters: impl Iterator<Item = String>) -> Result<BTreeSet<String>> {
    let mut list = ctr_at(socket);
    if !Path::new(list.get_program()).exists() || UnixStream::connect(socket).is_err() {
        return Ok(BTreeSet::new());
    }
    // Without --quiet, ctr reads every image's manifest to add up its size.
    list.args(["images", "list", "--quiet"]).args(filters);
    let listing = command::attempt(list)?.checked("ctr images list")?;
    Ok(tree(listing.lines().map(str::to_owned)))
}

/// The images that containerd lacks under one of their names, or has not pinned.
fn lacking(set: &ImageSet) -> Result<Vec<&HostImage>> {
    let mut lacking = Vec::new();
    for images in set.images.chunks(IMAGES_A_CALL) {
        let found = names(&set.socket, images.iter().flat_map(filters))?;
        let lacks = |image: &&HostImage| {
            !found.contains(&pin_name(image))
                || image.names.iter().any(|name| !found.contains(name))
        };
        lacking.extend(images.iter().filter(lacks));
    }
    Ok(lacking)
}

/// One of containerd's filters for each name, which matches if the name leads to this very image.
fn filters(image: &HostImage) -> impl Iterator<Item = String> {
    let digest = image.manifest_digest();
    // The pin comes last, so it also shows that the import ran to its end.
    let pinned = format!("name==\"{}\",labels.\"{PIN}\"==pinned", pin_name(image));
    let named = image
        .names
        .iter()
        .map(move |name| match name.contains('@') {
            // A pull points it at upstream's manifest.
            true => format!("name=={}", json!(name)),
            false => format!("name=={},target.digest==\"{digest}\"", json!(name)),
        });
    named.chain([pinned])
}

/// The names of the images that are not in containerd, or not listed for restoring at boot.
pub fn missing(store: &Store, set: &ImageSet) -> Result<Vec<String>> {
    let listed = listed(store)?;
    let listed: BTreeMap<_, _> = tree(listed.iter().map(|image| (image.name(), image)));
    let lacking: BTreeSet<_> = tree(lacking(set)?.into_iter().map(HostImage::name));
    let missing = set
        .images
        .iter()
        .filter(|image| lacking.contains(image.name()) || listed.get(image.name()) != Some(image));
    Ok(missing.map(|image| image.name().to_owned()).collect())
}

/// The names of those that containerd has, pinned or not, and that so take no further room.
pub fn held(set: &ImageSet) -> Result<BTreeSet<String>> {
    let mut held = BTreeSet::new();
    for images in set.images.chunks(IMAGES_A_CALL) {
        held.extend(names(
            &set.socket,
            images.iter().flat_map(|image| filters(image).take(1)),
        )?);
    }
    Ok(held)
}

/// Takes these names out of containerd and the list. Containers keep running, and the kubelet collects the images later.
pub fn untag(store: &Store, socket: &Path, names: &[String]) -> Result<()> {
    let _turn = lock_images(store)?;
    let mut names = names.to_vec();
    if let Some(mut set) = files::read_unless_damaged::<ImageSet>(&store.image_list())? {
        let gone = Vec::from_iter(
            set.images
                .extract_if(.., |image| names.iter().any(|it| it == image.name())),
        );
        names.extend(
            gone.iter()
                .map(pin_name)
                .filter(|name| set.images.iter().all(|it| pin_name(it) != *name)),
        );
        files::write_versioned(&store.image_list(), &set)?;
    }
    let mut remove = ctr_at(socket);
    remove.args(["images", "remove"]).args(names);
    command::attempt(remove)?
        .checked("ctr images remove")
        .map(drop)
}

/// Imports and pins the images that containerd lacks.
/// An earlier bundle's images stay listed until they are collected: the node may still run them, or go back.
pub fn import(store: &Store, mut set: ImageSet) -> Result<()> {
    let _turn = lock_images(store)?;
    import_lacking(store, &set)?;
    let taken: BTreeSet<_> = tree(set.images.iter().flat_map(|image| image.names.clone()));
    let mut displaced = BTreeSet::new();
    for mut earlier in listed(store)? {
        if taken.contains(earlier.name()) {
            displaced.extend(earlier.blobs_and_documents().map(|blob| blob.digest));
        } else {
            earlier.names.retain(|name| !taken.contains(name));
            set.images.push(earlier);
        }
    }
    files::write_versioned(&store.image_list(), &set)?;
    if displaced.is_empty() {
        return Ok(());
    }
    unpin_unlisted(&set)?;
    // Of a loaded image, no bundle's collection would ever take them.
    for bundle in store.bundles() {
        let Some(share) = store.share(bundle)? else {
            return Ok(());
        };
        displaced
            .retain(|digest| !share.blobs.contains(digest) && !share.patch_bases.contains(digest));
    }
    set.images
        .iter()
        .flat_map(HostImage::blobs_and_documents)
        .for_each(|blob| _ = displaced.remove(&blob.digest));
    displaced
        .into_iter()
        .try_for_each(|digest| files::remove(&store.blob(digest)))
}

/// Leaves to the kubelet's collector the images that are no longer listed.
fn unpin_unlisted(set: &ImageSet) -> Result<()> {
    let pins = names(&set.socket, [format!("name~=\"^{PIN_NAME}\"")].into_iter())?;
    let wanted: BTreeSet<_> = tree(set.images.iter().map(pin_name));
    for name in pins
        .difference(&wanted)
        .filter(|it| it.starts_with(PIN_NAME))
    {
        ask(set, &["images", "remove", name])?;
    }
    Ok(())
}

fn listed(store: &Store) -> Result<Vec<HostImage>> {
    Ok(files::read_unless_damaged::<ImageSet>(&store.image_list())?
        .map(|set| set.images)
        .unwrap_or_default())
}

/// Removes the listed images that are neither wanted nor in a container here. Returns the kept ones and the removed ones.
pub fn retain(
    store: &Store,
    is_wanted: impl Fn(&HostImage) -> bool,
) -> Result<(Vec<HostImage>, Vec<HostImage>)> {
    let _turn = lock_images(store)?;
    let Some(mut set) = files::read_unless_damaged::<ImageSet>(&store.image_list())? else {
        return Ok(Default::default());
    };
    let containers = ask(&set, &["containers", "list"])?;
    let in_use: BTreeSet<_> = tree(containers.split_whitespace());
    let stays = |image: &HostImage| {
        is_wanted(image)
            || in_use.contains(&*image.config.digest.to_string())
            || image.names.iter().any(|name| in_use.contains(&**name))
    };
    let (staying, gone): (Vec<_>, Vec<_>) =
        std::mem::take(&mut set.images).into_iter().partition(stays);
    for image in &gone {
        let is_shared = staying.iter().any(|other| other.config == image.config);
        let names = all_names(image).take(if is_shared { 1 } else { usize::MAX });
        let mut remove = ctr(&set);
        remove.args(["images", "remove"]).args(names);
        command::attempt(remove)?.checked("ctr images remove")?;
    }
    set.images = staying;
    unpin_unlisted(&set)?;
    files::write_versioned(&store.image_list(), &set)?;
    Ok((set.images, gone))
}

pub fn restore(store: &Store) -> Result<()> {
    let _turn = lock_images(store)?;
    files::read_unless_damaged(&store.image_list())?
        .map_or(Ok(()), |set| import_lacking(store, &set))
}

/// Imports some of the listed images, unless a run is importing: that may be replacing them.
pub fn restore_listed(store: &Store, set: &ImageSet) -> Result<()> {
    let turn = File::open(store.root())?;
    if turn.try_lock().is_err() || UnixStream::connect(&set.socket).is_err() {
        return Ok(());
    }
    import_lacking(store, set)
}

/// Held while images or their list change.
fn lock_images(store: &Store) -> Result<File> {
    store.create()?;
    let turn = File::open(store.root())?;
    turn.lock()?;
    Ok(turn)
}

fn import_lacking(store: &Store, set: &ImageSet) -> Result<()> {
    unsynced::settle(store, set)?;
    let images = lacking(set)?;
    if images.is_empty() {
        return Ok(());
    }
    unsynced::note(store, &images)?;
    let imported = hand_over(store, set, &images);
    imported.and(release_layers(set))?;
    unsynced::settle(store, set)?;
    pin(set, &images)
}

/// ctr labels one image a call, so a few run at once.
fn pin(set: &ImageSet, images: &[&HostImage]) -> Result<()> {
    let label = &format!("{PIN}=pinned");
    let pin_one =
        |image: &&HostImage| ask(set, &["images", "label", &pin_name(image), label]).map(drop);
    thread::scope(|scope| {
        let shares = images.chunks(images.len().div_ceil(4));
        let running = shares.map(|share| scope.spawn(move || share.iter().try_for_each(pin_one)));
        Vec::from_iter(running)
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

fn hand_over(store: &Store, set: &ImageSet, images: &[&HostImage]) -> Result<()> {
    let blobs: BTreeSet<_> = tree(images.iter().flat_map(|image| image.blobs()));
    let mut unshared = BTreeSet::new();
    for &blob in &blobs {
        if blob.size < WORTH_SHARING || !share(store, set, blob)? {
            unshared.insert(blob);
        }
    }
    let mut import = ctr(set);
    import.args(["images", "import", "--local=true"]);
    if let Some(snapshotter) = &set.snapshotter {
        import.args(["--snapshotter", snapshotter]);
    }
    import.arg("-");
    let feed = |input| {
        let output = BufWriter::with_capacity(1 << 18, input);
        write_layout(store, images, &unshared, output)
    };
    command::fed(import, feed)?
        .checked("ctr images import")
        .map(drop)
}

/// Gives containerd a layer as a hard link, which spares a copy and its disk space. False where that cannot be done.
///
/// containerd skips the transfer of content that its directory has, and checks a layer's digest as it unpacks.
fn share(store: &Store, set: &ImageSet, blob: Blob) -> Result<bool> {
    // One file has one SELinux label, and the two places need different ones.
    if !set.root.join("io.containerd.metadata.v1.bolt").is_dir() || files::has_selinux() {
        return Ok(false);
    }
    // containerd makes this only with its first content.
    let content = set.root.join("io.containerd.content.v1.content");
    fs::create_dir_all(content.join("blobs/sha256"))?;
    let (from, link) = (store.blob(blob.digest), content.join("kbundle-link"));
    files::remove(&link)?;
    if fs::hard_link(&from, &link).is_err() {
        return Ok(false);
    }
    let placed = store
        .check(blob)
        .and_then(|()| fs::rename(&link, content.join(blob_path(blob.digest))));
    // It stays after a failure, and where the two names were one file already.
    files::remove(&link)?;
    placed?;
    let mut ingest = ctr(set);
    ingest.args(["content", "ingest", "--expected-size"]);
    ingest.arg(blob.size.to_string());
    ingest.args(["--expected-digest", &blob.digest.to_string()]);
    ingest.arg(format!("kbundle-{}", blob.digest.hex()));
    // ctr skips by seeking, which a pipe cannot do.
    Ok(command::reading(File::open(from)?, ingest)?.success && hold(set, blob).is_ok())
}

/// Keeps containerd's collector from a layer that no image names yet.
fn hold(set: &ImageSet, blob: Blob) -> Result<()> {
    let label = format!("{ROOT}=kbundle");
    ask(set, &["content", "label", &blob.digest.to_string(), &label]).map(drop)
}

/// Those that a killed run held, too.
fn release_layers(set: &ImageSet) -> Result<()> {
    let filter = format!("labels.\"{ROOT}\"==kbundle");
    let held = ask(set, &["content", "list", "--quiet", &filter])?;
    for digest in held.lines().filter(|line| line.starts_with("sha256:")) {
        ask(set, &["content", "label", digest, &format!("{ROOT}=")])?;
    }
    Ok(())
}

fn blob_path(digest: Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

/// Streams an OCI layout as a tar.
fn write_layout(
    store: &Store,
    images: &[&HostImage],
    blobs: &BTreeSet<Blob>,
    output: impl Write,
) -> io::Result<()> {
    let mut archive = tar::Builder::new(output);
    let header = |path: &str, size| {
        let mut header = tar::Header::new_gnu();
        header.set_path(path)?;
        header.set_mode(0o644);
        header.set_size(size);
        header.set_cksum();
        io::Result::Ok(header)
    };

    let mut small: BTreeMap<_, _> = tree([(
        "oci-layout".to_owned(),
        br#"{"imageLayoutVersion":"1.0.0"}"#.to_vec(),
    )]);
    let mut named = Vec::new();
    for image in images {
        let manifest = image.manifest();
        let Blob { digest, size } = Blob::of(&manifest);
        small.insert(blob_path(digest), manifest);
        named.extend(image.names.iter().chain([&pin_name(image)]).map(|name| {
            json!({"mediaType": MANIFEST_TYPE, "digest": digest, "size": size, "annotations": {"io.containerd.image.name": name}})
        }));
    }
    small.insert(
        "index.json".to_owned(),
        json!({"schemaVersion": 2, "manifests": named})
            .to_string()
            .into_bytes(),
    );

    for &blob in blobs {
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
