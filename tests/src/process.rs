//! Running programs, and asserting on what they did.

use std::{
    fmt, fs,
    io::{Seek, Write},
    process::{Child, Command, ExitStatus, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use tempfile::NamedTempFile;

/// A hung program fails its test, with its output, well before it would fail CI without any.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Runs a [`Command`] with its output captured.
pub trait Run {
    fn start_with_input(&mut self, input: &[u8]) -> Running;

    fn start(&mut self) -> Running {
        self.start_with_input(b"")
    }

    #[track_caller]
    fn run(&mut self) -> Output {
        self.start().wait()
    }
}

impl Run for Command {
    fn start_with_input(&mut self, input: &[u8]) -> Running {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input).unwrap();
        stdin.rewind().unwrap();
        // Files, unlike pipes, never fill up, and a daemon that inherits one blocks nobody.
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let command = describe(self);
        let started = Instant::now();
        let child = self
            .stdin(if input.is_empty() {
                Stdio::null()
            } else {
                stdin.into()
            })
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("can't start {command}: {error}"));
        Running {
            command,
            child,
            stdout,
            stderr,
            started,
        }
    }
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args());
    words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ")
}

/// A program that has been started. Dropping it kills it.
pub struct Running {
    command: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    started: Instant,
}

impl Running {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Standard output and standard error so far.
    pub fn printed(&self) -> String {
        text(&self.stdout) + &text(&self.stderr)
    }

    /// Sends SIGKILL to the program alone, not to its children.
    pub fn kill(mut self) -> Output {
        self.child.kill().unwrap();
        self.wait()
    }

    #[track_caller]
    pub fn wait(mut self) -> Output {
        while self.is_running() {
            if self.started.elapsed() > TIME_LIMIT {
                panic!(
                    "still running after {TIME_LIMIT:?}: {}\n{}",
                    self.command,
                    self.printed()
                );
            }
            sleep(Duration::from_millis(5));
        }
        Output {
            command: self.command.clone(),
            status: self.child.wait().unwrap(),
            stdout: text(&self.stdout),
            stderr: text(&self.stderr),
            elapsed: self.started.elapsed(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}

/// What a program did. Each assertion shows all of it when it fails, and returns it when it holds.
#[derive(Clone, Debug)]
#[must_use = "assert on it, for example with `success`"]
pub struct Output {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub elapsed: Duration,
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.status.success()
    }

    /// Standard output, then standard error.
    pub fn printed(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    /// Standard output on success, else everything: the form that [`crate::retry`] takes.
    pub fn result(self) -> Result<String, String> {
        if self.succeeded() {
            Ok(self.stdout)
        } else {
            Err(self.to_string())
        }
    }

    #[track_caller]
    pub fn success(&self) -> &Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(
            self.status.code() == Some(code),
            "expected exit status {code}\n{self}"
        );
        self
    }

    /// Asserts that `text` is on standard output or standard error.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(
            self.printed().contains(text),
            "expected {text:?} in the output\n{self}"
        );
        self
    }

    #[track_caller]
    pub fn never_says(&self, text: &str) -> &Self {
        assert!(
            !self.printed().contains(text),
            "did not expect {text:?} in the output\n{self}"
        );
        self
    }

    /// Asserts success, and gives standard output without its final line break.
    #[track_caller]
    pub fn text(&self) -> String {
        self.success().stdout.trim_end_matches('\n').to_owned()
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            command,
            status,
            stdout,
            stderr,
            elapsed,
        } = self;
        write!(f, "$ {command}\n{status}, after {elapsed:.1?}\n")?;
        write!(f, "--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}
