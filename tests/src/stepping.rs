//! Freezes a run of kbundle the moment one of its steps starts, so that a fault lands inside that step.
#![allow(
    unsafe_code,
    reason = "std cannot signal by ID or raise a thread's priority"
)]

use std::{
    cell::RefCell,
    io::{BufRead, BufReader, Read, Seek},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread::{self, JoinHandle},
    time::Duration,
};

use serde_json::Value;

use crate::wait_until;

pub struct Stepped {
    child: Child,
    stderr: std::fs::File,
    /// A channel, because a reader that waited for a lock would freeze the run late.
    arriving: Receiver<Value>,
    events: RefCell<Vec<Value>>,
    reader: JoinHandle<()>,
}

fn signal(pid: u32, signal: i32) {
    // SAFETY: no memory is involved, and the process is this one's child, not yet waited for.
    unsafe { libc::kill(pid.cast_signed(), signal) };
}

impl Stepped {
    /// `command` must have `--json`. It is frozen whenever a step named in `stops` starts.
    pub fn start(mut command: Command, stops: Vec<&'static str>) -> Self {
        let stderr = tempfile::tempfile().unwrap();
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(stderr.try_clone().unwrap());
        let mut child = command.spawn().unwrap();
        let (pid, stdout) = (child.id(), child.stdout.take().unwrap());
        let (sender, arriving) = mpsc::channel();
        let reader = thread::spawn(move || {
            // SAFETY: integers only. On Linux this changes the calling thread alone.
            unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
            for line in BufReader::new(stdout).lines().map_while(Result::ok) {
                // A killed run may end mid-line.
                let Ok(event) = serde_json::from_str::<Value>(&line) else {
                    break;
                };
                if event["state"] == "started" && stops.iter().any(|stop| event["name"] == *stop) {
                    signal(pid, libc::SIGSTOP);
                }
                if sender.send(event).is_err() {
                    break;
                }
            }
        });
        Self {
            child,
            stderr,
            arriving,
            events: RefCell::default(),
            reader,
        }
    }

    /// The steps that have started, in order, each with whether it has ended.
    pub fn steps(&self) -> Vec<(Value, bool)> {
        let mut events = self.events.borrow_mut();
        events.extend(self.arriving.try_iter());
        let has_ended = |step: &Value| {
            events
                .iter()
                .any(|event| event["id"] == step["id"] && event["state"] != "started")
        };
        events
            .iter()
            .filter(|event| event["state"] == "started")
            .map(|step| (step.clone(), has_ended(step)))
            .collect()
    }

    pub fn is_in(&self, name: &str) -> bool {
        self.steps()
            .iter()
            .any(|(it, ended)| it["name"] == name && !ended)
    }

    /// Some steps last only a moment. A run that hangs ends by its own time limits.
    pub fn await_step(&mut self, name: &str) {
        while !self.is_in(name) {
            assert!(
                !self.has_ended(),
                "it ended before {name}: {:?}",
                self.wait()
            );
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn has_failed(&self, step: &Value) -> bool {
        let mut events = self.events.borrow_mut();
        events.extend(self.arriving.try_iter());
        events
            .iter()
            .any(|event| event["id"] == step["id"] && event["state"] == "failed")
    }

    pub fn has_ended(&self) -> bool {
        self.reader.is_finished()
    }

    /// Returns once all that it printed before has been read.
    pub fn freeze(&self) {
        self.signal(libc::SIGSTOP);
        thread::sleep(Duration::from_millis(50));
    }

    pub fn thaw(&self) {
        self.signal(libc::SIGCONT);
    }

    pub fn signal(&self, number: i32) {
        signal(self.child.id(), number);
    }

    /// Its exit status, if no signal ended it, and its standard error.
    pub fn wait(&mut self) -> (Option<i32>, String) {
        wait_until("kbundle to end", 600, || {
            self.thaw();
            self.has_ended()
        });
        let (status, mut text) = (self.child.wait().unwrap(), String::new());
        self.stderr.rewind().unwrap();
        self.stderr.read_to_string(&mut text).unwrap();
        (status.code(), text)
    }
}

impl Drop for Stepped {
    fn drop(&mut self) {
        // It has usually ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Kills the run `seconds` into a step of this name.
pub fn kill_during(command: Command, step: &str, seconds: f64) {
    let mut run = Stepped::start(command, Vec::new());
    run.await_step(step);
    thread::sleep(std::time::Duration::from_secs_f64(seconds));
    run.freeze();
    assert!(run.is_in(step), "{step} was over before the kill");
    run.signal(libc::SIGKILL);
    assert_eq!(run.wait().0, None);
}

impl crate::Lab {
    /// Runs `line`, kills it in `step`, and runs it again.
    pub fn run_twice(&self, line: &str, step: &str, seconds: f64) -> crate::Output {
        kill_during(
            self.kbundle_command(line.split(' ').chain(["--json"])),
            step,
            seconds,
        );
        crate::retry("a dry run gives a plan", 60, || {
            self.kbundle(line.split(' ').chain(["--dry-run"])).result()
        });
        self.run(line)
    }
}
