//! Values that are checked as they are read, so that nothing later has to.

use std::{collections::BTreeMap, fmt, net::IpAddr, path::Path};

use serde::{Deserialize, Serialize};

macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                let check: fn(&str) -> Result<String, &str> = $check;
                check(&text).map(Self).map_err(|expected| format!("{text:?} is not {expected}"))
            }
        }

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

/// At most 63 letters, digits and `inner` characters, with a letter or digit at each end.
fn is_word(text: &str, inner: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || inner.contains(c))
}

fn is_dns_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(|label| is_word(label, "-"))
}

fn keep_if<'a>(text: &str, valid: bool, expected: &'a str) -> Result<String, &'a str> {
    if valid {
        Ok(text.to_owned())
    } else {
        Err(expected)
    }
}

checked_text!(
    /// In lower case, as Kubernetes wants it.
    DnsName,
    |text| {
        let text = text.trim().to_ascii_lowercase();
        keep_if(&text, is_dns_name(&text), "a valid name: use letters, digits, `-` and `.`")
    }
);

pub type NodeName = DnsName;

impl NodeName {
    pub fn from_ip(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_string(),
            IpAddr::V6(ip) => ip.segments().map(|part| format!("{part:x}")).join("-"),
        })
    }
}

checked_text!(
    /// A name or an address that the API server's certificate covers.
    San,
    |text| {
        let text = text.trim().to_ascii_lowercase();
        let valid = text.parse::<IpAddr>().is_ok() || is_dns_name(text.strip_prefix("*.").unwrap_or(&text));
        keep_if(&text, valid, "a DNS name or an IP address")
    }
);

checked_text!(LabelKey, |text| {
    let (prefix, name) = text
        .split_once('/')
        .map_or((None, text), |(prefix, name)| (Some(prefix), name));
    let valid_prefix = |prefix: &str| is_dns_name(prefix) && prefix == prefix.to_ascii_lowercase();
    let valid = prefix.is_none_or(valid_prefix) && is_word(name, "-_.");
    keep_if(
        text,
        valid,
        "a valid key: write `name` or `example.com/name`, with letters, digits, `-`, `_` and `.`",
    )
});

checked_text!(LabelValue, |text| {
    let expected = "a valid value: use at most 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";
    keep_if(text, text.is_empty() || is_word(text, "-_."), expected)
});

checked_text!(
    /// A command-line flag, without its dashes.
    Flag,
    |text| {
        let text = text.strip_prefix("--").unwrap_or(text);
        keep_if(text, text.split(['-', '_', '.']).all(|word| is_word(word, "")), "a flag's name, such as `max-pods`")
    }
);

checked_text!(
    /// An absolute path on a host.
    HostPath,
    |text| {
        let text = text.trim_end_matches('/');
        let plain = !text.contains(char::is_control) && text.split('/').skip(1).all(|part| !["", ".", ".."].contains(&part));
        keep_if(text, text.starts_with('/') && plain, "an absolute path below `/`, without `..`")
    }
);

impl AsRef<Path> for HostPath {
    fn as_ref(&self) -> &Path {
        Path::new(&self.0)
    }
}

/// A flag's value. People also write numbers and booleans without quotes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct FlagValue(pub String);

impl TryFrom<toml::Value> for FlagValue {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value {
            toml::Value::String(text) if text.contains('\0') => {
                Err("a flag's value cannot hold a NUL")
            }
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Integer(_) | toml::Value::Boolean(_) => Ok(Self(value.to_string())),
            _ => Err("put this flag's value in quotes, as it would stand on a command line"),
        }
    }
}

pub type Flags = BTreeMap<Flag, FlagValue>;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Taint {
    pub key: LabelKey,
    pub value: LabelValue,
    pub effect: TaintEffect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl TryFrom<String> for Taint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (pair, effect) = text.rsplit_once(':').unwrap_or((&text, ""));
        let effect = match &*effect.to_ascii_lowercase() {
            "noschedule" => TaintEffect::NoSchedule,
            "prefernoschedule" => TaintEffect::PreferNoSchedule,
            "noexecute" => TaintEffect::NoExecute,
            _ => {
                return Err(format!(
                    "the taint {text:?} must end in :NoSchedule, :PreferNoSchedule or :NoExecute"
                ));
            }
        };
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        Ok(Self {
            key: key.to_owned().try_into()?,
            value: value.to_owned().try_into()?,
            effect,
        })
    }
}

/// A host and a port, where clients reach the API.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint {
    /// A DNS name or an address, without brackets.
    pub host: String,
    pub port: u16,
}

pub const API_PORT: u16 = 6443;

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let bare = text
            .trim()
            .trim_start_matches("https://")
            .trim_end_matches('/')
            .to_ascii_lowercase();
        match split_port(&bare) {
            Some((host, port)) if host.parse::<IpAddr>().is_ok() || is_dns_name(host) => Ok(Self {
                host: host.to_owned(),
                port: port.unwrap_or(API_PORT),
            }),
            _ => Err(format!(
                "{text:?} is not an endpoint: write `lb.example.com:6443` or `10.0.0.9:6443`"
            )),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

/// Takes `host`, `host:port`, `::1`, `[::1]` and `[::1]:port`.
pub(super) fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => match rest.split_once(']')? {
            (host, "") => (host, None),
            (host, port) => (host, Some(port.strip_prefix(':')?)),
        },
        None => match text.split_once(':') {
            Some((host, port)) if !port.contains(':') => (host, Some(port)),
            _ => (text, None),
        },
    };
    match port {
        Some(port) => Some((host, Some(port.parse().ok().filter(|&port| port != 0)?))),
        None => Some((host, None)),
    }
}

/// One value, or one for each IP family. The first is the primary one.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value", bound = "T: Addressed")]
pub struct PerFamily<T>(pub Vec<T>);

pub trait Addressed: Sized {
    fn parse(text: &str) -> Result<Self, String>;
    fn is_ipv6(&self) -> bool;
}

impl Addressed for IpAddr {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
            .map_err(|_| format!("{text:?} is not an IP address"))
    }

    fn is_ipv6(&self) -> bool {
        IpAddr::is_ipv6(self)
    }
}

impl Addressed for ipnet::IpNet {
    fn parse(text: &str) -> Result<Self, String> {
        let range: Self = text
            .parse()
            .map_err(|_| format!("{text:?} is not a range, such as 10.244.0.0/16"))?;
        if range == range.trunc() {
            Ok(range)
        } else {
            Err(format!("the range {text} starts at {}", range.trunc()))
        }
    }

    fn is_ipv6(&self) -> bool {
        self.addr().is_ipv6()
    }
}

impl<T: Addressed> TryFrom<toml::Value> for PerFamily<T> {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let expected = "expected one value in quotes, or a list of one IPv4 and one IPv6 value";
        let texts: Option<Vec<_>> = match &value {
            toml::Value::String(text) => Some(text.split(',').collect()),
            toml::Value::Array(items) => items.iter().map(toml::Value::as_str).collect(),
            _ => None,
        };
        let parsed = texts
            .ok_or(expected)?
            .into_iter()
            .map(|text| T::parse(text.trim()));
        let parsed = parsed.collect::<Result<Vec<_>, _>>()?;
        match &parsed[..] {
            [_] => Ok(Self(parsed)),
            [first, second] if first.is_ipv6() != second.is_ipv6() => Ok(Self(parsed)),
            _ => Err(expected.to_owned()),
        }
    }
}
