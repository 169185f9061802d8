//! What an operator sees at 80 by 24, in a pseudo-terminal, while the simulator upgrades a fleet.

use std::{
    env,
    io::{self, Read, Write},
    process::{self, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use clap::Parser;
use kbundle_engine::{Console, Event};
use kbundle_sim::{Release, Simulation, Size};

use super::progress::Progress;

/// Makes a test the program in the terminal.
const INSIDE: &str = "KBUNDLE_TEST_IN_TERMINAL";

/// Stops time in the second control plane's upgrade, until a line is typed. Then it ends the process.
struct Stalling {
    progress: Progress,
    step: AtomicUsize,
}

impl Console for Stalling {
    fn show(&self, event: Event<'_>) {
        let is_stalled = match &event {
            Event::Running(steps) => {
                let mut own = steps.iter().filter(|it| it.place() == "cp1");
                let step = own.find(|it| it.name == "upgrade-control-plane").unwrap();
                self.step.store(step.id, Ordering::Relaxed);
                false
            }
            Event::Waiting { step, reason } => {
                reason.is_some() && *step == self.step.load(Ordering::Relaxed)
            }
            _ => false,
        };
        self.progress.show(event);
        if is_stalled {
            io::stdin().read_line(&mut String::new()).unwrap();
            self.progress.end();
            process::exit(0);
        }
    }

    fn confirm(&self, question: &str) -> Option<bool> {
        self.progress.confirm(question)
    }

    fn ask_secret(&self, _: &str) -> Option<String> {
        None
    }
}

fn upgrade(hosts: usize) -> ! {
    let mut simulation = Simulation::fleet(Size {
        hosts,
        pods_per_worker: 2,
        images: 0,
    });
    simulation.console = Some(Arc::new(Stalling {
        progress: Progress::new(&crate::Cli::parse_from(["kbundle", "status"]).ui),
        step: AtomicUsize::new(usize::MAX),
    }));
    let outcome = simulation.run(kbundle_sim::Command::Apply(Release::Minor));
    panic!("no step waited: {outcome}");
}

/// The screen at the question, during a long step, and at the end.
fn screens(hosts: usize) -> String {
    if env::var_os(INSIDE).is_some() {
        upgrade(hosts);
    }
    let own = std::thread::current();
    let mut terminal = Command::new("script")
        .args([
            "-qec",
            r#"stty cols 80 rows 24; exec "$PROGRAM" --exact --nocapture "$TEST" >/dev/null"#,
            "/dev/null",
        ])
        .env("PROGRAM", env::current_exe().unwrap())
        .env("TEST", own.name().unwrap())
        .envs([(INSIDE, "1"), ("TERM", "xterm"), ("SHELL", "/bin/sh")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut keys, mut output) = (
        terminal.stdin.take().unwrap(),
        terminal.stdout.take().unwrap(),
    );
    let mut parser = vt100::Parser::new(24.try_into().unwrap(), 80.try_into().unwrap(), 0);
    let mut screen_with = |is_complete: &dyn Fn(&str) -> bool| {
        let mut buffer = [0; 1 << 16];
        loop {
            let rows = parser
                .screen()
                .rows(0, 80)
                .map(|row| row.trim_end().to_owned());
            let screen = Vec::from_iter(rows).join("\n").trim_end().to_owned();
            if is_complete(&screen) {
                return screen;
            }
            let count = output.read(&mut buffer).unwrap();
            assert!(count > 0, "it ended with:\n{screen}");
            parser.process(&buffer[..count]);
        }
    };
    let question = screen_with(&|it| it.ends_with("[y/N]"));
    keys.write_all(b"y\n").unwrap();
    let last_worker = [format!("w{} ", hosts - 4), format!("-{}]", hosts - 4)];
    let running = screen_with(&|it| {
        let last = it.lines().last().unwrap_or_default();
        it.contains("waiting: ")
            && last.ends_with(')')
            && last_worker.iter().any(|it| last.contains(it))
    });
    keys.write_all(b"\n").unwrap();
    let ended = screen_with(&|it| it.ends_with("did not finish"));
    assert!(terminal.wait().unwrap().success());

    let from = |screen: &str, word: &str| {
        let lines = Vec::from_iter(screen.lines());
        let start = lines
            .iter()
            .rposition(|it| it.contains(word))
            .expect(screen);
        lines[start..].join("\n")
    };
    let times = regex_lite::Regex::new(r"\d+:\d\d\b").unwrap();
    let all = [question, from(&running, "elapsed"), from(&ended, "done in")].join("\n----\n");
    times.replace_all(&all, "M:SS").into_owned()
}

#[test]
fn five_hosts() {
    insta::assert_snapshot!(screens(5));
}

#[test]
fn fifty_hosts() {
    insta::assert_snapshot!(screens(50));
}

mod sweep {
    #[test]
    fn a_thousand_hosts() {
        insta::assert_snapshot!(super::screens(1000));
    }
}
