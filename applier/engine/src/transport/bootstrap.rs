//! Turns a login shell into a running agent.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use kbundle_bundles::Platform;
use kbundle_manifests::inventory::Password;
use kbundle_protocol::{
    frame::{End, Keys, Offer, PublicKey},
    paths,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt},
    sync::Semaphore,
    time::timeout,
};

use super::{
    agent::{Agent, Streams},
    agent_programs::{Agents, Program},
    denial::Denial,
    passwords::Passwords,
};
use crate::random::random_hex;

const SCRIPT: &str = include_str!("launch.sh");
/// For each stage, the agent's transfer among them.
const TIME_LIMIT: Duration = Duration::from_secs(120);
/// It follows the marker, which alone also stands in the command that a refusal quotes.
const PROMPT: &str = "-password";
const MAX_NOISE: usize = 1 << 20;
const NO_SUDO: &str = "log in as root, or give this user sudo without `requiretty` and set `sudo-password` under [ssh]";

pub struct Launch<'a> {
    pub agents: &'a Agents,
    pub passwords: &'a Passwords,
    /// Turns for sending the agent, so that on a slow link each host gets it within the time limit.
    pub uploads: &'a Semaphore,
    pub sudo_password: Option<&'a Password>,
    pub store: PathBuf,
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The key to answer the agent's with, and the connection's keys.
fn agree(agents_key: &str) -> anyhow::Result<(PublicKey, Keys)> {
    let (agents_key, offer) = (hex::FromHex::from_hex(agents_key)?, Offer::new()?);
    Ok((offer.public, offer.agree(End::Operator, &agents_key)?))
}

impl Launch<'_> {
    pub async fn start(
        &self,
        streams: Streams,
    ) -> Result<(Agent, Platform, Option<IpAddr>), Denial> {
        let marker = format!("kbundle-{}", random_hex(8));
        let arguments = [
            SCRIPT,
            "kbundle",
            &marker,
            &self.store.to_string_lossy(),
            paths::AGENTS,
            paths::SEARCH_PATH,
        ];
        let as_root = format!("/bin/sh -c {}", arguments.map(quote).join(" "));
        let mut shell = Shell {
            streams,
            marker: marker.clone(),
            line: Vec::new(),
            errors: Vec::new(),
        };
        shell
            .send(format!(
                "{{ PATH={}:$PATH; export PATH LC_ALL=C; printf '\\n%s login %s\\n' {marker} \"$SSH_CONNECTION\"; \
                 if [ \"$(id -u)\" = 0 ]; then exec {as_root}; else exec sudo -S -p {marker}{PROMPT} -- {as_root}; fi; }}\n",
                paths::SEARCH_PATH
            ))
            .await?;

        let (mut arrival, mut sudo_asked) = (None, false);
        let mut chosen: Option<(Platform, &Program)> = None;
        let (mut upload, mut _turn): (&[u8], _) = (&[], None);
        loop {
            let said = timeout(TIME_LIMIT, shell.next()).await;
            let said =
                said.map_err(|_| Denial::Unreachable("starting the agent timed out".to_owned()))?;
            let words: Vec<_> = said
                .iter()
                .flat_map(|said| said.split_whitespace())
                .collect();
            match (&words[..], chosen) {
                (["login", connection @ ..], _) => {
                    arrival = connection.get(2).and_then(|ip| ip.parse().ok())
                }
                (["sudo"], _) if sudo_asked => {
                    return Err(Denial::refused("sudo did not accept the password", NO_SUDO));
                }
                (["sudo"], _) => {
                    sudo_asked = true;
                    let password = self
                        .passwords
                        .get("sudo password", self.sudo_password, NO_SUDO)
                        .await?;
                    shell.send(format!("{}\n", password.expose())).await?;
                }
                (["machine", machine], _) => {
                    let (platform, program) = self.agents.for_machine(machine)?;
                    shell
                        .send(format!(
                            "{} {}\n",
                            program.digest.hex(),
                            program.bytes.len()
                        ))
                        .await?;
                    chosen = Some((platform, program));
                }
                (["send", form], Some((_, program))) => {
                    _turn = self.uploads.acquire().await.ok();
                    upload = if *form == "gzip" {
                        program.gzipped()
                    } else {
                        &program.bytes
                    };
                    shell.send(format!("{}\n", upload.len())).await?;
                }
                (["go"], Some(_)) => shell.send(upload).await?,
                (["ready", key], Some((platform, _))) => {
                    let (public, keys) = agree(key).map_err(|error| {
                        Denial::Unreachable(format!("agreeing on a key with the agent: {error:#}"))
                    })?;
                    shell.send(public).await?;
                    return Ok((Agent::new(shell.streams, keys), platform, arrival));
                }
                (_, None) => {
                    return Err(Denial::refused(
                        format!("cannot run a shell as root: {}", shell.last_errors()),
                        NO_SUDO,
                    ));
                }
                (_, Some(_)) => {
                    let remedy = format!(
                        "allow root to run programs from {}; under fapolicyd, run there:\n\
                         echo 'allow perm=any uid=0 : dir=/opt/' >>/etc/fapolicyd/rules.d/80-kbundle.rules\n\
                         systemctl restart fapolicyd",
                        paths::PROGRAMS
                    );
                    return Err(Denial::refused(
                        format!("kbundle's agent cannot run there: {}", shell.last_errors()),
                        remedy,
                    ));
                }
            }
        }
    }
}

