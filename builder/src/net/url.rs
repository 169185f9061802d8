//! The little that is done with URLs besides sending them.
//!
//! Parts are cut from the text, not parsed: a message must also name a URL that does not parse.

use url::{Url, form_urlencoded};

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
    let origin = |url| Url::parse(url).map(|url| url.origin());
    origin(a).is_ok_and(|first| origin(b) == Ok(first))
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
    let joined = Url::parse(base).and_then(|base| base.join(location));
    // The request then fails, and names it.
    joined.map_or_else(|_| location.to_owned(), String::from)
}

pub fn form(pairs: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs)
        .finish()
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
            ("../x y", "https://a:1/x%20y"),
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
