//! Fuzz targets. Each panics if its input makes a parser panic or break a promise.

mod host;
mod settings;

use std::io::{self, Read};

use kbundle_builder::{Endpoint, Mirror, Store, parsers, review};
use kbundle_bundles::{Blob, Bundle, Digest, Index, Lock, Pack, Platform, printable, write_bundle};
use kbundle_manifests::{
    Manifest, Source, lock_text,
    manifest::{ImageName, KubernetesVersion, Location, Program},
    parse_lock,
};
use tempfile::NamedTempFile;

pub fn target(name: &str) -> fn(&[u8]) {
    match name {
        "bundle" => bundle,
        "text" => |input| {
            toml(input);
            names(input);
        },
        "archive" => archive,
        "filter" => filter,
        "inventory" => settings::inventory,
        "import" => settings::import,
        "addon" => settings::addon,
        "scrub" => settings::scrub,
        "program" => program,
        "backup" => backup,
        "host" => host::output,
        _ => panic!("there is no target {name}"),
    }
}

fn saved(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

/// The input as it is, and again with its digests made to hold, so that mutations get past them.
fn bundle(input: &[u8]) {
    read_bundle(input);
    if let Some(repaired) = repaired(input) {
        read_bundle(&repaired);
    }
}

fn read_bundle(bytes: &[u8]) {
    let file = saved(bytes);
    let verified = Bundle::open(file.path()).and_then(|bundle| {
        review::sbom(bundle.lock(), bundle.id());
        bundle.verify(|_| {})?;
        // Any bytes will do as a patch's base.
        let find = |_| Some("/dev/zero".into());
        let patched = bundle.patched();
        let is_patched = |blob: &Blob| patched.contains_key(blob);
        bundle.unpack_onto(find, is_patched, |_| Ok(io::sink()), |_, _| Ok(()), |_| {})
    });
    if let Err(error) = verified {
        assert_eq!(error.to_string(), printable(&error.to_string()));
    }
}

fn repaired(input: &[u8]) -> Option<Vec<u8>> {
    let json = |at: usize| input.get(at + 512..)?.split(|&byte| byte == 0).next();
    let span = |length: usize| 512 + length.next_multiple_of(512);
    let index = json(0)?;
    let contents = json(span(index.len()))?;
    let mut at = span(index.len()) + span(contents.len());
    let mut index: Index = serde_json::from_slice(index).ok()?;
    let lock: Lock = serde_json::from_slice(contents).ok()?;

    let mut packs = Vec::new();
    for pack in &mut index.packs {
        let bytes = input
            .get(at + 512..)?
            .get(..pack.compressed.size.try_into().ok()?)?;
        at += span(bytes.len());
        pack.compressed = Blob::of(bytes);
        packs.push((pack.compressed, bytes));
    }
    let open = |pack: &Pack| {
        Ok(packs
            .iter()
            .find(|(blob, _)| *blob == pack.compressed)
            .unwrap()
            .1)
    };
    let mut output = Vec::new();
    write_bundle(
        &lock,
        index.level,
        index.base,
        index.packs,
        open,
        &mut output,
    )
    .ok()?;
    Some(output)
}

/// A manifest or a lock, in any encoding.
fn toml(input: &[u8]) {
    let Ok(source) = Source::from_bytes("a.toml".as_ref(), input) else {
        return;
    };
    let lock = parse_lock(&source).inspect(|lock| {
        let written = Source::from_bytes("a.lock".as_ref(), lock_text(lock).unwrap().as_bytes());
        assert!(review::diff(lock, &parse_lock(&written.unwrap()).unwrap()).is_empty());
    });
    for error in [lock.err(), Manifest::parse(source).err()].iter().flatten() {
        assert_eq!(error.to_string(), printable(&error.to_string()));
    }
}

/// Image names, mirrors, registries, versions, URLs and checksum files.
fn names(input: &[u8]) {
    let text = &*String::from_utf8_lossy(input);
    if let Ok(name) = text.parse::<ImageName>() {
        assert_eq!(name.to_string().parse(), Ok(name));
    }
    if let Ok(digest) = text.parse::<Digest>() {
        assert_eq!(digest.to_string(), text);
    }
    if let Ok(endpoint) = text.parse::<Endpoint>() {
        assert!(!endpoint.to_string().contains(['@', ' ', '\n']));
    }
    if let Ok(version) = text.parse::<KubernetesVersion>() {
        assert!(version.minor() >= 31);
    }
    if text.parse::<Mirror>().is_ok() || matches!(Location::parse(text), Ok(Location::Url(_))) {
        assert!(!text.contains('@'));
    }
    let (first, rest) = text.split_once('\n').unwrap_or((text, ""));
    assert!(parsers::join(&format!("https://{first}"), rest).starts_with("http"));
    if let Some(digest) = parsers::find_checksum(rest, first) {
        assert!(rest.to_ascii_lowercase().contains(&digest.hex()));
    }
}

/// An OCI layout in a tar, or what `docker save` writes.
fn archive(input: &[u8]) {
    let (file, name) = (saved(input), "example.com/web:1".parse().unwrap());
    let full = || Err(io::ErrorKind::StorageFull.into());
    if let Ok(images) = parsers::Layouts::default().image(file.path(), &name, Platform::Amd64, full)
        && let Ok(mut top) = images.reader(images.top.digest)
    {
        top.read_to_end(&mut Vec::new()).unwrap();
    }
}

/// A program's download, a chart's archive or an RPM.
fn program(input: &[u8]) {
    parsers::rpm_epoch(io::Cursor::new(input)).ok();
    parsers::chart_members(input).ok();
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let download = store.add(input).unwrap();
    for program in [Program::CniPlugins, Program::Containerd, Program::Helm] {
        let files = parsers::unpack_program(&store, program, Platform::Amd64, download);
        for file in files.into_iter().flatten() {
            let (_, name) = file.path.split_once('/').unwrap();
            assert!(!["", ".", ".."].contains(&name) && !name.contains('/'));
        }
    }
}

fn backup(input: &[u8]) {
    if let Ok(contents) = kbundle_protocol::backup::Contents::<serde_json::Value>::read(input) {
        assert!(contents.snapshot_offset + contents.snapshot.size <= input.len() as u64);
        assert!(
            contents
                .files
                .keys()
                .all(|path| path.iter().all(|part| part != ".."))
        );
    }
}

/// Bytes to filter, which must come back, and the same as the output of a filter.
fn filter(input: &[u8]) {
    let (mut filtered, mut restored) = (Vec::new(), Vec::new());
    kbundle_filter::encode(input, input.len() as u64, &mut filtered, |_| {}).unwrap();
    let mut decode = |bytes| {
        restored.clear();
        let result = kbundle_filter::Decoder::new(bytes).read_to_end(&mut restored);
        result.map(|_| restored == input)
    };
    assert!(decode(&filtered[..]).unwrap());
    decode(input).ok();
}

#[cfg(test)]
mod tests {
    #[test]
    fn repairing_a_sound_bundle_gives_it_back() {
        let sound = include_bytes!("../../fixtures/formats/bundle-v1.kb");
        assert!(super::repaired(sound).unwrap() == sound);
    }
}
