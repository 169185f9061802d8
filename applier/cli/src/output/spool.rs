//! A private place for a file on its way to standard output.

use std::{
    fs::{File, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};
use tempfile::TempDir;

pub struct Spool {
    path: PathBuf,
    _directory: TempDir,
    /// Removes the directory if this process is killed. Without a shell there is none.
    sweeper: Option<Child>,
}

impl Spool {
    pub fn create() -> Result<Self> {
        let directory = tempfile::Builder::new()
            .prefix("kbundle-output-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .context(
                "`-o -` needs a temporary directory; set TMPDIR to one that you can write to",
            )?;
        // Its input ends when this process does. In a group of its own, it outlives Ctrl-C.
        let sweeper = Command::new("/bin/sh")
            .args(["-c", r#"read -r line; rm -rf -- "$0""#])
            .arg(directory.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        Ok(Self {
            path: directory.path().join("file"),
            _directory: directory,
            sweeper: sweeper.ok(),
        })
    }

    /// Where to write the file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens the file, which from then on has no name on the disk.
    pub fn into_file(self) -> Result<File> {
        File::open(&self.path).with_context(|| format!("reading {}", self.path.display()))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if let Some(sweeper) = &mut self.sweeper {
            // Waiting closes its input. Whatever it leaves goes with the `TempDir`.
            let _ = sweeper.wait();
        }
    }
}
