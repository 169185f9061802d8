//! The little that is done with URLs besides sending them.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// The scheme, host and port.
pub fn origin(url: &str) -> &str {
    let start = url.find("://").map_or(0, |at| at + 3);
    let length = url[start..].find(['/', '?', '#']);
    &url[..length.map_or(url.len(), |length| start + length)]
}

/// The host and port.
pub fn authority(url: &str) -> &str {
    origin(url).rsplit(['/', '@']).next().unwrap_or_default()
}

pub fn same_origin(a: &str, b: &str) -> bool {
    let normal = |url| {
        let origin = origin(url).to_ascii_lowercase();
        let default_port = if origin.starts_with("https:") {
            ":443"
        } else {
            ":80"
        };
        origin
            .strip_suffix(default_port)
            .unwrap_or(&origin)
            .to_owned()
    };
    normal(a) == normal(b)
}

/// Without a user or a query, where servers put credentials.
pub fn shown(url: &str) -> String {
    let scheme = origin(url)
        .split_once("://")
        .map_or("", |(scheme, _)| scheme);
    format!("{scheme}://{}{}", authority(url), path(url))
}

fn path(url: &str) -> &str {
    url[origin(url).len()..]
        .split(['?', '#'])
        .next()
        .unwrap_or_default()
}

/// Resolves a `Location` header against the URL that gave it.
pub fn join(base: &str, location: &str) -> String {
    let scheme = base.split(':').next().unwrap_or_default();
    let (origin, path) = (origin(base), path(base));
    match location.as_bytes() {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{origin}{location}"),
        [b'?', ..] => format!("{origin}{path}{location}"),
        _ => format!(
            "{origin}{}/{location}",
            path.rsplit_once('/').unwrap_or_default().0
        ),
    }
}

pub fn form(pairs: &[(&str, &str)]) -> String {
    let encode = |(key, value): &(&str, &str)| {
        format!("{key}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))
    };
    Vec::from_iter(pairs.iter().map(encode)).join("&")
}

pub fn with_query(url: &str, pairs: &[(&str, &str)]) -> String {
    format!(
        "{url}{}{}",
        if url.contains('?') { '&' } else { '?' },
        form(pairs)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_resolve_against_their_base() {
        for (location, expected) in [
            ("https://b/x", "https://b/x"),
            ("//b/x", "https://b/x"),
            ("/x?y", "https://a:1/x?y"),
            ("x", "https://a:1/v2/x"),
            ("?y", "https://a:1/v2/z?y"),
        ] {
            assert_eq!(join("https://a:1/v2/z?q=/r", location), expected);
        }
    }

    #[test]
    fn an_origin_is_scheme_host_and_port() {
        assert!(same_origin("https://A:443/x", "https://a?y"));
        for other in [
            "http://a/",
            "https://a:444/",
            "https://a.b/",
            "https://a@b/",
        ] {
            assert!(!same_origin("https://a/", other), "{other}");
        }
    }

    #[test]
    fn what_is_shown_holds_no_credentials() {
        assert_eq!(shown("https://me:secret@a/b?token=secret"), "https://a/b");
    }
}
