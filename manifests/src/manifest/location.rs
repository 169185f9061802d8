//! Where an artifact comes from, as `from` spells it and the lock records it.

use kbundle_bundles::{Platform, names};
use semver::Version;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Location<'a> {
    Url(&'a str),
    /// `file:PATH`
    File(&'a str),
    /// `oci:PATH` or `docker-archive:PATH`. The files there show which it is.
    Images(&'a str),
}

impl<'a> Location<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let location = match text.split_once(':') {
            Some(("http" | "https", rest)) if rest.contains(['@', '?', '#']) => {
                return Err(
                    "a URL with a user or a query would put credentials in the lock; \
                            keep them in Docker's config.json, or download the file and use `file:`"
                        .to_owned(),
                );
            }
            Some(("http" | "https", rest)) if rest.starts_with("//") => Self::Url(text),
            Some(("file", path)) => Self::File(path),
            Some(("oci" | "oci-archive" | "docker-archive", path)) => Self::Images(path),
            _ => {
                return Err("expected a URL or `file:PATH` for a program, \
                            and `oci:PATH` or `docker-archive:PATH` for an image"
                    .to_owned());
            }
        };
        names::LINE.check(text)?;
        Ok(location)
    }
}

/// A URL, or a path with or without `file:`, as the lock records it.
pub(super) fn url_or_file(text: &str) -> Result<String, String> {
    let source = match text.contains("://") || text.starts_with("file:") {
        true => text.to_owned(),
        false => format!("file:{text}"),
    };
    match Location::parse(&source) {
        Ok(Location::Url(_)) => Ok(source),
        Ok(Location::File(path)) if !path.is_empty() => Ok(source),
        Err(problem) if source.starts_with("http") || source.starts_with("file:") => Err(problem),
        _ => Err("expected a path, or a URL that starts with https:// or http://".to_owned()),
    }
}

/// Fills in `{arch}`, and `{version}` if there is one.
pub fn expand(template: &str, platform: Platform, version: Option<&Version>) -> String {
    let text = template.replace("{arch}", platform.architecture());
    match version {
        Some(version) => text.replace("{version}", &version.to_string()),
        None => text,
    }
}