struct Shell {
    streams: Streams,
    marker: String,
    line: Vec<u8>,
    errors: Vec<u8>,
}

impl Shell {
    async fn send(&mut self, bytes: impl AsRef<[u8]>) -> Result<(), Denial> {
        match timeout(TIME_LIMIT, self.streams.input.write_all(bytes.as_ref())).await {
            // When the shell has ended, the next read finds out and has its last words.
            Ok(_) => Ok(()),
            Err(_) => Err(Denial::Unreachable(
                "sending the agent timed out".to_owned(),
            )),
        }
    }

    /// What follows the next marker, or `sudo` for its prompt. `None` when the shell has ended.
    async fn next(&mut self) -> Option<String> {
        let (mut output_open, mut errors_open) = (true, true);
        while (output_open || errors_open) && self.line.len() + self.errors.len() < MAX_NOISE {
            tokio::select! {
                            biased;
                            read = self.streams.output.read_until(b'\n', &mut self.line), if output_open => {
                                output_open = read.is_ok_and(|count| count > 0);
                                let line = std::mem::take(&mut self.line);
                                if let Some(said) = String::from_utf8_lossy(&line).strip_prefix(&self.marker) {
                                    return Some(said.to_owned());
                                }
                            }
                            read = self.streams.errors.read_buf(&mut self.errors), if errors_open => {
                                errors_open = read.is_ok_and(|count| count > 0);
                                // sudo-rs puts words of its own around the prompt.
            if String::from_utf8_lossy(&self.errors).contains(&format!("{}{PROMPT}", self.marker)) {
                                    self.errors.clear();
                                    return Some("sudo".to_owned());
                                }
                            }
                        }
        }
        None
    }

    fn last_errors(&self) -> String {
        let text = String::from_utf8_lossy(&self.errors);
        let lines: Vec<_> = text
            .lines()
            .filter(|line| !line.trim().is_empty())
            .collect();
        match lines[lines.len().saturating_sub(3)..].join("; ") {
            words if words.is_empty() => "it ended without a word".to_owned(),
            words => words,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{empty, sink};

    use super::*;

    #[tokio::test]
    async fn the_prompts_of_sudo_and_sudo_rs_are_answered_and_a_refusal_is_not() {
        for (errors, expected) in [
            ("We trust you\nM-password", Some("sudo")),
            ("[sudo: M-password] Password: ", Some("sudo")),
            ("Sorry, ops may not execute '/bin/sh -c x kbundle M", None),
        ] {
            let mut shell = Shell {
                streams: Streams::new(Some(sink()), Some(empty()), Some(errors.as_bytes()))
                    .unwrap(),
                marker: "M".to_owned(),
                line: Vec::new(),
                errors: Vec::new(),
            };
            assert_eq!(shell.next().await.as_deref(), expected, "{errors}");
        }
    }
}
