//! Running `kbundle apply` in a lab, and reading what it says.

use std::{path::Path, process::Command, thread, time::Duration};

use serde_json::Value;

use crate::{Host, Lab, Output, Run, standard_bundle};

impl Lab {
    /// Writes `NAME.crt` and `NAME.key`, signed by the authority `parent` or by itself.
    pub fn certificate_authority(&self, name: &str, parent: Option<&str>) {
        let parent = parent
            .map(|parent| format!("-CA {parent}.crt -CAkey {parent}.key"))
            .unwrap_or_default();
        let request = format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} {parent} \
             -addext keyUsage=keyCertSign,digitalSignature -keyout {name}.key -out {name}.crt"
        );
        self.command("sh").args(["-c", &request]).run().success();
    }

    /// Applies the standard bundle to the hosts in `hosts.toml`.
    #[track_caller]
    pub fn apply(&self, flags: &[&str]) -> Output {
        let output = self.apply_command(flags).run();
        eprintln!("apply {flags:?} took {:.0?}", output.elapsed);
        output
    }

    /// Runs kbundle with the words of `line` as its arguments.
    #[track_caller]
    pub fn run(&self, line: &str) -> Output {
        let output = self.kbundle(line.split(' '));
        eprintln!("{line} took {:.1?}", output.elapsed);
        output
    }

    /// Like [`Self::run`], and meanwhile starts again any of the hosts that has shut down for a reboot.
    pub fn run_rebooting(&self, hosts: &[Host], line: &str) -> Output {
        thread::scope(|scope| {
            let run = scope.spawn(|| self.run(line));
            while !run.is_finished() {
                hosts.iter().for_each(Host::restart_if_halted);
                thread::sleep(Duration::from_millis(200));
            }
            run.join().unwrap()
        })
    }

    /// Like [`Self::run`], with `bundle` as the last argument.
    #[track_caller]
    pub fn run_with(&self, line: &str, bundle: &Path) -> Output {
        self.run(&format!("{line} {}", bundle.display()))
    }

    pub fn stage_command(&self, bundle: &Path, flags: &[&str]) -> Command {
        let mut command = self.kbundle_command(["stage", "--hosts", "hosts.toml"]);
        command.arg(bundle).args(flags);
        command
    }

    pub fn apply_command(&self, flags: &[&str]) -> Command {
        let mut command = self.kbundle_command(["apply", "--hosts", "hosts.toml"]);
        command.arg(standard_bundle()).args(flags);
        command
    }
}

impl Output {
    /// The lines of `--json` output that are of one kind.
    pub fn json(&self, kind: &str) -> Vec<Value> {
        let lines = self
            .stdout
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).expect("a line of JSON"));
        lines.filter(|line| line["kind"] == kind).collect()
    }

    /// The commands in the remedies of a run with `--json`, which follow their first lines, each with its blocker's first host.
    fn remedies(&self) -> Vec<(String, String)> {
        let commands = |blocker: Value| {
            let host = blocker["hosts"][0].as_str().unwrap_or_default();
            let lines = blocker["remedy"]
                .as_str()
                .unwrap()
                .lines()
                .skip(1)
                .filter(|it| !it.starts_with('('));
            Vec::from_iter(lines.map(|line| {
                let elsewhere = line.strip_prefix("on ").and_then(|it| it.split_once(": "));
                let (host, command) = elsewhere.unwrap_or((host, line));
                (host.to_owned(), command.to_owned())
            }))
        };
        self.json("blocker")
            .into_iter()
            .flat_map(commands)
            .collect()
    }

    /// Runs those commands as they were printed.
    #[track_caller]
    pub fn follow_remedies(&self) {
        let remedies = self.remedies();
        assert!(!remedies.is_empty(), "no remedy has a command: {self}");
        for (host, command) in remedies {
            Host::find(&host).unwrap().sh(&command);
        }
    }

    /// The blockers of a run with `--json`, each as `check: hosts`, sorted.
    pub fn blockers(&self) -> Vec<String> {
        let describe = |blocker: Value| {
            let hosts: Vec<_> = blocker["hosts"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(Value::as_str)
                .collect();
            format!("{}: {}", blocker["name"].as_str().unwrap(), hosts.join(" "))
                .trim_end()
                .to_owned()
        };
        let mut blockers: Vec<_> = self.json("blocker").into_iter().map(describe).collect();
        blockers.sort();
        blockers
    }
}

impl Host {
    /// Runs a program of this machine in the host's network.
    pub fn on_its_loopback(&self, program: impl AsRef<std::ffi::OsStr>, arguments: &str) -> Output {
        let mut command = Command::new("nsenter");
        command
            .arg(crate::network::enter_host(self.ip))
            .arg(program)
            .args(arguments.split(' '));
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", "/nonexistent")
            .run()
    }

    /// A field of a Node, by its JSON path.
    pub fn node_field(&self, node: &str, path: &str) -> String {
        self.kubectl(&format!("get node {node} -o 'jsonpath={{{path}}}'"))
    }

    /// The processes of these programs, which tell whether any has restarted.
    pub fn processes(&self, pattern: &str) -> String {
        self.sh(&format!("pgrep -l '{pattern}'"))
    }

    /// The bootstrap tokens and uploaded certificates in this control plane's cluster.
    pub fn join_credentials(&self) -> String {
        self.kubectl("get secrets --namespace kube-system --output name")
    }
}
