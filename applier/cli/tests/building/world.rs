//! A directory, a store and an upstream of a test's own, and the command run among them.

use std::{
    env, fs,
    path::PathBuf,
    process::{Command, Output},
};

use kbundle_bundles::{Bundle, Digest, Image, Lock};
use kbundle_manifests::{Source, parse_lock};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    server::Server,
    upstream::{BOTH, Flavour},
};

pub const KBUNDLE: &str = env!("CARGO_BIN_EXE_kbundle");

pub struct World {
    directory: TempDir,
    pub server: Server,
}

impl World {
    /// Kubernetes 1.34.3, and a manifest that adds `example.com/web:1`.
    pub fn new() -> Self {
        let server = Server::start();
        server.kubernetes("1.34.3");
        server.containerd("2.3.4");
        server.tools("1.34");
        server.image("web:1", "web", &BOTH, Flavour::Oci);
        Self::with(server)
    }

    pub fn with(server: Server) -> Self {
        let world = Self {
            directory: TempDir::new().unwrap(),
            server,
        };
        fs::create_dir_all(world.path("home/tmp")).unwrap();
        world.manifest(r#"images = ["example.com/web:1"]"#, "");
        world
    }

    /// `top` goes before the first table, and `tables` after `[kubernetes]`.
    pub fn manifest(&self, top: &str, tables: &str) {
        let text = format!(
            "name = \"edge\"\nversion = \"1\"\n{top}\n[kubernetes]\nversion = \"1.34\"\n{tables}\n"
        );
        self.write("kbundle.toml", text);
    }

    /// An inventory with one host and `tables`, and an `ssh` that runs `script` and fails to connect.
    pub fn unreachable_host(&self, tables: &str, script: &str) {
        let host = "[[host]]\naddress = '192.0.2.1'\nrole = 'control-plane'";
        self.write("hosts.toml", format!("{host}\n{tables}"));
        self.write("ssh.txt", format!("#!/bin/sh\n{script}\nexit 255\n"));
        // A program that this process wrote could still be open in another test's child.
        self.sh("install -D ssh.txt bin/ssh").ok();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn digest(&self, name: &str) -> Digest {
        Digest::of(self.read(name))
    }

    #[track_caller]
    pub fn edit(&self, name: &str, from: &str, to: &str) {
        let text = String::from_utf8(self.read(name)).unwrap();
        assert!(text.contains(from), "{name} lacks {from}");
        self.write(name, text.replace(from, to));
    }

    pub fn flip(&self, name: &str, at: impl Fn(usize) -> usize) {
        let mut bytes = self.read(name);
        let at = at(bytes.len());
        bytes[at] ^= 1;
        self.write(name, bytes);
    }

    pub fn lock(&self) -> Lock {
        parse_lock(&Source::read(&self.path("kbundle.lock")).unwrap()).unwrap()
    }

    #[track_caller]
    pub fn image(&self, name: &str) -> Image {
        self.lock()
            .images
            .into_iter()
            .find(|image| image.name() == name)
            .unwrap()
    }

    pub fn bundle(&self, name: &str) -> Bundle {
        Bundle::open(&self.path(name)).unwrap()
    }

    pub fn empty_store(&self) {
        fs::remove_dir_all(self.path("cache")).unwrap();
    }

    /// A program with nothing of the caller's environment, and every upstream mirrored.
    pub fn program(&self, program: &str) -> Command {
        let url = self.server.url();
        let files = [
            ("dl.k8s.io", "k8s"),
            ("github.com", "github"),
            ("example.com", "files"),
            ("raw.githubusercontent.com", "raw"),
        ]
        .map(|(host, directory)| format!("https://{host}={url}/{directory}"));
        let registries = ["registry.k8s.io", "docker.io", "example.com", "ghcr.io"]
            .map(|name| format!("{name}={url}"));
        let mut command = Command::new(program);
        command.current_dir(&self.directory).env_clear();
        command.env(
            "PATH",
            format!(
                "{}:{}",
                self.path("bin").display(),
                env::var("PATH").unwrap()
            ),
        );
        command
            .env("HOME", self.path("home"))
            .env("TMPDIR", self.path("home/tmp"))
            .env("XDG_CACHE_HOME", self.path("cache"));
        command.env(
            "KBUNDLE_MIRROR",
            [&files[..], &registries].concat().join(","),
        );
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(KBUNDLE);
        command.args(arguments.split(' '));
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        self.command(arguments).ran()
    }

    /// Runs a shell script, in which `kbundle` is the one under test.
    pub fn sh(&self, script: &str) -> Ran {
        let script = format!("kbundle() {{ \"$0\" \"$@\"; }}; {script}");
        self.program("sh").args(["-ec", &script, KBUNDLE]).ran()
    }
}

pub trait Run {
    fn ran(&mut self) -> Ran;
}

impl Run for Command {
    fn ran(&mut self) -> Ran {
        self.output().unwrap().into()
    }
}

#[must_use]
pub struct Ran {
    status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(
        Output {
            status,
            stdout,
            stderr,
        }: Output,
    ) -> Self {
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self {
            status: status.code(),
            stdout,
            stderr,
        }
    }
}

impl Ran {
    #[track_caller]
    fn check(&self, holds: bool, expected: &str) -> &Self {
        let Self {
            status,
            stdout,
            stderr,
        } = self;
        assert!(
            holds,
            "expected {expected}\nstatus {status:?}\n{stdout}{stderr}"
        );
        self
    }

    #[track_caller]
    pub fn ok(&self) -> &Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(&self, status: i32) -> &Self {
        self.check(self.status == Some(status), &format!("status {status}"))
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        self.check(
            self.stdout.contains(text) || self.stderr.contains(text),
            text,
        )
    }

    #[track_caller]
    pub fn never_says(&self, text: &str) -> &Self {
        self.check(
            !self.stdout.contains(text) && !self.stderr.contains(text),
            &format!("no {text}"),
        )
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
