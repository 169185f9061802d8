//! The grammar of each string in a lock. These strings become paths, URLs and arguments,
//! so deserialising refuses any other.

use std::collections::BTreeSet;

use serde::{Deserialize, Deserializer, de::Error};

use crate::text::is_unprintable;

/// A kind of string.
pub struct Grammar {
    accepts: fn(&str) -> bool,
    expected: &'static str,
}

pub const WORD: Grammar = Grammar {
    accepts: is_word,
    expected: "a name: up to 128 letters, digits and `._+-`, starting with a letter or digit",
};
pub const LINE: Grammar = Grammar {
    accepts: |text| (1..=2048).contains(&text.len()) && !text.contains(is_unprintable),
    expected: "one line of up to 2048 bytes, without control characters",
};
pub const INSTALLED_PATH: Grammar = Grammar {
    accepts: |text| matches!(text.split_once('/'), Some(("bin" | "cni", name)) if is_word(name)),
    expected: "`bin/NAME` or `cni/NAME`",
};
pub const REPOSITORY: Grammar = Grammar {
    accepts: is_repository,
    expected: "a repository: a registry, then a path of lower-case letters, digits and `._-`",
};
pub const TAG: Grammar = Grammar {
    accepts: |text| is_made_of(text, "._-") && !text.starts_with(['.', '-']),
    expected: "a tag: up to 128 letters, digits and `._-`",
};
pub const MEDIA_TYPE: Grammar = Grammar {
    accepts: |text| matches!(text.split_once('/'), Some((a, b)) if is_word(a) && is_word(b)),
    expected: "a media type",
};

/// Helm allows a release's name 53 characters.
pub const LABEL: Grammar = Grammar {
    accepts: |text| {
        text.len() <= 53
            && is_made_of(text, "-")
            && text.trim_matches('-') == text
            && !text.contains(char::is_uppercase)
    },
    expected: "a Kubernetes name: up to 53 lower-case letters, digits and inner hyphens",
};

pub const DISTRIBUTION: Grammar = Grammar {
    accepts: |text| matches!(text.split_once(':'), Some((id, version)) if is_word(id) && is_word(version)),
    expected: "`ID:VERSION_ID` of /etc/os-release, such as `debian:12`",
};

pub const HOST_PATH: Grammar = Grammar {
    accepts: |text| {
        let is_plain = |path: &str| path.split('/').all(|part| !matches!(part, "" | "." | ".."));
        LINE.check(text).is_ok() && text.strip_prefix('/').is_some_and(is_plain)
    },
    expected: "a file's absolute path, without `.` or `..`",
};

impl Grammar {
    pub fn check(&self, text: &str) -> Result<(), String> {
        if (self.accepts)(text) {
            return Ok(());
        }
        let shown: String = text.chars().take(200).collect();
        Err(format!("{shown:?} is not {}", self.expected))
    }

    fn all<'de, D, T>(&self, deserializer: D) -> Result<T, D::Error>
    where
        D: Deserializer<'de>,
        T: Deserialize<'de>,
        for<'a> &'a T: IntoIterator<Item = &'a String>,
    {
        let texts = T::deserialize(deserializer)?;
        for text in &texts {
            self.check(text).map_err(D::Error::custom)?;
        }
        Ok(texts)
    }

    fn one<'de, D: Deserializer<'de>>(&self, deserializer: D) -> Result<String, D::Error> {
        let text = String::deserialize(deserializer)?;
        self.check(&text).map_err(D::Error::custom)?;
        Ok(text)
    }
}

fn is_made_of(text: &str, punctuation: &str) -> bool {
    (1..=128).contains(&text.len())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn is_word(text: &str) -> bool {
    is_made_of(text, "._+-") && text.starts_with(|c: char| c.is_ascii_alphanumeric())
}

/// Whether the first part of an image's name is a host, with or without a port.
pub fn is_registry(text: &str) -> bool {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    let is_label = |label: &str| is_made_of(label, "-") && label.trim_matches('-') == label;
    let is_host = match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => {
            host.split('.').all(is_label)
                && (host.contains('.') || host == "localhost" || port.is_some())
        }
    };
    is_host && port.is_none_or(|port| !port.starts_with('+') && port.parse::<u16>().is_ok())
}

fn is_repository(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_component = |component: &str| {
        component.starts_with(alphanumeric)
            && component.ends_with(alphanumeric)
            && component.split(alphanumeric).all(|separator| {
                matches!(separator, "." | "_" | "__") || separator.chars().all(|c| c == '-')
            })
    };
    text.len() <= 255
        && text.split_once('/').is_some_and(|(registry, path)| {
            is_registry(registry) && path.split('/').all(is_component)
        })
}

macro_rules! deserializers {
    ($($name:ident: $grammar:ident.$how:ident -> $output:ty;)*) => {$(
        pub(crate) fn $name<'de, D: Deserializer<'de>>(from: D) -> Result<$output, D::Error> {
            $grammar.$how(from)
        }
    )*};
}

deserializers! {
    word: WORD.one -> String;
    word_set: WORD.all -> BTreeSet<String>;
    line: LINE.one -> String;
    lines: LINE.all -> Vec<String>;
    optional_line: LINE.all -> Option<String>;
    installed_path: INSTALLED_PATH.one -> String;
    repository: REPOSITORY.one -> String;
    optional_tag: TAG.all -> Option<String>;
    media_type: MEDIA_TYPE.one -> String;
    label: LABEL.one -> String;
    optional_label: LABEL.all -> Option<String>;
    distribution: DISTRIBUTION.one -> String;
    host_path: HOST_PATH.one -> String;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_stay_in_their_directory() {
        assert!(INSTALLED_PATH.check("cni/host-local").is_ok());
        for path in [
            "bin/../x", "bin/..", "/bin/x", "etc/x", "bin/", "bin/a/b", "bin/-x",
        ] {
            assert!(INSTALLED_PATH.check(path).is_err(), "{path}");
        }
    }

    #[test]
    fn repositories_are_normalised_names() {
        for name in [
            "docker.io/library/a",
            "localhost/a__b/c--d",
            "[::1]:5000/a",
            "r:5000/a.b",
        ] {
            assert!(REPOSITORY.check(name).is_ok(), "{name}");
        }
        for name in [
            "a",
            "a/b",
            "r.io/A",
            "r.io/a/../b",
            "r.io//a",
            "-r.io/a",
            "r.io/a:1",
            "r.io/a b",
        ] {
            assert!(REPOSITORY.check(name).is_err(), "{name}");
        }
    }
}
