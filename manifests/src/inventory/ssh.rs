//! How to log in to a host.

use std::{fmt, net::IpAddr, num::NonZeroU16, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::values::split_port;
use crate::{Error, Source, schema::shapes};

/// What is unset here is left to OpenSSH and its configuration.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Ssh {
    pub key: Option<PathBuf>,
    pub known_hosts: Option<PathBuf>,
    /// Read in place of `~/.ssh/config`.
    pub config: Option<PathBuf>,
    pub jump: Option<Destination>,
    pub password: Option<Password>,
    pub sudo_password: Option<Password>,
}

/// Where a password comes from. It never stands in the inventory.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Password {
    Prompt,
    Env(String),
    File(PathBuf),
}

/// `[user@]host[:port]`, holding nothing that ssh or a shell would read as more than a name.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Destination {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
}

fn is_plain(text: &str, others: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct User(String);

impl TryFrom<String> for User {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let valid = is_plain(&text, "-_.@\\$");
        if valid {
            Ok(Self(text))
        } else if text.contains(':') {
            Err(
                "a password does not belong with the user's name: see `password` under [ssh]"
                    .to_owned(),
            )
        } else {
            Err(format!("{text:?} is not a user's name"))
        }
    }
}

impl TryFrom<String> for Destination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (user, place) = match text.trim().rsplit_once('@') {
            Some((user, place)) => (Some(User::try_from(user.to_owned())?.0), place),
            None => (None, text.trim()),
        };
        let is_host =
            |host: &str| match host.chars().all(|c| c.is_ascii_digit() || ".-".contains(c))
                || host.contains(':')
            {
                true => host.parse::<IpAddr>().is_ok(),
                false => is_plain(host, "-_."),
            };
        match split_port(place) {
            Some((host, port)) if is_host(host) => Ok(Self {
                user,
                host: host.to_owned(),
                port,
            }),
            _ => Err(format!(
                "{text:?} is not an IP address, a DNS name or an ssh alias, with an optional :port; a range looks like 10.0.0.[2-9]"
            )),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            None | Some(22) => write!(f, "{}", self.host),
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
        }
    }
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Table {
    /// Anyone but root needs sudo.
    #[schemars(with = "Option<String>")]
    user: Option<User>,
    port: Option<NonZeroU16>,
    key: Option<PathBuf>,
    known_hosts: Option<PathBuf>,
    /// Read in place of `~/.ssh/config`.
    config: Option<PathBuf>,
    /// `[user@]host[:port]`.
    #[schemars(with = "Option<String>")]
    jump: Option<Destination>,
    #[schemars(with = "Option<shapes::SecretSource>")]
    password: Option<Spanned<toml::Value>>,
    #[schemars(with = "Option<shapes::SecretSource>")]
    sudo_password: Option<Spanned<toml::Value>>,
}

impl Table {
    pub fn over(self, below: &Self) -> Self {
        let below = below.clone();
        Self {
            user: self.user.or(below.user),
            port: self.port.or(below.port),
            key: self.key.or(below.key),
            known_hosts: self.known_hosts.or(below.known_hosts),
            config: self.config.or(below.config),
            jump: self.jump.or(below.jump),
            password: self.password.or(below.password),
            sudo_password: self.sudo_password.or(below.sudo_password),
        }
    }

    /// A user or port written in the address wins.
    pub fn complete(&self, address: Destination) -> Destination {
        Destination {
            user: address.user.or(self.user.clone().map(|user| user.0)),
            port: address.port.or(self.port.map(u16::from)),
            host: address.host,
        }
    }

    pub fn resolve(&self, source: &Source) -> Result<Ssh, Error> {
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| source.resolve(path));
        let password = |value: &Option<_>| {
            value
                .as_ref()
                .map(|value| password(value, source))
                .transpose()
        };
        Ok(Ssh {
            key: path(&self.key),
            known_hosts: path(&self.known_hosts),
            config: path(&self.config),
            jump: self.jump.clone(),
            password: password(&self.password)?,
            sudo_password: password(&self.sudo_password)?,
        })
    }
}

pub(super) fn password(value: &Spanned<toml::Value>, source: &Source) -> Result<Password, Error> {
    let only = |key| {
        value
            .get_ref()
            .as_table()
            .filter(|table| table.len() == 1)?
            .get(key)?
            .as_str()
    };
    match (value.get_ref().as_str(), only("env"), only("file")) {
        (Some("prompt"), ..) => Ok(Password::Prompt),
        (_, Some(variable), _) => Ok(Password::Env(variable.to_owned())),
        (.., Some(file)) => Ok(Password::File(source.resolve(file))),
        _ => Err(source.error_without_excerpt(
            value.span(),
            r#"a password does not belong in this file: write "prompt", { env = "VARIABLE" } or { file = "PATH" }"#,
        )),
    }
}
