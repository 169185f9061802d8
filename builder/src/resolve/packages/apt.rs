//! Debian and Ubuntu: apt checks the repositories' signatures and resolves, in a directory of its own.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, bail, ensure};
use kbundle_bundles::{Package, Pinned, Platform};
use kbundle_manifests::{Source, manifest::PackageRequest};
use percent_encoding::percent_decode_str;

use super::source::source_of;
use crate::{builder::Builder, fetch::tools::run};

const CODE_NAMES: [(&str, &str); 5] = [
    ("debian:12", "bookworm"),
    ("debian:13", "trixie"),
    ("ubuntu:22.04", "jammy"),
    ("ubuntu:24.04", "noble"),
    ("ubuntu:26.04", "resolute"),
];

pub fn resolve(
    builder: &Builder,
    manifest: &Source,
    request: &PackageRequest,
    platform: Platform,
) -> Result<Vec<Package>> {
    let directory = tempfile::tempdir()?;
    let root = directory.path();
    for below in [
        "etc/apt/apt.conf.d",
        "etc/apt/preferences.d",
        "var/cache/apt/archives/partial",
        "var/lib/apt/lists/partial",
    ] {
        fs::create_dir_all(root.join(below))?;
    }
    let (keyrings, mut list, mut places) = (
        keyrings(manifest, request, root)?,
        String::new(),
        Vec::new(),
    );
    for line in repositories(request, platform)? {
        let (upstream, rest) = line
            .trim()
            .split_once(char::is_whitespace)
            .unwrap_or_default();
        let upstream = upstream.trim_end_matches('/');
        let url = builder.reachable(upstream)?;
        list += &format!("deb [signed-by={keyrings}] {url} {rest}\n");
        places.push((url, upstream.to_owned()));
    }
    fs::write(root.join("etc/apt/sources.list"), list)?;
    // With nothing installed, apt lists every dependency.
    fs::write(root.join("status"), "")?;
    let (place, architecture) = (root.display(), platform.architecture());
    let settings = format!(
        r#"Dir "{place}"; Dir::State::status "{place}/status";
        APT::Architecture "{architecture}"; APT::Architectures {{ "{architecture}"; }};
        APT::Install-Recommends "false"; APT::Sandbox::User "root"; APT::Update::Error-Mode "any";
        APT::Get::Always-Include-Phased-Updates "true"; Acquire::Languages "none"; Acquire::ForceHash "SHA256";
        "#
    );
    fs::write(root.join("apt.conf"), settings)?;
    let apt = |arguments: &[&str], names: &[&String]| {
        let mut apt = Command::new("apt-get");
        apt.env("APT_CONFIG", root.join("apt.conf"))
            .args(["--quiet", "--yes"])
            .args(arguments)
            .args(names);
        run(apt, "apt")
    };
    apt(&["--quiet", "update"], &[]).context("reading the repositories' signed indexes")?;
    let printed = apt(
        &["install", "--print-uris"],
        &Vec::from_iter(&request.names),
    )?;
    let lines = printed.lines().filter(|line| line.starts_with('\''));
    lines
        .map(|line| package(line, &places).with_context(|| format!("apt printed {line:?}")))
        .collect()
}

/// `'URL' NAME_VERSION_ARCHITECTURE.deb SIZE SHA256:DIGITS`
fn package(line: &str, places: &[(String, String)]) -> Result<Package> {
    let [url, file, size, digest] = line.split(' ').collect::<Vec<_>>()[..] else {
        bail!("the index gives no SHA-256");
    };
    let mut parts = file
        .split('_')
        .map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
    Ok(Package {
        name: parts.next().unwrap_or_default(),
        version: parts.next().unwrap_or_default(),
        file: Pinned {
            source: source_of(url.trim_matches('\''), places)?,
            size: size.parse()?,
            digest: digest.to_lowercase().parse()?,
        },
    })
}

fn repositories(request: &PackageRequest, platform: Platform) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for line in &request.from {
        if line != PackageRequest::DEFAULT {
            lines.push(
                line.replace("$(ARCH)", "{arch}")
                    .replace("{arch}", platform.architecture()),
            );
            continue;
        }
        let known = CODE_NAMES
            .iter()
            .find(|(release, _)| *release == request.distribution);
        let (release, name) = known.with_context(|| {
            format!(
                "kbundle knows the repositories of {}; for another release, list them in `from`",
                CODE_NAMES.map(|it| it.0).join(", ")
            )
        })?;
        let (archive, security, components) = match platform {
            _ if release.starts_with("debian") => (
                "http://deb.debian.org/debian",
                "http://deb.debian.org/debian-security",
                "main",
            ),
            Platform::Amd64 => (
                "http://archive.ubuntu.com/ubuntu",
                "http://security.ubuntu.com/ubuntu",
                "main universe",
            ),
            Platform::Arm64 => (
                "http://ports.ubuntu.com/ubuntu-ports",
                "http://ports.ubuntu.com/ubuntu-ports",
                "main universe",
            ),
        };
        let suites = [
            (archive, ""),
            (archive, "-updates"),
            (security, "-security"),
        ];
        lines.extend(suites.map(|(url, suite)| format!("{url} {name}{suite} {components}")));
    }
    Ok(lines)
}

/// Copies, since apt takes no path with a space, and tells a key's form by its name.
fn keyrings(manifest: &Source, request: &PackageRequest, root: &Path) -> Result<String> {
    let id = request.distribution.split(':').next().unwrap_or_default();
    let own = Path::new("/usr/share/keyrings").join(format!("{id}-archive-keyring.gpg"));
    let paths = own
        .exists()
        .then_some(own)
        .into_iter()
        .chain(request.keyring.iter().map(|path| manifest.resolve(path)));
    let mut copies = Vec::new();
    for (place, path) in paths.enumerate() {
        let keys = fs::read(&path).with_context(|| format!("can't read {}", path.display()))?;
        let copy = root.join(format!(
            "keys-{place}.{}",
            if keys.trim_ascii_start().starts_with(b"-----") {
                "asc"
            } else {
                "gpg"
            }
        ));
        fs::write(&copy, keys)?;
        copies.push(copy.display().to_string());
    }
    // Not every release of one distribution has a package with the other's keys.
    ensure!(
        !copies.is_empty(),
        "this machine lacks the keys that sign them: copy /usr/share/keyrings/{id}-archive-keyring.gpg from a host, and name it as `keyring`"
    );
    Ok(copies.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(distribution: &str) -> PackageRequest {
        PackageRequest {
            distribution: distribution.to_owned(),
            format: kbundle_bundles::PackageFormat::Deb,
            names: ["socat".to_owned()].into(),
            only: Default::default(),
            from: vec![PackageRequest::DEFAULT.to_owned()],
            keyring: None,
        }
    }

    #[test]
    fn a_release_whose_index_has_expired_has_no_default_repositories() {
        let error = repositories(&request("debian:11"), Platform::Amd64).unwrap_err();
        assert!(error.to_string().contains("list them in `from`"), "{error}");
    }

    #[test]
    fn missing_keys_are_to_be_copied_from_a_host() {
        let manifest = Source::from_bytes(Path::new("kbundle.toml"), b"").unwrap();
        let error = keyrings(&manifest, &request("other:1"), Path::new("/")).unwrap_err();
        let remedy = "copy /usr/share/keyrings/other-archive-keyring.gpg from a host";
        assert!(error.to_string().contains(remedy), "{error}");
    }
}
