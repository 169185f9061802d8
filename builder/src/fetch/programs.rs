//! Where upstream publishes each program, and which files of a download hosts get.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use anyhow::{Context, Result, bail, ensure};
use kbundle_bundles::{Binary, Blob, Digest, InstalledFile, Platform, names};
use kbundle_manifests::manifest::Program;
use semver::Version;
use serde_json::json;

use super::{
    compression::{Compression, decompressed},
    tar_limits::Fence,
};
use crate::store::Store;

pub const KUBERNETES_RELEASES: &str = "https://dl.k8s.io/release";
/// What one archive may unpack to.
const UNPACKED_LIMIT: u64 = 8 << 30;

pub struct Release {
    pub url: String,
    pub checksums: String,
}

/// The owner and name of a program's repository on GitHub.
pub fn project(program: Program) -> &'static str {
    match program {
        Program::CniPlugins => "containernetworking/plugins",
        Program::Containerd => "containerd/containerd",
        Program::Crictl => "kubernetes-sigs/cri-tools",
        Program::Helm => "helm/helm",
        Program::Kubeadm | Program::Kubectl | Program::Kubelet => "kubernetes/kubernetes",
        Program::Runc => "opencontainers/runc",
    }
}

pub fn release(program: Program, version: &Version, platform: Platform) -> Release {
    let arch = platform.architecture();
    let github = format!(
        "https://github.com/{}/releases/download/v{version}",
        project(program)
    );
    let url = match program {
        Program::CniPlugins => format!("{github}/cni-plugins-linux-{arch}-v{version}.tgz"),
        // The ordinary build needs glibc 2.35, which RHEL 9 lacks.
        Program::Containerd => format!("{github}/containerd-static-{version}-linux-{arch}.tar.gz"),
        Program::Crictl => format!("{github}/crictl-v{version}-linux-{arch}.tar.gz"),
        Program::Helm => format!("https://get.helm.sh/helm-v{version}-linux-{arch}.tar.gz"),
        Program::Runc => format!("{github}/runc.{arch}"),
        _ => format!("{KUBERNETES_RELEASES}/v{version}/bin/linux/{arch}/{program}"),
    };
    let checksums = match program {
        Program::Containerd => format!("{url}.sha256sum"),
        Program::Runc => format!("{github}/runc.sha256sum"),
        _ => format!("{url}.sha256"),
    };
    Release { url, checksums }
}

/// Finds a file's digest in a bare digest or in `sha256sum`'s lines, signed or not.
pub fn find_checksum(text: &str, file_name: &str) -> Option<Digest> {
    let digest = |digits: &str| Digest::from_hex(&digits.to_ascii_lowercase()).ok();
    digest(text.trim()).or_else(|| {
        text.lines().find_map(|line| {
            let (digits, path) = line.trim().split_once([' ', '\t'])?;
            let name = path.rsplit(['/', '*']).next()?.trim();
            digest(digits).filter(|_| name == file_name)
        })
    })
}

/// The files that hosts can't do without.
fn required(program: Program) -> Vec<&'static str> {
    match program {
        Program::CniPlugins => vec!["loopback"],
        Program::Containerd => vec!["containerd", "containerd-shim-runc-v2", "ctr"],
        _ => vec![program.name()],
    }
}

/// Puts the executables of a stored download into the store, and lists them.
pub fn unpack(
    store: &Store,
    program: Program,
    platform: Platform,
    download: Blob,
) -> Result<Vec<InstalledFile>> {
    let start = start_of(store, download)?;
    let is_archive =
        Compression::of(&start) != Compression::None || start.get(257..262) == Some(b"ustar");
    let files = match is_archive {
        true => unpack_archive(store, program, download).context("unpacking it")?,
        false => BTreeMap::from([(program.name().to_owned(), download)]),
    };
    for name in required(program) {
        ensure!(
            files.contains_key(name),
            "it is not an archive with a file named {name}"
        );
    }
    let directory = if program == Program::CniPlugins {
        "cni"
    } else {
        "bin"
    };
    let mut installed = Vec::new();
    for (name, blob) in files {
        let path = format!("{directory}/{name}");
        names::INSTALLED_PATH
            .check(&path)
            .map_err(anyhow::Error::msg)?;
        check_executable(&name, &start_of(store, blob)?, platform)?;
        installed.push(InstalledFile {
            path,
            size: blob.size,
            digest: blob.digest,
        });
    }
    store.mark_verified(fact(program, platform, download, &installed))?;
    Ok(installed)
}

/// Whether [`unpack`] has already found these very files in this download.
pub fn is_known(store: &Store, program: Program, binary: &Binary) -> bool {
    store.is_verified(fact(program, binary.platform, binary.blob(), &binary.files))
}

fn fact(program: Program, platform: Platform, download: Blob, files: &[InstalledFile]) -> Digest {
    Digest::of(json!(["unpacked", program.name(), platform, download, files]).to_string())
}

fn unpack_archive(
    store: &Store,
    program: Program,
    archive: Blob,
) -> Result<BTreeMap<String, Blob>> {
    let plain = decompressed(store.reader(archive.digest)?)?;
    let fence = Fence::default();
    let mut archive = fence.archive(plain.take(UNPACKED_LIMIT));
    let mut files = BTreeMap::new();
    for entry in archive.entries()? {
        let entry = entry?;
        fence.pass(&entry)?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let name = path.rsplit('/').next().unwrap_or_default();
        let is_wanted = match program {
            Program::CniPlugins => {
                entry.header().mode()? & 0o100 != 0 && !matches!(name, "LICENSE" | "README.md")
            }
            _ => required(program).contains(&name),
        };
        if is_wanted && entry.header().entry_type().is_file() {
            let size = entry.size();
            let blob = store.add(entry)?;
            ensure!(blob.size == size, "it ends in the middle of {name}");
            ensure!(
                files.insert(name.to_owned(), blob).is_none(),
                "it holds {name} twice"
            );
        }
    }
    Ok(files)
}

fn start_of(store: &Store, blob: Blob) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    store
        .reader(blob.digest)?
        .take(512)
        .read_to_end(&mut start)?;
    Ok(start)
}

/// Catches a proxy's login page or another platform's build now, rather than across the gap.
fn check_executable(name: &str, start: &[u8], platform: Platform) -> Result<()> {
    let machine: &[u8] = match platform {
        Platform::Amd64 => &[62, 0],
        Platform::Arm64 => &[183, 0],
    };
    match start {
        [b'#', b'!', ..] => Ok(()),
        [0x7f, b'E', b'L', b'F', ..] if start.get(18..20) == Some(machine) => Ok(()),
        [0x7f, b'E', b'L', b'F', ..] => {
            bail!("{name} is built for another platform than {platform}")
        }
        _ => bail!("{name} is not a Linux program; check its source"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksum_files_come_in_three_shapes() {
        let (wanted, other) = (Digest::of("a"), Digest::of("b").hex());
        let hex = wanted.hex();
        for text in [
            format!("{}\n", hex.to_uppercase()),
            format!("{hex} *release/runc.amd64\r\n"),
            format!(
                "-----BEGIN PGP SIGNED MESSAGE-----\n\n{other}  runc.arm64\n{hex}  runc.amd64\n"
            ),
        ] {
            assert_eq!(find_checksum(&text, "runc.amd64"), Some(wanted), "{text}");
        }
        assert_eq!(
            find_checksum(&format!("{hex}  runc.amd64.asc"), "runc.amd64"),
            None
        );
    }
}
