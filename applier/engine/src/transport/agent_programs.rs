//! The agent's program for each platform.

use std::{borrow::Cow, collections::BTreeMap, fs, io::Read, path::Path, sync::OnceLock};

use flate2::{Compression, bufread::GzEncoder};
use kbundle_bundles::{Digest, Platform};
use kbundle_protocol::RELEASE;

use super::denial::Denial;

/// For each platform, its agent or the reason why there is none.
pub struct Agents(BTreeMap<Platform, Result<Program, String>>);

pub struct Program {
    pub digest: Digest,
    pub bytes: Cow<'static, [u8]>,
    /// Made when the first host asks for it.
    gzipped: OnceLock<Vec<u8>>,
}

impl Program {
    fn new(bytes: Cow<'static, [u8]>) -> Self {
        Self {
            digest: Digest::of(&bytes),
            bytes,
            gzipped: OnceLock::new(),
        }
    }

    fn read(path: &Path, platform: Platform) -> Result<Self, String> {
        let name = path.display();
        let bytes = fs::read(path).map_err(|error| format!("{name}: {error}"))?;
        if !is_for(platform, &bytes) {
            return Err(format!("{name} is not a program for it"));
        }
        if !bytes
            .windows(RELEASE.len())
            .any(|it| it == RELEASE.as_bytes())
        {
            return Err(format!("{name} is from another release"));
        }
        Ok(Self::new(bytes.into()))
    }

    pub fn gzipped(&self) -> &[u8] {
        self.gzipped.get_or_init(|| {
            let mut gzipped = Vec::new();
            GzEncoder::new(&*self.bytes, Compression::default())
                .read_to_end(&mut gzipped)
                .expect("it reads and writes memory");
            gzipped
        })
    }
}

fn is_for(platform: Platform, program: &[u8]) -> bool {
    let elf_machine = match platform {
        Platform::Amd64 => [62, 0],
        Platform::Arm64 => [183, 0],
    };
    program.starts_with(b"\x7fELF") && program.get(18..20) == Some(&elf_machine)
}

fn file_name(platform: Platform) -> String {
    format!("kbundle-agent-linux-{}", platform.architecture())
}

impl Agents {
    /// The embedded agent, and for any other platform the file beside the `kbundle` program.
    pub fn find(embedded: &'static [u8], kbundle: &Path) -> Self {
        let find = |platform| match is_for(platform, embedded) {
            true => Ok(Program::new(embedded.into())),
            false => Program::read(&kbundle.with_file_name(file_name(platform)), platform),
        };
        Self(
            [Platform::Amd64, Platform::Arm64]
                .map(|it| (it, find(it)))
                .into(),
        )
    }

    /// The agent for a host whose `uname -m` says `machine`.
    pub(super) fn for_machine(&self, machine: &str) -> Result<(Platform, &Program), Denial> {
        let unsupported = || {
            Denial::refused(
                format!("its processor is {machine}"),
                "use amd64 or arm64 hosts",
            )
        };
        let platform = Platform::from_machine(machine).ok_or_else(unsupported)?;
        let lacking = |reason| {
            let remedy = format!(
                "put {} from this kbundle's release archive beside the kbundle program, and see with `kbundle inspect` that the bundle has {platform} too",
                file_name(platform)
            );
            Denial::refused(
                format!("it is {platform}, and this kbundle has no agent for that ({reason})"),
                remedy,
            )
        };
        Ok((platform, self.0[&platform].as_ref().map_err(lacking)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_an_agent_only_for_its_platform_and_its_release() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |machine: u8, release: &str| {
            let bytes = [&b"\x7fELF"[..], &[0; 14], &[machine, 0], release.as_bytes()].concat();
            fs::write(&file, bytes).unwrap();
            Program::read(file.path(), Platform::Arm64).err()
        };
        assert_eq!(read(183, RELEASE), None);
        assert!(
            read(62, RELEASE)
                .unwrap()
                .ends_with("is not a program for it")
        );
        assert!(
            read(183, "(of kbundle 0.0.1)")
                .unwrap()
                .ends_with("is from another release")
        );
    }
}
