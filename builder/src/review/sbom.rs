//! A CycloneDX 1.6 bill of materials. It has no time or serial number, so it is reproducible too.

use kbundle_bundles::{Addon, Artifact, Binary, Digest, Image, Lock, PackageFormat, PackageSet};
use kbundle_manifests::manifest::Program;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::fetch::programs;

/// What a package URL leaves unencoded.
const PLAIN: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'.')
    .remove(b'-')
    .remove(b'_')
    .remove(b'~')
    .remove(b':');

pub fn sbom(lock: &Lock, id: Digest) -> Value {
    let components = lock.artifacts().map(|artifact| {
        let mut component = match artifact {
            Artifact::Binary(binary) => binary_component(binary),
            Artifact::Image(image) => image_component(image),
            Artifact::Packages(set) => packages_component(set),
            _ => files_component(artifact),
        };
        component["bom-ref"] = reference(artifact).into();
        component
    });
    json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "tools": { "components": [
                { "type": "application", "name": "kbundle", "version": env!("CARGO_PKG_VERSION") },
            ] },
            "component": {
                "bom-ref": id,
                "type": "platform",
                "name": lock.name,
                "version": lock.version,
                "properties": [property("id", id), property("kubernetes", &lock.kubernetes)],
            },
        },
        "components": Vec::from_iter(components),
        "dependencies": [{ "ref": id, "dependsOn": Vec::from_iter(lock.artifacts().map(reference)) }],
    })
}

fn reference(artifact: Artifact) -> String {
    match artifact.platform() {
        Some(platform) => format!("{}#{platform}", artifact.name()),
        None => format!(
            "{}#{}/{}",
            artifact.name(),
            artifact.kind(),
            artifact.only()
        ),
    }
}

fn packages_component(set: &PackageSet) -> Value {
    let (id, release) = set.distribution.split_once(':').unwrap_or_default();
    let packages = set.packages.iter().map(|package| {
        // An RPM's package URL has the epoch apart.
        let (version, epoch) = match package.version.split_once(':') {
            Some((epoch, rest)) if set.format == PackageFormat::Rpm => {
                (rest, format!("&epoch={epoch}"))
            }
            _ => (&*package.version, String::new()),
        };
        let (format, name, version) = (set.format, encode(&package.name), encode(version));
        json!({
            "type": "library",
            "name": package.name,
            "version": package.version,
            "purl": format!("pkg:{format}/{id}/{name}@{version}?distro={id}-{release}{epoch}"),
            "hashes": hashes(package.file.digest),
        })
    });
    json!({
        "type": "platform",
        "name": id,
        "version": release,
        "properties": [property("platform", set.platform), property("hosts", &set.only)],
        "components": Vec::from_iter(packages),
    })
}

fn files_component(artifact: Artifact) -> Value {
    let files = artifact
        .pins()
        .into_iter()
        .map(|pin| json!({ "type": "file", "name": pin.source, "hashes": hashes(pin.digest) }));
    let mut component = json!({
        "type": if matches!(artifact, Artifact::Addon(_)) { "application" } else { "file" },
        "name": artifact.name(),
        "properties": [property("kind", artifact.kind()), property("hosts", artifact.only())],
        "components": Vec::from_iter(files),
    });
    if let Artifact::Addon(Addon {
        chart: Some(chart), ..
    }) = artifact
    {
        component["version"] = chart.version.clone().into();
    }
    component
}

fn binary_component(binary: &Binary) -> Value {
    let is_url = binary.source.starts_with("http");
    let mut purl = format!(
        "pkg:generic/{}@{}?arch={}&checksum={}",
        encode(&binary.name),
        encode(&binary.version.to_string()),
        binary.platform.architecture(),
        binary.digest,
    );
    let mut references = Vec::new();
    if is_url {
        purl += &format!("&download_url={}", encode(&binary.source));
        references.push(json!({ "type": "distribution", "url": binary.source }));
    }
    if let Some(program) = Program::named(&binary.name) {
        let url = format!("https://github.com/{}", programs::project(program));
        references.push(json!({ "type": "vcs", "url": url }));
    }
    let files = binary
        .files
        .iter()
        .map(|file| json!({ "type": "file", "name": file.path, "hashes": hashes(file.digest) }));
    json!({
        "type": "application",
        "name": binary.name,
        "version": binary.version,
        "purl": purl,
        "hashes": hashes(binary.digest),
        "externalReferences": references,
        "properties": [
            property("platform", binary.platform),
            property("hosts", &binary.only),
            property("source", &binary.source),
        ],
        "components": Vec::from_iter(files),
    })
}

fn image_component(image: &Image) -> Value {
    let digest = image.manifest.digest;
    let mut purl = format!(
        "pkg:oci/{}@{digest}?arch={}&repository_url={}",
        image.repository.rsplit('/').next().unwrap_or_default(),
        image.platform.architecture(),
        encode(&image.repository),
    );
    purl.extend(image.tag.iter().map(|tag| format!("&tag={tag}")));
    let mut properties = vec![
        property("platform", image.platform),
        property("hosts", &image.only),
        property("source", image.from.as_ref().unwrap_or(&image.repository)),
        property("config", image.config.digest),
    ];
    properties.extend(
        image
            .index
            .iter()
            .map(|index| property("index", index.digest)),
    );
    json!({
        // Not `container`: syft drops those. The package URL says that it is an image.
        "type": "application",
        "name": image.repository,
        "version": image.tag.clone().unwrap_or_else(|| digest.to_string()),
        "purl": purl,
        "hashes": hashes(digest),
        "properties": properties,
    })
}

fn encode(text: &str) -> String {
    utf8_percent_encode(text, PLAIN).to_string()
}

fn hashes(digest: Digest) -> Value {
    json!([{ "alg": "SHA-256", "content": digest.hex() }])
}

fn property(name: &str, value: impl ToString) -> Value {
    json!({ "name": format!("kbundle:{name}"), "value": value.to_string() })
}
