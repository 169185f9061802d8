//! The site's registry, from which hosts pull the bundle's images.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{Endpoint, Password, cluster, ssh, values::split_port};
use crate::{Error, Source, schema::shapes};

#[derive(Debug, Clone)]
pub struct Registry {
    pub address: RegistryAddress,
    /// As PEM.
    pub ca: Option<String>,
    pub login: Option<(String, Password)>,
}

/// What `kbundle push` was given: `[http://]host[:port][/prefix]`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct RegistryAddress {
    pub scheme: String,
    /// The host, with its port if one was given.
    pub authority: String,
    pub endpoint: Endpoint,
    /// Empty, or starting with a slash.
    pub prefix: String,
}

impl TryFrom<String> for RegistryAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let expected = "write the registry as `kbundle push` takes it, without credentials: registry.example.com/prefix";
        let (scheme, usual_port, rest) = match text.strip_prefix("http://") {
            Some(rest) => ("http", 80, rest),
            None => ("https", 443, text.trim_start_matches("https://")),
        };
        let rest = rest.trim_end_matches('/');
        let (authority, prefix) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (_, port) = split_port(authority).ok_or(expected)?;
        let host = Endpoint::try_from(authority.to_owned())
            .map_err(|_| expected)?
            .host;
        if !prefix
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
        {
            return Err(expected);
        }
        let endpoint = Endpoint {
            host,
            port: port.unwrap_or(usual_port),
        };
        Ok(Self {
            scheme: scheme.to_owned(),
            authority: authority.to_owned(),
            endpoint,
            prefix: prefix.to_owned(),
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Table {
    /// As given to `kbundle push`.
    #[schemars(with = "String")]
    address: RegistryAddress,
    /// A file.
    #[schemars(with = "Option<String>")]
    ca: Option<Spanned<PathBuf>>,
    username: Option<String>,
    #[schemars(with = "Option<shapes::SecretSource>")]
    password: Option<Spanned<toml::Value>>,
}

impl Table {
    pub fn resolve(self, source: &Source) -> Result<Registry, Error> {
        let login = match (self.username, &self.password) {
            (Some(user), Some(password)) => Some((user, ssh::password(password, source)?)),
            (Some(user), None) => Some((user, Password::Prompt)),
            (None, Some(password)) => {
                return Err(
                    source.error_without_excerpt(password.span(), "a password needs a `username`")
                );
            }
            (None, None) => None,
        };
        let ca = self
            .ca
            .map(|path| cluster::read(&path, source))
            .transpose()?;
        Ok(Registry {
            address: self.address,
            ca,
            login,
        })
    }
}
