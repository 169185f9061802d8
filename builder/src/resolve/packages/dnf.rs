//! The RPM family: dnf resolves among repositories, ISOs and directories.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Package, Pinned, Platform};
use kbundle_manifests::{Source, manifest::PackageRequest};

use super::{rpm, source::source_of};
use crate::{
    builder::{Builder, concurrently},
    fetch::{
        download::Expected,
        pinned::Reading,
        tools::{BSDTAR, run},
    },
    store::Store,
};

pub fn resolve(
    builder: &Builder,
    manifest: &Source,
    request: &PackageRequest,
    platform: Platform,
) -> Result<Vec<Package>> {
    let machine = match platform {
        Platform::Amd64 => "x86_64",
        Platform::Arm64 => "aarch64",
    };
    let from: Vec<_> = request
        .from
        .iter()
        .map(|source| source.replace("{arch}", machine))
        .collect();
    let scratch = tempfile::tempdir()?;
    // Such a directory holds what hosts lack, and not what that depends on in turn, so nothing can be resolved.
    let loose: Option<Vec<_>> = from
        .iter()
        .map(|source| loose_directory(manifest, source))
        .collect();
    let mut sources = Vec::new();
    match loose {
        None => sources = closure(builder, manifest, request, &from, machine, scratch.path())?,
        Some(directories) => {
            for (source, directory) in from.iter().zip(directories) {
                let is_wanted = |path: &Path| {
                    [machine, "noarch"]
                        .iter()
                        .any(|it| path.to_string_lossy().ends_with(&format!(".{it}.rpm")))
                };
                sources.extend(
                    below(&directory, is_wanted)?
                        .iter()
                        .map(|path| format!("{source}/{}", path.display())),
                );
            }
        }
    }
    let packages = concurrently(&sources, |source| {
        let (name, version) = name_and_version(source)
            .with_context(|| format!("{source} is not named NAME-VERSION-RELEASE.ARCH.rpm"))?;
        let blob = builder.fetch_source(manifest, source, Reading::Bytes, Expected::Nothing)?;
        let epoch = rpm::epoch(builder.stored_file(blob)?)
            .with_context(|| format!("{source} is not a whole RPM"))?;
        Ok(Package {
            name,
            version: if epoch == 0 {
                version
            } else {
                format!("{epoch}:{version}")
            },
            file: Pinned::new(source.clone(), blob),
        })
    })?;
    match &request.keyring {
        Some(keyring) => check_signatures(builder.store, &packages, &manifest.resolve(keyring), scratch.path())?,
        None if from.iter().any(|source| source.starts_with("http")) => builder.observer.warn(&format!(
            "no key vouches for the packages for {}, so they are pinned as found; a `keyring` would",
            request.distribution
        )),
        None => {}
    }
    Ok(packages)
}

fn loose_directory(manifest: &Source, source: &str) -> Option<PathBuf> {
    Some(manifest.resolve(source.strip_prefix("file:")?))
        .filter(|path| !path.join("repodata").exists())
}

/// The paths in a directory, relative to it.
fn below(directory: &Path, is_wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in ignore::WalkBuilder::new(directory)
        .standard_filters(false)
        .follow_links(true)
        .sort_by_file_name(Ord::cmp)
        .build()
    {
        let path = entry?.path().strip_prefix(directory)?.to_owned();
        found.extend(is_wanted(&path).then_some(path));
    }
    Ok(found)
}

fn name_and_version(source: &str) -> Option<(String, String)> {
    let file = percent_encoding::percent_decode_str(source.rsplit(['/', '#']).next()?)
        .decode_utf8()
        .ok()?;
    let (rest, _architecture) = file.strip_suffix(".rpm")?.rsplit_once('.')?;
    let (rest, release) = rest.rsplit_once('-')?;
    let (name, version) = rest.rsplit_once('-')?;
    Some((name.to_owned(), format!("{version}-{release}")))
}

