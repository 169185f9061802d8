//! `--mirror FROM=TO`, and addresses of registries.

use std::{fmt, str::FromStr};

use kbundle_bundles::names;

use super::url;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Mirror {
    Files { from: String, to: String },
    Registry { from: String, to: Endpoint },
}

/// A registry: `[http[s]://]HOST[:PORT][/PREFIX]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    origin: String,
    /// Empty, or ending in a slash.
    prefix: String,
}

const NO_CREDENTIALS: &str = "keep credentials out of addresses; `docker login` stores them";

impl FromStr for Mirror {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (from, to) = text.split_once('=').ok_or("expected FROM=TO")?;
        let (from, to) = (
            from.trim_end_matches('/').to_owned(),
            to.trim_end_matches('/'),
        );
        if text.contains(['@', '?']) {
            return Err(NO_CREDENTIALS.to_owned());
        }
        match (is_url(&from), is_url(to)) {
            (true, true) => Ok(Self::Files {
                from,
                to: to.to_owned(),
            }),
            (true, false) => Err("a URL's mirror starts with https:// or http://".to_owned()),
            _ if names::is_registry(&from) => Ok(Self::Registry {
                from,
                to: to.parse()?,
            }),
            _ => Err(
                "FROM is a URL prefix such as https://dl.k8s.io, or a registry such as docker.io"
                    .into(),
            ),
        }
    }
}

fn is_url(text: &str) -> bool {
    text.starts_with("https://") || text.starts_with("http://")
}

/// Applies the longest prefix that ends at a slash. Of equals, the last wins.
pub fn rewrite(mirrors: &[Mirror], url: &str) -> Option<String> {
    let matches = mirrors.iter().filter_map(|mirror| match mirror {
        Mirror::Files { from, to } => {
            let rest = url.strip_prefix(from)?;
            (rest.is_empty() || rest.starts_with('/')).then(|| (from.len(), format!("{to}{rest}")))
        }
        Mirror::Registry { .. } => None,
    });
    matches
        .max_by_key(|(length, _)| *length)
        .map(|(_, url)| url)
}

pub fn for_registry<'a>(mirrors: &'a [Mirror], registry: &str) -> Option<&'a Endpoint> {
    mirrors.iter().rev().find_map(|mirror| match mirror {
        Mirror::Registry { from, to } if from == registry => Some(to),
        _ => None,
    })
}

impl Endpoint {
    pub(crate) fn upstream(registry: &str) -> Self {
        let host = if registry == "docker.io" {
            "registry-1.docker.io"
        } else {
            registry
        };
        Self {
            origin: format!("https://{host}"),
            prefix: String::new(),
        }
    }

    pub(crate) fn origin(&self) -> &str {
        &self.origin
    }

    /// The name here of an upstream repository: its path, without its registry.
    pub(crate) fn name_of(&self, repository: &str) -> String {
        let (_, path) = repository.split_once('/').unwrap_or_default();
        format!("{}{path}", self.prefix)
    }

    pub(crate) fn host(&self) -> &str {
        url::authority(&self.origin)
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(['@', '?']) {
            return Err(NO_CREDENTIALS.to_owned());
        }
        let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
        let (host, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix: String = prefix
            .split_terminator('/')
            .map(|it| format!("{it}/"))
            .collect();
        let is_host = names::is_registry(host) || names::is_registry(&format!("{host}:443"));
        let is_prefix = names::REPOSITORY
            .check(&format!("localhost/{prefix}x"))
            .is_ok();
        match scheme {
            "https" if host == "docker.io" && is_prefix => Ok(Self {
                prefix,
                ..Self::upstream(host)
            }),
            "http" | "https" if is_host && is_prefix => Ok(Self {
                origin: format!("{scheme}://{host}"),
                prefix,
            }),
            _ => Err("expected a registry: [http://]HOST[:PORT][/PREFIX]".to_owned()),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{}/{}", self.host(), self.prefix);
        f.write_str(text.trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_whole_prefix_wins() {
        let mirrors = ["https://a/b=http://y/", "https://a=http://x"].map(|it| it.parse().unwrap());
        assert_eq!(rewrite(&mirrors, "https://a/b/c").unwrap(), "http://y/c");
        assert_eq!(rewrite(&mirrors, "https://a/bc").unwrap(), "http://x/bc");
        assert_eq!(rewrite(&mirrors, "https://a.example/b"), None);
    }

    #[test]
    fn a_registry_keeps_paths_below_its_prefix() {
        let endpoint: Endpoint = "harbor/site/".parse().unwrap();
        assert_eq!(endpoint.origin(), "https://harbor");
        assert_eq!(endpoint.name_of("docker.io/library/a"), "site/library/a");
        for text in ["ftp://a", "a/B", "a/../b", "", "me:secret@a"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
