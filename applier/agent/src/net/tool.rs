//! Finding and running the host's packet-filter and module programs.

use std::{
    env,
    io::Write,
    path::PathBuf,
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, bail};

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
        let command_line = || format!("`{} {}`", self.path.display(), arguments.join(" "));
        let mut child = Command::new(&self.path)
            .args(arguments)
            .env("LC_ALL", "C")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot run {}", command_line()))?;
        let mut stdin = child
            .stdin
            .take()
            .context("the program has no standard input")?;
        let (written, output) = thread::scope(|scope| {
            let output = scope.spawn(|| child.wait_with_output());
            let written = stdin.write_all(input.as_bytes());
            drop(stdin);
            (written, output.join())
        });
        let output = output
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            .with_context(|| format!("cannot wait for {}", command_line()))?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let said: Vec<_> = said.split_whitespace().collect();
            bail!(
                "{} failed ({}): {}",
                command_line(),
                output.status,
                said.join(" ")
            );
        }
        written.with_context(|| format!("cannot write to {}", command_line()))?;
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