fn closure(
    builder: &Builder,
    manifest: &Source,
    request: &PackageRequest,
    from: &[String],
    machine: &str,
    scratch: &Path,
) -> Result<Vec<String>> {
    let mut places = Vec::new();
    for (number, source) in from.iter().enumerate() {
        places.extend(repositories(
            builder,
            manifest,
            source,
            &scratch.join(number.to_string()),
        )?);
    }
    let repositories = places
        .iter()
        .enumerate()
        .map(|(number, (url, _))| format!("[r{number}]\nname=r{number}\nbaseurl={url}\n"));
    // From 4.19, dnf reads the lists of files only when told to, and packages may require a file.
    let main = "[main]\nreposdir=/dev/null\ninstall_weak_deps=False\nskip_if_unavailable=False\noptional_metadata_types=filelists\n"
        .to_owned();
    fs::write(
        scratch.join("dnf.conf"),
        [main].into_iter().chain(repositories).collect::<String>(),
    )?;
    let dnf = |arguments: &[&str], names: &BTreeSet<String>| {
        let release = request.distribution.rsplit(':').next().unwrap_or_default();
        let mut dnf = Command::new("dnf");
        dnf.arg("--quiet")
            .arg("--config")
            .arg(scratch.join("dnf.conf"))
            .arg("--installroot")
            .arg(scratch.join("root"));
        dnf.args(["--releasever", release, "--forcearch", machine])
            .args(arguments)
            .args(names);
        run(dnf, "dnf and dnf-plugins-core")
    };
    let mut names = request.names.clone();
    loop {
        let download = [
            "download",
            "--resolve",
            "--alldeps",
            "--url",
            "--arch",
            machine,
            "--arch",
            "noarch",
        ];
        let printed = dnf(&download, &names)?;
        let urls = printed.lines().filter(|line| line.ends_with(".rpm"));
        let sources: Vec<_> = urls
            .map(|url| source_of(url, &places))
            .collect::<Result<_>>()?;
        let chosen = Vec::from_iter(sources.iter().filter_map(|it| name_and_version(it)));
        let exact = chosen
            .iter()
            .map(|(name, version)| format!("{name}-{version}"))
            .collect();

        // dnf leaves out `(A if B)` while B is not among them, and a host may have B.
        let required = dnf(&["repoquery", "--requires"], &exact)?;
        let conditional = Vec::from_iter(required.lines().filter_map(conditional_need)).join(",");
        if conditional.is_empty() {
            return Ok(sources);
        }
        let providers = dnf(
            &[
                "repoquery",
                "--queryformat",
                "%{name}\n",
                "--whatprovides",
                &conditional,
            ],
            &BTreeSet::new(),
        )?;
        let is_new = |name: &&str| !names.contains(*name) && chosen.iter().all(|it| it.0 != *name);
        let further = Vec::from_iter(
            providers
                .split_whitespace()
                .filter(is_new)
                .map(str::to_owned),
        );
        if further.is_empty() {
            return Ok(sources);
        }
        names.extend(further);
    }
}

/// The `A` of a requirement such as `(A = 1 if B)`.
fn conditional_need(requirement: &str) -> Option<&str> {
    let (needed, _) = requirement.strip_prefix('(')?.split_once(" if ")?;
    needed.trim_start_matches('(').split(' ').next()
}

/// The URLs that dnf is given for a source, each with what it stands for. Local ones are made at `scratch`.
fn repositories(
    builder: &Builder,
    manifest: &Source,
    source: &str,
    scratch: &Path,
) -> Result<Vec<(String, String)>> {
    let local = |path: &Path| {
        format!("file://{}", path.display())
            .trim_end_matches('/')
            .to_owned()
    };
    if let Some(image) = source.strip_prefix("iso:") {
        fs::create_dir(scratch)?;
        let mut extract = Command::new("bsdtar");
        extract
            .arg("-xf")
            .arg(manifest.resolve(image))
            .arg("-C")
            .arg(scratch)
            .args(["--include", "*repodata/*"]);
        run(extract, BSDTAR).with_context(|| format!("finding the repositories in {image}"))?;
        let indexes = below(scratch, |path| path.ends_with("repodata/repomd.xml"))?;
        let places = indexes.iter().filter_map(|index| index.ancestors().nth(2));
        return Ok(places
            .map(|place| {
                (
                    local(&scratch.join(place)),
                    format!("{source}#{}", place.display()),
                )
            })
            .collect());
    } else if let Some(directory) = loose_directory(manifest, source) {
        fs::create_dir(scratch)?;
        let mut index = Command::new("createrepo_c");
        index
            .args(["--quiet", "--outputdir"])
            .arg(scratch)
            .arg(std::path::absolute(directory)?);
        run(index, "createrepo_c")?;
    } else if let Some(path) = source.strip_prefix("file:") {
        symlink(std::path::absolute(manifest.resolve(path))?, scratch)?;
    } else {
        return Ok(vec![(builder.reachable(source)?, source.to_owned())]);
    }
    Ok(vec![(local(scratch), source.to_owned())])
}

fn check_signatures(
    store: &Store,
    packages: &[Package],
    keyring: &Path,
    scratch: &Path,
) -> Result<()> {
    let rpmkeys = |action: &str, file: &Path| {
        let mut rpmkeys = Command::new("rpmkeys");
        rpmkeys
            .arg("--dbpath")
            .arg(scratch.join("keys"))
            .arg(action)
            .arg(file);
        run(rpmkeys, "rpm")
    };
    rpmkeys("--import", &std::path::absolute(keyring)?)?;
    for Package { file, .. } in packages {
        // An unsigned package passes too, with "digests OK".
        let is_signed = rpmkeys("--checksig", &store.path(file.digest))
            .is_ok_and(|verdict| verdict.contains("signatures OK"));
        ensure!(
            is_signed,
            "no key in {} has signed {}",
            keyring.display(),
            file.source
        );
    }
    Ok(())
}
