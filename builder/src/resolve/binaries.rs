//! Pinning programs.

use std::{
    env,
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
};

use anyhow::{Context, Result};
use kbundle_bundles::{Audience, Binary, Blob, Digest, Platform};
use kbundle_manifests::manifest::{Location, Program, expand};
use semver::Version;
use tempfile::TempPath;

use super::Resolver;
use crate::{
    builder::{Builder, concurrently},
    fetch::{download::Expected, programs},
};

/// One download that the manifest calls for.
pub struct Wanted {
    program: Program,
    version: Version,
    platform: Platform,
    source: String,
    trust: Trust,
}

/// What a new pin rests on.
enum Trust {
    ChecksumFile(String),
    Manifest(Digest),
    FirstUse,
}

impl Resolver<'_> {
    pub(super) fn binaries(&self, kubernetes: &Version) -> Result<Vec<Binary>> {
        let mut entries = Vec::new();
        for &program in self.manifest.programs.keys() {
            let version = self.version_of(program, kubernetes);
            for &platform in &self.manifest.platforms {
                let wanted = self.wanted(program, &version, platform);
                entries.push((self.pin_of(&wanted), wanted));
            }
        }
        let unpinned = entries.iter().filter(|(pin, _)| pin.is_none());
        self.may_pin(unpinned.map(|(_, wanted)| wanted.to_string()))?;
        concurrently(&entries, |(pin, wanted)| {
            match pin {
                Some(pin) => self.check_local_file(pin).map(|()| Binary::clone(pin)),
                None => self.pin_binary(wanted),
            }
            .with_context(|| wanted.to_string())
        })
    }

    /// The manifest's, else the pinned one while it still suits, else the default.
    fn version_of(&self, program: Program, kubernetes: &Version) -> Version {
        if let Some(Some(given)) = self.manifest.programs.get(&program) {
            return given.clone();
        }
        let suits = |version: &Version| match program {
            _ if program.is_kubernetes() || self.moves_program(program) => false,
            Program::Crictl => version.minor == kubernetes.minor,
            _ => *version >= program.minimum(kubernetes.minor),
        };
        let pinned = self
            .old_binaries(program)
            .map(|binary| binary.version.clone())
            .find(suits);
        pinned.unwrap_or_else(|| program.default_version(kubernetes))
    }

    pub(super) fn wanted(&self, program: Program, version: &Version, platform: Platform) -> Wanted {
        // Only a program to be run here is ever wanted for a platform that is not listed.
        let custom = self.manifest.sources.get(&program).filter(|custom| {
            self.manifest.platforms.contains(&platform) || custom.from.contains("{arch}")
        });
        let (source, trust) = match custom {
            Some(custom) => (
                expand(&custom.from, platform, Some(version)),
                custom
                    .digests
                    .get(&platform)
                    .map_or(Trust::FirstUse, |it| Trust::Manifest(*it)),
            ),
            None => {
                let release = programs::release(program, version, platform);
                (release.url, Trust::ChecksumFile(release.checksums))
            }
        };
        Wanted {
            program,
            version: version.clone(),
            platform,
            source,
            trust,
        }
    }

    pub(super) fn old_binaries(&self, program: Program) -> impl Iterator<Item = &Binary> {
        let binaries = self.old.into_iter().flat_map(|old| &old.binaries);
        binaries.filter(move |binary| binary.name == program.name())
    }

    fn pin_of(&self, wanted: &Wanted) -> Option<&Binary> {
        self.old_binaries(wanted.program).find(|pin| {
            !self.moves_program(wanted.program)
                && (&pin.version, pin.platform, &pin.source)
                    == (&wanted.version, wanted.platform, &wanted.source)
                && !matches!(wanted.trust, Trust::Manifest(digest) if digest != pin.digest)
        })
    }

    /// A copy of a program for this machine, which need not be among the bundle's platforms.
    pub(super) fn runnable(
        &self,
        program: Program,
        version: &Version,
        pinned: &[&Binary],
    ) -> Result<TempPath> {
        let native = (Platform::from_machine(env::consts::ARCH)
            .filter(|_| env::consts::OS == "linux"))
        .with_context(|| {
            format!("{program} can't run here; make the lock on Linux, on amd64 or arm64")
        })?;
        let binary = match pinned.iter().find(|binary| binary.platform == native) {
            Some(&binary) => binary.clone(),
            None => self.pin_binary(&self.wanted(program, version, native))?,
        };
        self.builder.fill_binary(&self.manifest.source, &binary)?;
        let file = binary
            .files
            .first()
            .context("the lock lists no file for it")?;
        let store = self.builder.store;
        let copy = store.temporary()?.into_temp_path();
        fs::copy(store.path(file.digest), &copy)?;
        fs::set_permissions(&copy, Permissions::from_mode(0o700))?;
        Ok(copy)
    }

    /// The store would hide that a local file has been replaced.
    fn check_local_file(&self, pin: &Binary) -> Result<()> {
        if let Ok(Location::File(path)) = Location::parse(&pin.source)
            && let Ok(file) = File::open(self.manifest.source.resolve(path))
        {
            Expected::Pinned(pin.blob()).check(Blob::of_reader(file)?, path)?;
        }
        Ok(())
    }

    pub(super) fn pin_binary(&self, wanted: &Wanted) -> Result<Binary> {
        let Wanted {
            program,
            version,
            platform,
            source,
            trust,
        } = wanted;
        let Builder {
            store,
            network,
            observer,
        } = self.builder;
        let expected = match trust {
            Trust::ChecksumFile(url) => {
                let name = source.rsplit('/').next().unwrap_or_default();
                let digest = programs::find_checksum(&network.text(url)?, name);
                if network.is_mirrored(url) {
                    self.note_mirror_only_pin(program.to_string());
                }
                let digest =
                    digest.with_context(|| format!("{url} holds no SHA-256 for {name}"))?;
                Expected::Checksum(digest, "upstream's checksum file")
            }
            Trust::Manifest(digest) => Expected::Checksum(*digest, "the manifest's sha256"),
            Trust::FirstUse => Expected::Nothing,
        };
        let download = self.builder.fetch_url_or_file(
            &self.manifest.source,
            source,
            expected,
            program.name(),
        )?;
        if let (Trust::FirstUse, Ok(Location::Url(_))) = (trust, Location::parse(source)) {
            observer.warn(&format!(
                "nothing vouches for {source}, so it is pinned as found; `sha256` in [sources] would"
            ));
        }
        Ok(Binary {
            name: program.name().to_owned(),
            version: version.clone(),
            platform: *platform,
            only: match program {
                Program::Kubectl | Program::Helm => Audience::control_planes(),
                _ => Audience::default(),
            },
            source: source.clone(),
            size: download.size,
            digest: download.digest,
            files: programs::unpack(store, *program, *platform, download)
                .with_context(|| source.clone())?,
        })
    }
}

impl std::fmt::Display for Wanted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} ({})", self.program, self.version, self.platform)
    }
}
