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

/// Fills in `{arch}`, and `{version}` if there is one.
pub fn expand(template: &str, platform: Platform, version: Option<&Version>) -> String {
    let text = template.replace("{arch}", platform.architecture());
    match version {
        Some(version) => text.replace("{version}", &version.to_string()),
        None => text,
    }
}
