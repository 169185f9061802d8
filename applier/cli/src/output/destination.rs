//! Where `-o` sends a file: to a path or, for `-`, to standard output.

use std::{
    fmt::Display,
    fs::{File, Permissions},
    io::{self, IsTerminal, Read},
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use super::{spool::Spool, ui::Ui};
use crate::failure::{Failure, Result};

/// A command writes its file at [`Self::path`], and then calls [`Self::deliver`].
pub enum Destination {
    File(PathBuf),
    /// Nothing is sent until the file is complete.
    Stdout(Spool),
}

/// `./-` names a file.
pub fn is_stdout(output: &Path) -> bool {
    output.as_os_str() == "-"
}

impl Destination {
    /// For a file that is not text. Call it before any work, since it may refuse.
    pub fn of_binary(output: &Path, ui: &Ui) -> Result<Self> {
        let refusal = if !is_stdout(output) {
            return Ok(Self::File(output.to_owned()));
        } else if ui.json {
            "--json and `-o -` both need standard output; leave out --json, or name a file"
        } else if io::stdout().is_terminal() {
            "standard output is a terminal, and this file is not text; redirect it, or name a file"
        } else {
            return Ok(Self::Stdout(Spool::create()?));
        };
        Err(Failure::misuse(anyhow!(refusal)))
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::File(path) => path,
            Self::Stdout(spool) => spool.path(),
        }
    }

    /// What a summary calls it.
    pub fn name(&self) -> String {
        match self {
            Self::File(path) => path.display().to_string(),
            Self::Stdout(_) => "standard output".to_owned(),
        }
    }

    /// Sends the file on if need be, and prints the command's result.
    pub fn deliver(
        self,
        ui: &Ui,
        kind: &str,
        value: &impl Serialize,
        text: impl Display,
    ) -> Result {
        match self {
            Self::File(_) => ui.result(kind, value, text),
            Self::Stdout(spool) => {
                send(spool.into_file()?)?;
                ui.result_on_stderr(text);
                Ok(())
            }
        }
    }
}

/// For a secret that goes to standard output: a shell makes the file there for all to read.
pub fn keep_stdout_private() -> Result {
    let restrict = || {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let metadata = stdout.metadata()?;
        let mode = metadata.permissions().mode();
        // A file that has something in it is not for this secret alone.
        match metadata.is_file() && metadata.len() == 0 && mode & 0o077 != 0 {
            true => stdout.set_permissions(Permissions::from_mode(mode & 0o700)),
            false => Ok(()),
        }
    };
    match restrict() {
        // Whoever owns it, such as a pipeline's runner, has chosen its readers.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        other => Ok(other.context("making the file at standard output private")?),
    }
}

/// Copies a file to standard output. Unlike with [`Ui::write`], a reader that has left is a failure.
pub fn send(mut content: impl Read + Send + 'static) -> Result {
    let copy = move || {
        // `Stdout` itself reports success on a descriptor that is not open for writing.
        let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        io::copy(&mut content, &mut stdout)?;
        match stdout.metadata()?.is_file() {
            true => stdout.sync_all(),
            false => Ok(()),
        }
    };
    Ok(until_interrupted(copy)
        .context("what went to standard output is incomplete, so discard it and run this again")?)
}

/// Once the engine has listened for signals, they no longer end the process, and a reader may stall for ever.
fn until_interrupted(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            done = tokio::task::spawn_blocking(work) => return done?,
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        Err(io::Error::other("interrupted"))
    });
    runtime.shutdown_background();
    result
}
