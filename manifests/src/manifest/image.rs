//! Images as people name them.

use std::{fmt, str::FromStr};

use kbundle_bundles::{Audience, Digest, names};

/// An image's name, normalised as the CRI does: `busybox` is `docker.io/library/busybox:latest`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageName {
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<Digest>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImageRequest {
    pub name: ImageName,
    /// A [`super::Location`] other than its registry, with `{arch}` still to expand.
    pub from: Option<String>,
    pub only: Audience,
    pub original_layers: bool,
}

impl ImageName {
    /// What tells it from the other images of a lock: its tag, or without one its digest.
    pub fn identity(&self) -> Self {
        Self {
            digest: self.digest.filter(|_| self.tag.is_none()),
            ..self.clone()
        }
    }

    /// Whether a lock could hold only one of the two.
    pub fn collides_with(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl FromStr for ImageName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err("an image's name has no scheme; write REGISTRY/PATH:TAG".to_owned());
        }
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => {
                let malformed = "expected `sha256:` and 64 lower-case hex digits after the `@`";
                (rest, Some(digest.parse().map_err(|_| malformed)?))
            }
            None => (text, None),
        };
        let (rest, tag) = match rest.rsplit_once(':') {
            Some((rest, tag)) if !tag.contains('/') => (rest, Some(tag)),
            _ => (rest, digest.is_none().then_some("latest")),
        };
        let (registry, path) = match rest.split_once('/') {
            Some(("index.docker.io", path)) => ("docker.io", path),
            Some((registry, path)) if names::is_registry(registry) => (registry, path),
            _ => ("docker.io", rest),
        };
        let repository = match registry {
            "docker.io" if !path.contains('/') => format!("docker.io/library/{path}"),
            _ => format!("{registry}/{path}"),
        };
        names::REPOSITORY.check(&repository)?;
        tag.map_or(Ok(()), |tag| names::TAG.check(tag))?;
        Ok(Self {
            repository,
            tag: tag.map(str::to_owned),
            digest,
        })
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest
            .iter()
            .try_for_each(|digest| write!(f, "@{digest}"))
    }
}
