//! An OpenSSH control master that lives no longer than kbundle.

use std::{
    io,
    path::{Path, PathBuf},
    process::Stdio,
    rc::Rc,
    time::Duration,
};

use kbundle_manifests::inventory::{Destination, Ssh};
use tokio::{
    net::UnixListener,
    process::{Child, Command},
    time::{Instant, sleep},
};

use super::{
    askpass,
    denial::{Denial, HostKey},
    passwords::Passwords,
};

/// For a whole login, not counting the time that a person takes to answer.
const LOGIN_TIME: Duration = Duration::from_secs(60);

/// These win over the user's configuration, which may be written for interactive use.
const OPTIONS: [&str; 12] = [
    "ControlMaster=yes",
    "ControlPersist=no",
    "BatchMode=no",
    "NumberOfPasswordPrompts=1",
    "ConnectTimeout=10",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=4",
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "Compression=no",
    "LogLevel=INFO",
];

pub struct Master {
    _process: Child,
    socket: PathBuf,
    _route: Route,
}

impl Master {
    pub fn socket(&self) -> &Path {
        &self.socket
    }
}

#[derive(Clone)]
pub enum Route {
    Direct,
    Through(Rc<Master>),
    /// This is a jump host itself, perhaps behind earlier ones.
    JumpHost(Option<String>),
}

pub struct Login<'a> {
    pub address: &'a Destination,
    pub ssh: &'a Ssh,
    pub route: Route,
    pub ciphers: Option<&'a str>,
    pub socket: PathBuf,
    pub accept_new_keys: bool,
    pub approved_keys: Vec<HostKey>,
    pub passwords: &'a Passwords,
}

fn no_ssh(error: io::Error) -> Denial {
    Denial::refused(
        format!("cannot run ssh: {error}"),
        "install OpenSSH's client on this machine",
    )
}

fn ssh_to(address: &Destination, ssh: &Ssh) -> Command {
    let mut command = Command::new("ssh");
    command
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    if let Some(config) = &ssh.config {
        command.arg("-F").arg(config);
    }
    if let Some(user) = &address.user {
        command.arg("-l").arg(user);
    }
    if let Some(port) = address.port {
        command.arg("-p").arg(port.to_string());
    }
    command
}

/// What ssh's configuration says about a host.
pub struct Settings(String);

impl Settings {
    pub async fn of(address: &Destination, ssh: &Ssh) -> Result<Self, Denial> {
        let output = ssh_to(address, ssh)
            .args(["-G", "--", &address.host])
            .output()
            .await
            .map_err(no_ssh)?;
        if !output.status.success() {
            let cause = String::from_utf8_lossy(&output.stderr);
            return Err(Denial::refused(
                cause.trim(),
                "correct the ssh configuration",
            ));
        }
        Ok(Self(String::from_utf8_lossy(&output.stdout).into_owned()))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
    }

    /// The jump hosts that the inventory or the configuration names, in ProxyJump's form.
    pub fn jump(&self, ssh: &Ssh) -> Option<String> {
        match &ssh.jump {
            Some(jump) => Some(
                jump.user
                    .as_ref()
                    .map_or(jump.to_string(), |user| format!("{user}@{jump}")),
            ),
            None => self.get("proxyjump").map(str::to_owned),
        }
    }
}

/// The ciphers of an ssh without configuration. `-G` only prints settings, and connects to nothing.
pub async fn default_ciphers() -> Option<String> {
    let mut ssh = Command::new("ssh");
    let output = ssh
        .args(["-F", "/dev/null", "-G", "localhost"])
        .stdin(Stdio::null())
        .output()
        .await
        .ok()?;
    Settings(String::from_utf8(output.stdout).ok()?)
        .get("ciphers")
        .map(str::to_owned)
}

/// ssh splits an option's value at spaces and expands `%` in it.
fn path_option(name: &str, path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let escaped = path
        .to_string_lossy()
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('%', "%%");
    format!("{name}=\"{escaped}\"")
}

