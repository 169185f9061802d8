//! Removes secrets from files: by the name that a value has, by having seen it under such a name, and by its shape.

use std::{collections::BTreeSet, sync::LazyLock};

use regex_lite::{Captures, Regex};
use serde_json::Value;

use super::redact::redact;
use crate::text;

const HIDDEN: &str = kbundle_protocol::Secret::HIDDEN;
/// A shorter value is hidden where it has its name, but would match ordinary text everywhere else.
const SHORTEST_SOUGHT: usize = 6;
/// How the name of a secret ends.
const NAMES: &str = r"(?:passw(?:or)?d|passphrase|[-_.]pass|(?-i:[a-z]Pass)|connection[-_]?string|pwd|secret|token|credentials?|[\w-]key|auth|authorization|dsn)(?:[-_]?data)?";
/// A date in TOML is read as a table with this key.
const TOML_DATE: &str = "$__toml_private_datetime";

#[derive(Debug, Clone, Copy)]
pub enum Format {
    Json,
    Toml,
    Yaml,
    Text,
}

#[derive(Default)]
pub struct Scrubber {
    known: BTreeSet<String>,
}

pub enum Draft {
    Text(String),
    Tree(Format, Value),
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

fn is_secret(name: &str) -> bool {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| pattern(&format!("(?i)(?:{NAMES}|headers?|^env|extraEnvs)$")));
    NAME.is_match(name)
}

/// A switch, or where a key is kept.
fn is_harmless(name: &str, value: &str) -> bool {
    let is_key_file =
        name.to_lowercase().ends_with("key") && value.starts_with('/') && value.contains('.');
    is_key_file || ["", "true", "false", "prompt"].contains(&value)
}

/// A flag's value, as a message may show it.
pub fn shown(name: &str, value: &str) -> String {
    match is_secret(name) && !is_harmless(name, value) {
        true => HIDDEN.to_owned(),
        false => Scrubber::default().text(value),
    }
}

impl Scrubber {
    /// The first pass. It drops comments, and all of a file that does not parse.
    pub fn document(&mut self, format: Format, text: String) -> Draft {
        let tree: Option<Value> = match format {
            Format::Text => return Draft::Text(text),
            Format::Json => serde_json::from_str(&text).ok(),
            Format::Toml => toml::from_str(&text).ok(),
            Format::Yaml => kbundle_manifests::yaml::value(&text).ok(),
        };
        let Some(mut tree) = tree else {
            return Draft::Text(
                "Left out: it does not parse, so its secrets cannot be found.\n".to_owned(),
            );
        };
        self.walk(&mut tree);
        Draft::Tree(format, tree)
    }

    /// The first pass over `hosts.toml`. Charts name their secrets as they please, so no value of an add-on stays.
    pub fn inventory(&mut self, text: String) -> Draft {
        let mut draft = self.document(Format::Toml, text);
        if let Draft::Tree(_, tree) = &mut draft
            && let Some(Value::Object(addons)) = tree.get_mut("addon")
        {
            let values = addons.values_mut().filter_map(|it| it.get_mut("values"));
            values.for_each(|values| self.blank(values));
        }
        draft
    }

