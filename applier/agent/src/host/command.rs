//! Runs the host's programs, in a known environment. Those that still run end with the agent.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::File,
    io::{self, PipeReader, Read, Seek, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{Child, ChildStdin, Command, Stdio},
    sync::{
        Mutex, MutexGuard, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use kbundle_protocol::paths;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{MemfdFlags, memfd_create},
    io::{ioctl_fionread, retry_on_intr},
    process::{Pid, Signal, kill_process_group},
};

static CHILDREN: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

fn children() -> MutexGuard<'static, BTreeSet<u32>> {
    CHILDREN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Ends the agent with its children. Every step survives a power cut, so each is safe to stop.
pub fn exit(status: i32) -> ! {
    let children = children();
    for pid in children.iter().filter_map(|&pid| Pid::from_raw(pid as i32)) {
        // It fails only for a child that has just ended.
        kill_process_group(pid, Signal::KILL).ok();
    }
    std::process::exit(status)
}

pub fn find(name: &str) -> Option<PathBuf> {
    let mut candidates = paths::SEARCH_PATH
        .split(':')
        .map(|dir| Path::new(dir).join(name));
    candidates.find(|path| path.is_file())
}

/// The login's proxies, locale and kubeconfig stay out.
pub fn new(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", paths::SEARCH_PATH)
        .env("LC_ALL", "C")
        .env("HOME", "/root");
    command
}

pub struct Output {
    pub success: bool,
    pub text: String,
}

/// Runs a command to its end, with standard output and error interleaved.
pub fn attempt(command: Command) -> Result<Output> {
    fed(command, |_| Ok(()))
}

/// Runs a command that must succeed, and returns what it printed.
pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = new(program);
    command.args(arguments);
    attempt(command)?.checked(&format!("{program} {}", arguments.join(" ")))
}

/// Like [`attempt`], with `feed` writing the standard input.
pub fn fed(
    command: Command,
    feed: impl FnOnce(ChildStdin) -> io::Result<()> + Send,
) -> Result<Output> {
    supervise(command, feed, None, Redirected::default())
}

/// Like [`attempt`], with a file as the standard input.
pub fn reading(file: File, command: Command) -> Result<Output> {
    let redirected = Redirected {
        stdin: Some(file),
        stdout: None,
    };
    supervise(command, |_| Ok(()), None, redirected)
}

/// Like [`attempt`], but after `limit` the command and all that it started are ended.
pub fn within(command: Command, limit: Duration) -> Result<Output> {
    supervise(command, |_| Ok(()), Some(limit), Redirected::default())
}

/// Like [`within`], with the standard output going to a file instead.
pub fn writing_to(file: File, command: Command, limit: Duration) -> Result<Output> {
    let redirected = Redirected {
        stdin: None,
        stdout: Some(file),
    };
    supervise(command, |_| Ok(()), Some(limit), redirected)
}

/// Like [`attempt`], with `input` as the standard input. The standard output is returned apart.
pub fn capturing(command: Command, input: &str) -> Result<(String, Output)> {
    let mut file = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    let redirected = Redirected {
        stdin: None,
        stdout: Some(file.try_clone()?),
    };
    let feed = |mut stdin: ChildStdin| stdin.write_all(input.as_bytes());
    let output = supervise(command, feed, None, redirected)?;
    let mut printed = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut printed)?;
    Ok((String::from_utf8_lossy(&printed).into_owned(), output))
}

#[derive(Default)]
struct Redirected {
    stdin: Option<File>,
    stdout: Option<File>,
}

fn supervise(
    mut command: Command,
    feed: impl FnOnce(ChildStdin) -> io::Result<()> + Send,
    limit: Option<Duration>,
    Redirected { stdin, stdout }: Redirected,
) -> Result<Output> {
    let program = command.get_program().display().to_string();
    let (mut printed, writer) = io::pipe()?;
    command
        .process_group(0)
        .stdin(stdin.map_or(Stdio::piped(), Stdio::from))
        .stdout(stdout.map_or(Stdio::from(writer.try_clone()?), Stdio::from))
        .stderr(writer);
    let mut child = {
        let mut children = children();
        let child = command
            .spawn()
            .with_context(|| format!("starting {program}"))?;
        children.insert(child.id());
        child
    };
    // It holds the pipe's writing end, which would keep the read below from ending.
    drop(command);

    let input = child.stdin.take();
    let mut text = Vec::new();
    let (running, ended) = mpsc::channel::<()>();
    let group = Pid::from_child(&child);
    let (read, feeding, status, was_late) = thread::scope(|scope| {
        let feeder = scope.spawn(|| input.map_or(Ok(()), feed));
        let watchdog = limit.map(|limit| {
            scope.spawn(move || {
                ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout)
                    && kill_process_group(group, Signal::KILL).is_ok()
            })
        });
        let read = read_until_exit(&mut printed, &mut child, &mut text);
        let (feeding, status) = (feeder.join(), child.wait());
        drop(running);
        (
            read,
            feeding,
            status,
            watchdog.is_some_and(|it| it.join().is_ok_and(|fired| fired)),
        )
    });
    if was_late {
        text.extend(b"\nit ran out of time, and was ended");
    } else if let Some(signal) = status.as_ref().ok().and_then(ExitStatusExt::signal) {
        text.extend(format!("\nsignal {signal} ended it").bytes());
    }
    children().remove(&child.id());
    read.with_context(|| format!("reading from {program}"))?;
    // A broken pipe means that the command gave up first, and its output says why.
    if let Ok(Err(error)) = feeding
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        return Err(error).with_context(|| format!("feeding {program}"));
    }
    Ok(Output {
        success: status?.success() && !was_late,
        text: String::from_utf8_lossy(&text).into_owned(),
    })
}

/// A process that the child leaves running may hold the pipe for good, so the pipe's end is not waited for.
fn read_until_exit(pipe: &mut PipeReader, child: &mut Child, text: &mut Vec<u8>) -> io::Result<()> {
    let pause = Timespec {
        tv_sec: 0,
        tv_nsec: 200_000_000,
    };
    loop {
        let is_readable =
            retry_on_intr(|| poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&pause)))? > 0;
        let has_exited = child.try_wait()?.is_some();
        let waiting = ioctl_fionread(&*pipe)?;
        pipe.take(waiting).read_to_end(text)?;
        if has_exited || (is_readable && waiting == 0) {
            return Ok(());
        }
    }
}

impl Output {
    pub fn checked(self, what: &str) -> Result<String> {
        if !self.success {
            bail!("`{what}` failed: {}", self.text.trim());
        }
        Ok(self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_has_its_cause_and_none_of_the_captured_output() {
        let mut script = new("sh");
        script.args(["-c", "cat; echo complaint >&2; kill -9 $$"]);
        let (printed, output) = capturing(script, "input").unwrap();
        assert_eq!(printed, "input");
        assert_eq!(
            output.checked("sh").unwrap_err().to_string(),
            "`sh` failed: complaint\n\nsignal 9 ended it"
        );
    }

    #[test]
    fn a_process_that_a_command_leaves_running_is_not_waited_for() {
        let mut script = new("sh");
        script.args(["-c", "head -c 200000 /dev/zero; sleep 60 & echo $!"]);
        let output = within(script, Duration::from_secs(20)).unwrap();
        let (zeros, left) = output.text.split_at(200_000);
        assert!(output.success && zeros.bytes().all(|it| it == 0));
        let left = Pid::from_raw(left.trim().parse().unwrap()).unwrap();
        rustix::process::kill_process(left, Signal::KILL).unwrap();
    }
}