impl Login<'_> {
    fn command(&self, prompts: &Path, log: std::fs::File) -> io::Result<Command> {
        let checking = if self.accept_new_keys {
            "accept-new"
        } else {
            "ask"
        };
        let mut options = Vec::from(OPTIONS.map(str::to_owned));
        options.extend([
            format!("StrictHostKeyChecking={checking}"),
            "FingerprintHash=sha256".to_owned(),
        ]);
        options.extend(
            self.ssh
                .known_hosts
                .iter()
                .map(|file| path_option("UserKnownHostsFile", file)),
        );
        options.extend(
            self.ssh
                .key
                .iter()
                .map(|key| path_option("IdentityFile", key)),
        );
        options.extend(self.ciphers.map(|ciphers| format!("Ciphers={ciphers}")));
        match &self.route {
            Route::JumpHost(earlier) => {
                options.extend(earlier.iter().map(|hops| format!("ProxyJump={hops}")))
            }
            // An agent full of other keys would use up sshd's few tries.
            _ if self.ssh.key.is_some() => options.push("IdentitiesOnly=yes".to_owned()),
            _ => {}
        }
        if let Route::Through(jump) = &self.route {
            // `ProxyCommand=false` stops ssh from connecting afresh, should the shared master be gone.
            let shared = format!(
                "ssh -F none -S {} -o ProxyCommand=false",
                jump.socket.display()
            );
            options.push(format!("ProxyCommand={shared} -W '[%h]:%p' jump"));
        }

        let mut command = ssh_to(self.address, self.ssh);
        command.args(options.iter().flat_map(|option| ["-o", option]));
        command
            .arg("-S")
            .arg(&self.socket)
            .args(["-N", "-a", "-x", "--", &self.address.host]);
        command.stdout(Stdio::null()).stderr(log);
        command
            .env("SSH_ASKPASS", std::env::current_exe()?)
            .env("SSH_ASKPASS_REQUIRE", "force");
        // Before OpenSSH 8.4, askpass runs only with a display and without a terminal.
        command
            .env(askpass::ASKPASS_VARIABLE, prompts)
            .env("DISPLAY", std::env::var_os("DISPLAY").unwrap_or(":".into()));
        tie_to_this_process(&mut command);
        Ok(command)
    }

    pub async fn run(self) -> Result<Master, Denial> {
        if let Some(key) = self.ssh.key.as_ref().filter(|key| !key.exists()) {
            return Err(Denial::refused(
                format!("the SSH key {} does not exist", key.display()),
                "correct `key` in the inventory",
            ));
        }
        let (prompts, log) = (
            self.socket.with_extension("ask"),
            self.socket.with_extension("log"),
        );
        let listener = UnixListener::bind(&prompts).map_err(no_ssh)?;
        let command = std::fs::File::create(&log).and_then(|log| self.command(&prompts, log));
        let mut process = command
            .and_then(|mut command| command.spawn())
            .map_err(no_ssh)?;
        let mut deadline = Instant::now() + LOGIN_TIME;
        // ssh makes the socket once it has logged in.
        while !self.socket.exists() {
            tokio::select! {
                Ok((stream, _)) = listener.accept() => {
                    askpass::serve(stream, async |prompt| self.answer(prompt).await).await?;
                    deadline = Instant::now() + LOGIN_TIME;
                }
                _ = process.wait() => return Err(explain(&String::from_utf8_lossy(&std::fs::read(&log).unwrap_or_default()))),
                () = sleep(Duration::from_millis(5)) => if Instant::now() > deadline {
                    return Err(Denial::Unreachable("the login timed out".to_owned()));
                }
            }
        }
        Ok(Master {
            _process: process,
            socket: self.socket,
            _route: self.route,
        })
    }

    async fn answer(&self, prompt: &str) -> Result<String, Denial> {
        if let Some(fingerprint) = offered_key(prompt) {
            let key = HostKey {
                host: self.address.to_string(),
                fingerprint,
            };
            return if self.approved_keys.contains(&key) {
                Ok("yes".to_owned())
            } else {
                Err(Denial::UnknownKey(key))
            };
        }
        let lower = prompt.to_lowercase();
        let secret = if lower.contains("(yes/no") {
            return Err(Denial::refused(
                format!("ssh doubts the host's key: {prompt}"),
                CHANGED_KEY,
            ));
        } else if lower.contains("password") && !lower.contains("passphrase") {
            // A jump host's password is often its own, and the hosts behind it must not be sent that.
            let what = match self.route {
                Route::JumpHost(_) => format!("SSH password of the jump host {}", self.address),
                _ => "SSH password".to_owned(),
            };
            self.passwords
                .get(&what, self.ssh.password.as_ref(), NO_LOGIN)
                .await?
        } else {
            let remedy = "load the key into ssh-agent, or run kbundle on a terminal";
            self.passwords
                .get(prompt.trim().trim_end_matches(':'), None, remedy)
                .await?
        };
        Ok(secret.expose().to_owned())
    }
}

