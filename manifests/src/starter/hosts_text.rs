//! Writes a draft as a person would: shared settings once, and runs of hosts as ranges.

use std::collections::BTreeSet;

use super::draft::{Draft, Settings};

/// The keys that take a range, and that come first.
const IDENTITY: [&str; 3] = ["name", "address", "node-ip"];

pub fn render(draft: &Draft) -> String {
    let mut hosts = draft.hosts.clone();
    let ssh = take_shared_ssh(&mut hosts);
    let mut text = "# Where the bundle goes. Check it with `kbundle apply cluster.kb --dry-run`.\n\
         # A new cluster encrypts its Secrets at rest, with no setting here.\nschema = 1\n"
        .to_owned();
    for (heading, settings) in [("[cluster]", &draft.cluster), ("[ssh]", &ssh)] {
        if !settings.is_empty() {
            text += &table(heading, settings);
        }
    }
    let groups = hosts
        .iter()
        .filter_map(|host| host.get("groups")?.as_array())
        .flatten();
    for group in BTreeSet::from_iter(groups.map(toml::Value::to_string)) {
        text += &format!("\n[group.{group}]\n");
    }
    let mut rest = &hosts[..];
    while let Some(first) = rest.first() {
        let length = (1..rest.len())
            .take_while(|&by| advanced(first, |it| it.plus(by)).as_ref() == Some(&rest[by]))
            .count();
        let range = advanced(first, |it| it.range(length)).filter(|_| length > 0);
        text += &table("[[host]]", range.as_ref().unwrap_or(first));
        rest = &rest[length + 1..];
    }
    text
}

fn table(heading: &str, settings: &Settings) -> String {
    let mut entries = Vec::from_iter(settings);
    entries.sort_by_key(|(key, _)| {
        IDENTITY
            .iter()
            .chain(&["local", "role"])
            .position(|it| it == *key)
            .unwrap_or(usize::MAX)
    });
    let lines = entries
        .iter()
        .map(|(key, value)| format!("{key} = {value}\n"));
    format!("\n{heading}\n{}", String::from_iter(lines))
}

fn take_shared_ssh(hosts: &mut [Settings]) -> Settings {
    let mut shared = Settings::new();
    for (key, value) in hosts.first().cloned().unwrap_or_default() {
        if let Some(name) = key.strip_prefix("ssh.")
            && hosts.iter().all(|host| host.get(key) == Some(&value))
        {
            hosts.iter_mut().for_each(|host| drop(host.remove(key)));
            shared.insert(name, value);
        }
    }
    shared
}

/// The host with the number in each of its identifying values changed. `None` if one has no number.
fn advanced(host: &Settings, change: impl Fn(&Numbered) -> String) -> Option<Settings> {
    let mut host = host.clone();
    for key in IDENTITY {
        if let Some(value) = host.get_mut(key) {
            *value = change(&Numbered::parse(value.as_str()?)?).into();
        }
    }
    Some(host)
}

/// Text around its last number.
struct Numbered<'a> {
    before: &'a str,
    digits: &'a str,
    number: usize,
    after: &'a str,
}

impl<'a> Numbered<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let head = text.trim_end_matches(|c: char| !c.is_ascii_digit());
        let before = head.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &head[before.len()..];
        let number = digits.parse::<u16>().ok()?.into();
        Some(Self {
            before,
            digits,
            number,
            after: &text[head.len()..],
        })
    }

    fn digits_plus(&self, by: usize) -> String {
        format!("{:0width$}", self.number + by, width = self.digits.len())
    }

    fn plus(&self, by: usize) -> String {
        format!("{}{}{}", self.before, self.digits_plus(by), self.after)
    }

    fn range(&self, by: usize) -> String {
        format!(
            "{}[{}-{}]{}",
            self.before,
            self.digits,
            self.digits_plus(by),
            self.after
        )
    }
}
