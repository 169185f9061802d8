//! The RPM family. dnf installs every file that it is given, and chooses only from a repository, so one is made.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kbundle_bundles::{Blob, Digest};

use super::{lacking::Lacking, rpm};
use crate::host::command;

const RELATIONS: [&str; 4] = ["PROVIDE", "REQUIRE", "CONFLICT", "OBSOLETE"];

pub fn install(repository: &Path, packages: &[(PathBuf, Blob)], lacking: &[Lacking]) -> Result<()> {
    let mut entries = Vec::new();
    for (name, blob) in packages {
        let path = repository.join(name);
        let mut trial = command::new("rpm");
        trial
            .args(["--upgrade", "--test", "--nodeps", "--nosignature"])
            .arg(&path);
        // dnf would downgrade a package to meet another's needs.
        if !command::attempt(trial)?
            .text
            .contains("which is newer than")
        {
            entries.push(entry(&path, name, *blob)?);
        }
    }
    let primary = format!(
        r#"<metadata xmlns="http://linux.duke.edu/metadata/common" xmlns:rpm="http://linux.duke.edu/metadata/rpm" packages="{}">{}</metadata>"#,
        entries.len(),
        entries.concat()
    );
    let index = format!(
        r#"<repomd xmlns="http://linux.duke.edu/metadata/repo"><data type="primary"><checksum type="sha256">{}</checksum><location href="repodata/primary.xml"/></data></repomd>"#,
        Digest::of(&primary).hex()
    );
    let place = repository.display();
    // The bundle vouches for them, and a fresh host has imported no key.
    let settings = format!(
        "[kbundle]\nname=kbundle\nbaseurl=file://{place}\ngpgcheck=0\nrepo_gpgcheck=0\nmodule_hotfixes=1\nskip_if_unavailable=0\n"
    );
    fs::create_dir(repository.join("repodata"))?;
    fs::write(repository.join("repodata/primary.xml"), primary)?;
    fs::write(repository.join("repodata/repomd.xml"), index)?;
    fs::write(repository.join("kbundle.repo"), settings)?;
    let mut dnf = command::new("dnf");
    dnf.args([
        "--assumeyes",
        "--quiet",
        "--noplugins",
        "--setopt=install_weak_deps=False",
    ]);
    dnf.args([
        format!("--setopt=reposdir={place}"),
        format!("--setopt=cachedir={place}/cache"),
    ]);
    // Given only a name, dnf may be content with the version that is installed.
    dnf.args(["--repo=kbundle", "install"]).args(
        lacking
            .iter()
            .map(|it| format!("{}-{}", it.name, it.locked)),
    );
    command::attempt(dnf)?.checked("dnf install").map(drop)
}

/// A package as `primary.xml` lists it.
fn entry(path: &Path, name: &Path, blob: Blob) -> Result<String> {
    let mut query =
        "PACKAGE\t%{NAME}\t%{ARCH}\t%{EPOCHNUM}:%{VERSION}-%{RELEASE}\n[FILE\t%{FILENAMES}\t\t\n]"
            .to_owned();
    query.extend(RELATIONS.map(|kind| {
        format!("[{kind}\t%{{{kind}NAME}}\t%{{{kind}FLAGS:depflags}}\t%{{{kind}VERSION}}\n]")
    }));
    let printed = rpm::query_file(path, &query)?;
    let rows: Vec<[String; 4]> = printed
        .lines()
        .filter_map(|line| {
            Vec::from_iter(line.split('\t').map(escaped))
                .try_into()
                .ok()
        })
        .collect();
    let of_kind = |kind: &'static str| rows.iter().filter(move |row| row[0] == kind);
    let [_, package, architecture, release] = of_kind("PACKAGE")
        .next()
        .context("rpm cannot read a package")?;
    let mut xml = format!(
        r#"<package type="rpm"><name>{package}</name><arch>{architecture}</arch><version{}/><checksum type="sha256" pkgid="YES">{}</checksum><size package="{}"/><location href="{}"/><format>"#,
        version(release),
        blob.digest.hex(),
        blob.size,
        name.display()
    );
    for kind in RELATIONS {
        let relations = of_kind(kind)
            .filter(|row| !row[1].starts_with("rpmlib("))
            .map(|[_, name, comparison, release]| {
                let flags = [
                    ("=", "EQ"),
                    ("<", "LT"),
                    (">", "GT"),
                    ("<=", "LE"),
                    (">=", "GE"),
                ]
                .into_iter()
                .find(|(sign, _)| escaped(sign) == comparison.trim());
                let bound = flags
                    .map(|(_, flags)| format!(r#" flags="{flags}"{}"#, version(release)))
                    .unwrap_or_default();
                format!(r#"<rpm:entry name="{name}"{bound}/>"#)
            });
        let tag = kind.to_ascii_lowercase();
        xml += &format!("<rpm:{tag}s>{}</rpm:{tag}s>", relations.collect::<String>());
    }
    xml.extend(of_kind("FILE").map(|row| format!("<file>{}</file>", row[1])));
    Ok(xml + "</format></package>")
}

/// The attributes for `[EPOCH:]VERSION[-RELEASE]`.
fn version(text: &str) -> String {
    match rpm::split(text) {
        [epoch, version, ""] => format!(r#" epoch="{epoch}" ver="{version}""#),
        [epoch, version, release] => format!(r#" epoch="{epoch}" ver="{version}" rel="{release}""#),
    }
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}