/// A session of its own keeps Ctrl-C from cutting the connection before credentials are revoked.
#[allow(unsafe_code)]
pub fn tie_to_this_process(command: &mut Command) {
    let prepare = || {
        rustix::process::setsid()?;
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
        Ok(())
    };
    // SAFETY: between fork and exec, the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}

fn offered_key(prompt: &str) -> Option<String> {
    let (before, after) = prompt.split_once(" key fingerprint is")?;
    let digest = after
        .split_whitespace()
        .find(|word| word.starts_with("SHA256:"))?;
    Some(format!(
        "{} {}",
        before.split_whitespace().next_back()?,
        digest.trim_end_matches('.')
    ))
}

const CHANGED_KEY: &str =
    "if the host was reinstalled, check its new key and remove the old one with `ssh-keygen -R`";
const NO_LOGIN: &str =
    "check `user` and `key` under [ssh], load a key into ssh-agent, or set `password`";

fn explain(log: &str) -> Denial {
    let lines = || log.lines().map(str::trim).filter(|line| !line.is_empty());
    let last = lines().next_back().unwrap_or("ssh ended without a word");
    let line_with = |text: &str| lines().rfind(|line| line.contains(text));
    if log.contains("IDENTIFICATION HAS CHANGED") || log.contains("REVOKED") {
        let place = line_with("Offending")
            .map(|line| format!(" ({line})"))
            .unwrap_or_default();
        Denial::refused(
            format!("its host key is not the known one{place}"),
            CHANGED_KEY,
        )
    } else if log.contains("UNPROTECTED PRIVATE KEY") {
        Denial::refused(
            line_with("too open").unwrap_or(last),
            "run `chmod 600` on the key",
        )
    } else if let Some(line) =
        line_with("Permission denied (").or(line_with("Too many authentication"))
    {
        Denial::refused(line, NO_LOGIN)
    } else if log.contains("Host key verification failed") {
        Denial::refused(last, "add the host's key to the known hosts")
    } else {
        Denial::Unreachable(
            line_with("forwarding")
                .or(line_with("connect to host"))
                .unwrap_or(last)
                .to_owned(),
        )
    }
}

pub fn has_waited(cause: &str) -> bool {
    ["timed out", "No route to host", "Could not resolve"]
        .iter()
        .any(|sign| cause.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprint_is_read_from_old_and_new_prompts() {
        for is in ["is SHA256:a+b/c.", "is: SHA256:a+b/c"] {
            let prompt = format!(
                "The authenticity of host 'a' can't be established.\nED25519 key fingerprint {is}\nAre you sure"
            );
            assert_eq!(offered_key(&prompt).unwrap(), "ED25519 SHA256:a+b/c");
        }
        assert_eq!(offered_key("root@a's password: "), None);
    }
}
