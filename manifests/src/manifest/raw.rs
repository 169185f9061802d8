//! The manifest as it is written, and the checks that turn it into a [`Manifest`].

use std::collections::{BTreeMap, BTreeSet};

use kbundle_bundles::{Digest, Platform, names};
use schemars::JsonSchema;
use serde::{Deserialize, de::IgnoredAny};
use toml::Spanned;

use super::{
    ImageRequest, KubernetesVersion, Location, Manifest, Program, ProgramSource, addon,
    fields::{Text, TextOr, audience, check},
    packages, placed,
    program::parse_version,
};
use crate::{
    Error, Source,
    limits::{ENTRIES, IMAGES, SETTINGS},
    schema::shapes,
    source::needs_quotes,
};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
#[schemars(title = "kbundle.toml")]
pub struct Raw {
    #[serde(rename = "schema")]
    #[schemars(with = "Option<shapes::FormatVersion>")]
    _schema: Option<IgnoredAny>,
    /// The bundle's name.
    #[schemars(with = "String")]
    name: Text,
    /// The bundle's version.
    #[schemars(with = "String")]
    version: Text,
    /// Each host gets only its own.
    #[schemars(with = "Option<Vec<shapes::PlatformName>>")]
    platforms: Option<Spanned<BTreeSet<Platform>>>,
    /// Carry layers as upstream compressed them.
    #[serde(default)]
    original_layers: bool,
    /// Images beyond those of Kubernetes and the add-ons.
    #[serde(default)]
    #[schemars(with = "Vec<shapes::TextOr<Image>>")]
    images: Vec<Spanned<TextOr<Image>>>,
    kubernetes: Kubernetes,
    #[serde(default)]
    runtime: Runtime,
    /// Programs from elsewhere than upstream.
    #[serde(default)]
    #[schemars(with = "BTreeMap<Program, shapes::TextOr<Download>>")]
    sources: BTreeMap<Program, Spanned<TextOr<Download>>>,
    /// Runs lvscare on workers, in place of kbundle's own keeper.
    lvscare: Option<Lvscare>,
    /// Files with an image on each line.
    #[serde(default)]
    #[schemars(with = "Vec<shapes::TextOr<ImageList>>")]
    image_lists: Vec<Spanned<TextOr<ImageList>>>,
    /// Charts and manifests, in the order of installation.
    #[serde(default)]
    #[schemars(with = "Vec<addon::Table>")]
    addon: Vec<Spanned<addon::Table>>,
    /// OS packages, by release, such as "debian:12".
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, shapes::Either<Vec<String>, packages::Table>>")]
    packages: BTreeMap<String, Spanned<packages::Entry>>,
    /// Files for the hosts.
    #[serde(default)]
    #[schemars(with = "Vec<placed::FileTable>")]
    file: Vec<Spanned<placed::FileTable>>,
    /// Scripts that run once on each host.
    #[serde(default)]
    #[schemars(with = "Vec<placed::HookTable>")]
    hook: Vec<Spanned<placed::HookTable>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Kubernetes {
    /// "1.34.3", or "1.34" for the newest patch.
    #[schemars(with = "String")]
    version: Text,
    /// The tag of the etcd image.
    #[schemars(with = "Option<String>")]
    etcd: Option<Text>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
struct Runtime {
    /// containerd's full version.
    #[schemars(with = "Option<String>")]
    containerd: Option<Text>,
    /// runc's full version.
    #[schemars(with = "Option<String>")]
    runc: Option<Text>,
    /// The CNI plugins' full version.
    #[schemars(with = "Option<String>")]
    cni_plugins: Option<Text>,
    /// A version, or `false` to leave it out.
    #[schemars(with = "Option<shapes::TextOrFalse>")]
    crictl: Option<Spanned<toml::Value>>,
    /// Helm's full version.
    #[schemars(with = "Option<String>")]
    helm: Option<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Lvscare {
    #[schemars(with = "shapes::TextOr<Image>")]
    image: Spanned<TextOr<Image>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
struct Image {
    /// What pods call it.
    name: String,
    /// `oci:PATH` or `docker-archive:PATH`.
    from: Option<String>,
    #[schemars(with = "Option<shapes::Only>")]
    only: Option<Vec<String>>,
    original_layers: Option<bool>,
}

/// A vendor's file with an image on each line.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ImageList {
    file: String,
    #[schemars(with = "Option<shapes::Only>")]
    only: Option<Vec<String>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Download {
    /// A URL or `file:PATH`.
    from: String,
    /// By architecture.
    #[serde(default)]
    sha256: BTreeMap<String, String>,
}

pub fn parse(source: Source) -> Result<Manifest, Error> {
    source.check_size()?;
    check_schema(&source)?;
    let raw: Raw = source.parse()?;
    check_counts(&raw, &source)?;
    let word = |text: String| names::WORD.check(&text).map(|()| text);
    let tag = |text: String| names::TAG.check(&text).map(|()| text);
    let platforms = match raw.platforms {
        Some(listed) => check(&source, listed, |platforms| match platforms.is_empty() {
            true => Err("list at least one platform, such as \"linux/amd64\"".to_owned()),
            false => Ok(platforms),
        })?,
        None => [Platform::Amd64].into(),
    };
    let kubernetes = check(&source, raw.kubernetes.version, |text| text.parse())?;
    let addons = addon::resolve(raw.addon, &source)?;
    let has_chart = addons
        .iter()
        .any(|addon| addon.completed(None).chart.is_some());
    let programs = programs(&source, raw.runtime, &kubernetes, has_chart)?;

    let mut sources = BTreeMap::new();
    for (program, download) in raw.sources {
        let checked = check(&source, download, |it| {
            match programs.contains_key(&program) {
                true => program_source(it, &platforms),
                false => Err(format!(
                    "[runtime] leaves {program} out, so it needs no source"
                )),
            }
        })?;
        sources.insert(program, checked);
    }

    let (mut images, mut listed) = (Vec::new(), BTreeSet::new());
    for image in raw.images {
        let request = check(&source, image, |image| {
            let request = image_request(image, raw.original_layers)?;
            match listed.insert(request.name.identity()) {
                true => Ok(request),
                false => Err(format!("{} is listed twice; keep one entry", request.name)),
            }
        })?;
        images.push(request);
    }
    let own_images = images.len();
    let mut room = Room {
        images: IMAGES - own_images,
        bytes: SETTINGS * 4,
    };
    for list in raw.image_lists {
        let requests = check(&source, list, |list| {
            image_list(list, &source, raw.original_layers, &mut room)
        })?;
        images.extend(
            requests
                .into_iter()
                .filter(|it| listed.insert(it.name.identity())),
        );
    }
    let lvscare = raw.lvscare.map(|Lvscare { image }| {
        check(&source, image, |image| {
            match image_request(image, raw.original_layers)? {
                request if request.only.is_everyone() => Ok(request),
                _ => Err("lvscare takes no `only`: every worker needs it".to_owned()),
            }
        })
    });

    let etcd = raw.kubernetes.etcd.map(|etcd| {
        check(&source, etcd, |text| match tag(text)? {
            old if kubernetes.minor() >= 36 && old.trim_start_matches('v').starts_with("3.5.") => Err("from 1.36 on, kubeadm gives etcd flags that 3.5 lacks: name a later etcd, or none".to_owned()),
            tag => Ok(tag),
        })
    });

    Ok(Manifest {
        carried: super::carried::text(&source, &images[own_images..])?,
        name: check(&source, raw.name, word)?,
        version: check(&source, raw.version, word)?,
        platforms,
        kubernetes,
        etcd: etcd.transpose()?,
        programs,
        sources,
        original_layers: raw.original_layers,
        images,
        lvscare: lvscare.transpose()?,
        addons,
        packages: packages::resolve(raw.packages, &source)?,
        files: placed::files(raw.file, &source)?,
        hooks: placed::hooks(raw.hook, &source)?,
        source,
    })
}

fn check_counts(raw: &Raw, source: &Source) -> Result<(), Error> {
    let lists = [
        ("images", raw.images.len(), IMAGES),
        ("image-lists", raw.image_lists.len(), ENTRIES),
        ("addon", raw.addon.len(), ENTRIES),
        ("packages", raw.packages.len(), ENTRIES),
        ("file", raw.file.len(), ENTRIES),
        ("hook", raw.hook.len(), ENTRIES),
    ];
    match lists.into_iter().find(|(_, count, limit)| count > limit) {
        Some((key, _, limit)) => Err(source.error(
            0..0,
            format!("`{key}` is over the limit of {limit} entries; split the bundle"),
        )),
        None => Ok(()),
    }
}

/// Comes first, because a later schema's keys would otherwise be called misspelt.
fn check_schema(source: &Source) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Versioned {
        schema: Option<Spanned<u32>>,
    }
    match source.parse::<Versioned>()?.schema {
        Some(schema) if *schema.get_ref() != 1 => Err(source.error(
            schema.span(),
            "this kbundle knows only schema 1; use a newer kbundle",
        )),
        _ => Ok(()),
    }
}

fn programs(
    source: &Source,
    runtime: Runtime,
    kubernetes: &KubernetesVersion,
    has_chart: bool,
) -> Result<BTreeMap<Program, Option<semver::Version>>, Error> {
    let mut programs = BTreeMap::from(Program::ALL.map(|program| (program, None)));
    programs.retain(|&program, _| program != Program::Helm || has_chart);
    let crictl = match runtime.crictl.map(|it| (it.span(), it.into_inner())) {
        Some((span, toml::Value::String(text))) => Some(Spanned::new(span, text)),
        Some((_, toml::Value::Boolean(false))) => programs.remove(&Program::Crictl).and(None),
        Some((_, toml::Value::Boolean(true))) | None => None,
        Some((span, toml::Value::Float(_))) => {
            let given = source.text().get(span.clone()).unwrap_or_default();
            return Err(source.error(span, needs_quotes(given)));
        }
        Some((span, _)) => return Err(source.error(span, "expected a version in quotes, or false")),
    };
    let given = [
        (Program::Containerd, runtime.containerd),
        (Program::Runc, runtime.runc),
        (Program::CniPlugins, runtime.cni_plugins),
        (Program::Crictl, crictl),
        (Program::Helm, runtime.helm),
    ];
    for (program, text) in given {
        let Some(text) = text else { continue };
        let minor = kubernetes.minor();
        let minimum = program.minimum(minor);
        let version = check(source, text, |text| match parse_version(&text)? {
            version if version < minimum => Err(format!(
                "{program} {version} is too old for Kubernetes 1.{minor}; \
                 use {minimum} or later, or leave it out for the default"
            )),
            version => Ok(version),
        })?;
        programs.insert(program, Some(version));
    }
    Ok(programs)
}

fn program_source(
    download: TextOr<Download>,
    platforms: &BTreeSet<Platform>,
) -> Result<ProgramSource, String> {
    let Download { from, sha256 } = match download {
        TextOr::Text(from) => Download {
            from,
            ..Download::default()
        },
        TextOr::Table(download) => download,
    };
    if let Location::Images(_) = Location::parse(&from)? {
        return Err("a program comes from a URL or from `file:PATH`".to_owned());
    }
    if platforms.len() > 1 && !from.contains("{arch}") {
        return Err("each platform needs its own file; put {arch} in the name".to_owned());
    }
    let mut digests = BTreeMap::new();
    for (architecture, digits) in sha256 {
        let platform = (platforms
            .iter()
            .find(|it| it.architecture() == architecture))
        .ok_or(format!(
            "`{architecture}` is not the architecture of a listed platform"
        ))?;
        let digits = digits.trim_start_matches("sha256:").to_ascii_lowercase();
        let digest = Digest::from_hex(&digits).map_err(|_| "a SHA-256 is 64 hex digits")?;
        digests.insert(*platform, digest);
    }
    Ok(ProgramSource { from, digests })
}

fn image_request(image: TextOr<Image>, original_layers: bool) -> Result<ImageRequest, String> {
    let image = match image {
        TextOr::Text(name) => Image {
            name,
            ..Image::default()
        },
        TextOr::Table(image) => image,
    };
    if let Some(from) = &image.from
        && !matches!(Location::parse(from)?, Location::Images(_))
    {
        return Err("an image comes from `oci:PATH` or `docker-archive:PATH`; \
                    for another registry, use --mirror"
            .to_owned());
    }
    Ok(ImageRequest {
        name: image.name.parse()?,
        from: image.from,
        only: audience(image.only)?,
        original_layers: image.original_layers.unwrap_or(original_layers),
    })
}

/// What a manifest's further lists of images may still hold.
struct Room {
    images: usize,
    bytes: usize,
}

fn image_list(
    list: TextOr<ImageList>,
    source: &Source,
    original_layers: bool,
    room: &mut Room,
) -> Result<Vec<ImageRequest>, String> {
    let ImageList { file, only } = match list {
        TextOr::Text(file) => ImageList { file, only: None },
        TextOr::Table(list) => list,
    };
    let list = Source::read(&source.resolve(&file)).map_err(|error| error.to_string())?;
    list.check_size().map_err(|error| error.to_string())?;
    let only = audience(only)?;
    let lines = || {
        list.lines()
            .map(|(number, line)| (number, line.split('#').next().unwrap_or_default().trim()))
            .filter(|(_, line)| !line.is_empty())
    };
    let images = room.images.checked_sub(lines().count());
    let Some((images, bytes)) = images.zip(room.bytes.checked_sub(list.text().len())) else {
        return Err(format!(
            "with {file}, the lists are over the limit of {IMAGES} images or {} MiB; split the bundle",
            (SETTINGS * 4) >> 20
        ));
    };
    *room = Room { images, bytes };
    let request = |(number, line): (usize, &str)| {
        let name = line
            .parse()
            .map_err(|problem| format!("{file}:{number}: {problem}"))?;
        Ok(ImageRequest {
            name,
            from: None,
            only: only.clone(),
            original_layers,
        })
    };
    lines().map(request).collect()
}