    /// Learns the values in an add-on's `values-file`.
    pub fn values_file(&mut self, text: &str) {
        static SCALAR: LazyLock<Regex> =
            LazyLock::new(|| pattern(r#""[^"]*"|'[^']*'|[^\s,\[\]{}]+"#));
        if let Draft::Tree(_, mut tree) = self.document(Format::Yaml, text.to_owned()) {
            return self.blank(&mut tree);
        }
        // Helm may still take it, so whatever could be a value counts as one.
        for line in text.lines() {
            let rest = line.split_once(": ").map_or(line, |(_, rest)| rest);
            let scalars = SCALAR.find_iter(rest).map(|found| found.as_str());
            for scalar in scalars.chain([rest]).filter(|it| !it.ends_with(':')) {
                self.learn_value(scalar.trim_matches(['"', '\'']));
            }
        }
    }

    /// Hides every leaf, and learns those that are text.
    fn blank(&mut self, value: &mut Value) {
        match value {
            Value::Object(fields) if !fields.contains_key(TOML_DATE) => {
                fields.values_mut().for_each(|value| self.blank(value));
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.blank(item)),
            leaf => {
                self.learn_value(leaf.as_str().unwrap_or_default());
                *leaf = HIDDEN.into();
            }
        }
    }

    /// A log may show it a line at a time, and with the cluster's facts filled in.
    fn learn_value(&mut self, value: &str) {
        static BREAK: LazyLock<Regex> = LazyLock::new(|| pattern(r"\n|\$\{kbundle\.[\w-]+\}"));
        self.learn(value);
        BREAK
            .split(value)
            .for_each(|piece| self.learn(piece.trim()));
    }

    fn walk(&mut self, value: &mut Value) {
        match value {
            Value::Object(fields) => {
                // kubeadm's arguments are pairs of a name and a value.
                let named = fields
                    .get("name")
                    .and_then(Value::as_str)
                    .map(str::to_owned);
                for (key, value) in fields {
                    match named.as_ref().filter(|_| key == "value").unwrap_or(key) {
                        // The kubelet's settings, and not HTTP's header.
                        name if name == "authorization" && value.is_object() => self.walk(value),
                        name if is_secret(name) => self.hide(name, value),
                        _ => self.walk(value),
                    }
                }
            }
            Value::Array(items) => {
                // A flag's value may be the next word.
                let mut flag = None::<String>;
                for item in items {
                    let word = item
                        .as_str()
                        .filter(|it| it.starts_with('-'))
                        .map(str::to_owned);
                    match flag.filter(|_| word.is_none()) {
                        Some(flag) => self.hide(&flag, item),
                        None => self.walk(item),
                    }
                    flag = word.filter(|it| !it.contains('=') && is_secret(it));
                }
            }
            Value::String(text) => {
                if let Some((flag, secret)) = text.split_once('=')
                    && flag.starts_with("--")
                    && is_secret(flag)
                    && !is_harmless(flag, secret)
                {
                    self.learn(secret);
                    *text = format!("{flag}={HIDDEN}");
                }
            }
            _ => {}
        }
    }

    fn hide(&mut self, name: &str, value: &mut Value) {
        match value {
            Value::Object(fields) => {
                // These say whose secret it is or where it comes from, and are words that logs use too.
                let is_label = |key: &str| ["name", "username", "env", "file"].contains(&key);
                for (_, value) in fields
                    .iter_mut()
                    .filter(|(key, value)| !(is_label(key) && value.is_string()))
                {
                    self.hide("", value);
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide(name, item)),
            Value::String(text) if !is_harmless(name, text) => {
                self.learn(text);
                *value = HIDDEN.into();
            }
            Value::Number(number) => {
                self.learn(&number.to_string());
                *value = HIDDEN.into();
            }
            _ => {}
        }
    }

    fn learn(&mut self, secret: &str) {
        if secret.len() >= SHORTEST_SOUGHT {
            // A log quotes it, and may quote that again.
            let quoted = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"");
            self.known
                .extend([secret.to_owned(), quoted(secret), quoted(&quoted(secret))]);
        }
    }

    /// The second pass, once all documents have had the first.
    pub fn finish(&self, draft: &Draft) -> String {
        let (format, mut tree) = match draft {
            Draft::Text(text) => return self.text(text),
            Draft::Tree(format, tree) => (format, tree.clone()),
        };
        self.strings(&mut tree);
        let written = match format {
            Format::Toml => toml::to_string(&tree).ok(),
            Format::Yaml => yaml_serde::to_string(&tree).ok(),
            Format::Json | Format::Text => None,
        };
        written.unwrap_or_else(|| text::json(&tree))
    }

    fn strings(&self, value: &mut Value) {
        match value {
            Value::Object(fields) => fields.values_mut().for_each(|value| self.strings(value)),
            Value::Array(items) => items.iter_mut().for_each(|item| self.strings(item)),
            Value::String(text) => *text = self.text(text),
            _ => {}
        }
    }

    fn text(&self, text: &str) -> String {
        static SECRET: LazyLock<Regex> = LazyLock::new(|| {
            let value = r#"\\"(?:[^\\\n]|\\[^"\n])*\\"|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|(?:(?:Basic|Bearer) )?[^\s"]+"#;
            let shapes = [
                &*format!(r#"(?<name>(?i:{NAMES}))(?<link>=|\\?": ?|: ?)(?<value>{value})"#),
                r"(?<user>://[^\s/:@]*:)[^\s/]+@",
                // A service account's token.
                r"eyJ[\w-]+\.eyJ[\w-]+\.[\w-]*",
            ];
            pattern(&shapes.join("|"))
        });
        // Longest first: one secret may be part of another.
        let mut known: Vec<_> = self
            .known
            .iter()
            .filter(|secret| text.contains(*secret))
            .collect();
        known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let text = known
            .into_iter()
            .fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN));
        let hide = |found: &Captures| match (found.name("name"), found.name("user")) {
            (Some(name), _)
                if is_harmless(
                    name.as_str(),
                    found["value"].trim_matches(['\\', '"', '\'', ',']),
                ) =>
            {
                found[0].to_owned()
            }
            (Some(name), _) => format!("{}{}{HIDDEN}", name.as_str(), &found["link"]),
            (_, Some(user)) => format!("{}{HIDDEN}@", user.as_str()),
            _ => HIDDEN.to_owned(),
        };
        SECRET.replace_all(&redact(&text), hide).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubbed(files: &[(Format, &str)]) -> String {
        let mut scrubber = Scrubber::default();
        let drafts: Vec<_> = files
            .iter()
            .map(|&(format, text)| scrubber.document(format, text.to_owned()))
            .collect();
        drafts.iter().map(|draft| scrubber.finish(draft)).collect()
    }

    #[track_caller]
    fn assert_scrubs(files: &[(Format, &str)], kept: &[&str]) {
        let text = scrubbed(files);
        assert!(!text.contains("LEAK"), "{text}");
        for kept in kept {
            assert!(text.contains(kept), "{kept} is gone from:\n{text}");
        }
    }

    #[test]
    fn documents_lose_what_is_named_as_a_secret() {
        let toml = "# the password is LEAK\nroot = '/data'\n[registry.configs.site.auth]\nusername = 'puller'\npassword = 'LEAK'\n\
                    [args]\noidc-client-secret = 'LEAK'\n[ssh]\npassword = { env = 'SSH_PASSWORD' }";
        let yaml = "command: ['--db-password=a LEAK', '--authorization-mode=RBAC', '--kubelet-client-key=/pki/a.key']\n\
                    env: [{name: ANYTHING, value: LEAK}]\n\
                    extraArgs: [{name: webhook-token, value: LEAK}, {name: v, value: '2'}, {name: url, value: 'https://u:LEAK@site/'}]";
        assert_scrubs(
            &[
                (Format::Toml, toml),
                (Format::Yaml, yaml),
                (Format::Json, "{\"x\": LEAK"),
            ],
            &[
                "/data",
                "puller",
                "SSH_PASSWORD",
                "=RBAC",
                "/pki/a.key",
                "ANYTHING",
                "@site/",
                "does not parse",
            ],
        );
    }

    #[test]
    fn a_secret_seen_under_its_name_is_found_without_it() {
        let log = r#"login with odd "LEAK" failed; msg="odd \"LEAK\" failed""#;
        assert_scrubs(
            &[
                (Format::Text, log),
                (Format::Toml, "password = 'odd \"LEAK\"'"),
            ],
            &["login with [secret] failed"],
        );
    }

    #[test]
    fn the_values_of_a_values_file_are_found_in_logs() {
        for (file, log) in [
            ("a: |\n  LEAK one\n  LEAK two\n", r"LEAK one\nLEAK two\n"),
            ("a: u/LEAK@db.${kbundle.dns-domain}", "u/LEAK@db.site"),
            ("a: [${kbundle.pod-cidr}, 'LEAK one']", "LEAK one"),
            ("a: LEAK one\n---\nb:\n- LEAKtwo", "LEAK one LEAKtwo"),
            ("1: !own LEAKone", "LEAKone"),
        ] {
            let mut scrubber = Scrubber::default();
            scrubber.values_file(file);
            let text = scrubber.finish(&Draft::Text(format!("saw {log}")));
            assert!(
                text.starts_with("saw [secret]") && !text.contains("LEAK"),
                "{text}"
            );
        }
    }

    #[test]
    fn logs_lose_what_is_named_or_shaped_as_a_secret() {
        let log = r#"FLAG: --api-key="a LEAK" --anonymous-auth="false"
            config="{\"password\":\"a LEAK\",\"root\":\"/data\"}" {Username:u Password:LEAK Next:1}
            Authorization: Bearer LEAK
            saw eyJhbGci.eyJLEAK.LEAK and http://proxy:LEAK@10.0.0.1:3128"#;
        assert_scrubs(
            &[(Format::Text, log)],
            &["auth=\"false\"", "/data", "Next:1", "@10.0.0.1:3128"],
        );
    }

    #[test]
    fn a_flags_value_may_be_the_next_word_and_a_name_may_be_in_camel_case() {
        let yaml = "command: [api, --oidc-client-secret, LEAK, --token, --v, '2']\n\
                    adminPass: LEAK\nconnectionString: LEAK\nbypass: kept";
        assert_scrubs(
            &[(Format::Yaml, yaml), (Format::Text, "adminPass: LEAK")],
            &["--v", "2", "kept"],
        );
    }
}
