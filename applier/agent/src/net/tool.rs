//! Finding and running the host's packet-filter and module programs.

use std::{env, path::PathBuf, process::Command};

use anyhow::Result;

use crate::host::command;

/// Not every login or container has these in its `PATH`.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/usr/sbin", "/sbin", "/usr/bin", "/bin"];

#[derive(Debug, Clone)]
pub struct Tool {
    path: PathBuf,
}

impl Tool {
    pub fn find(name: &str) -> Option<Self> {
        let search_path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&search_path)
            .filter(|directory| directory.is_absolute())
            .chain(SYSTEM_DIRECTORIES.map(PathBuf::from))
            .map(|directory| directory.join(name))
            .find(|path| path.is_file())
            .map(|path| Self { path })
    }

    /// Whether both names lead to one program.
    pub fn is(&self, other: &Self) -> bool {
        self.path.canonicalize().ok() == other.path.canonicalize().ok()
    }

    /// Returns standard output. An error ends with what the program said, untranslated.
    pub fn run(&self, arguments: &[&str], input: &str) -> Result<String> {
        let mut command = Command::new(&self.path);
        command.args(arguments).env("LC_ALL", "C");
        let (printed, mut output) = command::capturing(command, input)?;
        output.text = Vec::from_iter(output.text.split_whitespace()).join(" ");
        output.checked(&format!("{} {}", self.path.display(), arguments.join(" ")))?;
        Ok(printed)
    }
}
