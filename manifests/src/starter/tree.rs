//! YAML from which settings are taken one by one, so that what remains can be listed.

use yaml_serde::Value;

use crate::{
    Error, Source,
    yaml::{self, Budget},
};

/// The characters of a path that are shown.
const LONGEST_PATH: usize = 200;

#[derive(Debug, Clone, Default)]
pub struct Tree {
    /// The keys that lead here, as the user would look for them.
    pub path: String,
    pub value: Value,
}

impl Tree {
    pub fn documents(source: &Source, budget: &mut Budget) -> Result<Vec<Self>, Error> {
        source.check_size()?;
        let explain = |error| match error {
            yaml::Error::Invalid(_) if source.text().contains("{{") => {
                format!("{error}; if this is a template, render it first")
            }
            yaml::Error::Invalid(_) => format!("not YAML: {error}"),
            _ => error.to_string(),
        };
        let documents = yaml::documents(source.text(), budget)
            .map_err(|error| source.error(0..0, explain(error)))?;
        let tree = |value| Self::default().with::<Value>(value);
        Ok(documents.into_iter().map(tree).collect())
    }

    /// A table with one key.
    pub fn of(key: &str, value: Value) -> Self {
        Self::default().with(yaml_serde::Mapping::from_iter([(key.into(), value)]))
    }

    pub fn api_group(&self) -> &str {
        let version = self.value.get("apiVersion").and_then(Value::as_str);
        version
            .and_then(|it| it.split('/').next())
            .unwrap_or_default()
    }

    /// Removes what marks a Kubernetes object, and gives its kind.
    pub fn take_kind(&mut self) -> String {
        self.take("apiVersion");
        self.take("kind").text().unwrap_or_default()
    }

    /// Removes the value at these dotted keys. Their case is ignored, as Go's decoders ignore it.
    pub fn take(&mut self, keys: &str) -> Self {
        let place = keys.split('.').try_fold(&mut self.value, |value, wanted| {
            let is_wanted = |key: &Value| {
                key.as_str()
                    .is_some_and(|key| key.eq_ignore_ascii_case(wanted))
            };
            value
                .as_mapping_mut()?
                .iter_mut()
                .find_map(|(key, value)| is_wanted(key).then_some(value))
        });
        let value = place.map(std::mem::take).unwrap_or_default();
        self.child(keys, value)
    }

    /// Removes all of these, and gives the first that is set.
    pub fn take_any(&mut self, names: &[&str]) -> Self {
        let taken: Vec<_> = names.iter().map(|keys| self.take(keys)).collect();
        taken
            .into_iter()
            .find(|it| !it.is_empty())
            .unwrap_or_default()
    }

    pub fn with<V: Into<Value>>(self, value: V) -> Self {
        Self {
            path: self.path,
            value: value.into(),
        }
    }

    pub fn text(&self) -> Option<String> {
        scalar(&self.value).filter(|text| !text.is_empty())
    }

    /// A list's items. A lone value is a list of one.
    pub fn items(self) -> Vec<Self> {
        let item = |value| Self {
            path: self.path.clone(),
            value,
        };
        match self.value.clone() {
            Value::Sequence(values) => values.into_iter().map(item).collect(),
            Value::Null => Vec::new(),
            value => vec![item(value)],
        }
    }

    pub fn texts(self) -> Vec<String> {
        self.items().iter().filter_map(Self::text).collect()
    }

    pub fn entries(&self) -> Vec<(String, Self)> {
        self.clone().into_entries()
    }

    pub fn into_entries(mut self) -> Vec<(String, Self)> {
        let Value::Mapping(entries) = std::mem::take(&mut self.value) else {
            return Vec::new();
        };
        let entry = |(key, value)| scalar(&key).map(|key| (key.clone(), self.child(&key, value)));
        entries.into_iter().filter_map(entry).collect()
    }

    /// Flags as a table, also if they are a list of `name=value`, or of tables with those two keys.
    pub fn into_flags(self) -> Self {
        let flag = |item: &Value| -> Option<(Value, Value)> {
            match item.as_str() {
                Some(text) => text
                    .split_once('=')
                    .map(|(name, it)| (name.into(), it.into())),
                None => Some((item.get("name")?.clone(), item.get("value")?.clone())),
            }
        };
        let flags = self
            .value
            .as_sequence()
            .and_then(|all| all.iter().map(flag).collect());
        match flags {
            Some(flags) => self.with(Value::Mapping(flags)),
            None => self,
        }
    }

    /// The other's top-level keys replace this one's.
    pub fn overlay(&mut self, other: &Self) {
        let mut own = match std::mem::take(&mut self.value) {
            Value::Mapping(own) => own,
            _ => Default::default(),
        };
        own.extend(other.value.as_mapping().cloned().unwrap_or_default());
        self.value = own.into();
    }

    pub fn is_empty(&self) -> bool {
        is_empty(&self.value)
    }

    /// Whether this is a switch, and how it stands.
    pub fn switch(&self) -> Option<bool> {
        match &*self.text()?.to_lowercase() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        }
    }

    /// Each value that is still here. A list counts as one.
    pub fn remaining(&self) -> Vec<Self> {
        let mut found = Vec::new();
        self.gather(&self.value, &mut found);
        found
    }

    fn gather(&self, value: &Value, found: &mut Vec<Self>) {
        match value {
            Value::Mapping(entries) => {
                for (key, inner) in entries
                    .iter()
                    .filter_map(|(key, it)| Some((scalar(key)?, it)))
                {
                    self.child(&key, Value::Null).gather(inner, found);
                }
            }
            _ if is_empty(value) => {}
            _ => match self.clone().with(value.clone()) {
                list if list.holds_flags() && value.is_sequence() => match list.into_flags() {
                    table if table.value.is_mapping() => self.gather(&table.value, found),
                    list => found.push(list),
                },
                other => found.push(other),
            },
        }
    }

    /// Whether this lies among what is passed on to Kubernetes as it is, where a switch that is off is no default.
    pub fn holds_flags(&self) -> bool {
        self.path.to_lowercase().contains("args")
    }

    /// Roughly how many values a copy of this takes.
    pub fn weight(&self) -> usize {
        weight(&self.value)
    }

    /// With every scalar as text. `None` for what only the other installer can work out: a template, or a vault's value.
    pub fn to_toml(&self) -> Option<toml::Value> {
        match &self.value {
            Value::Sequence(_) => self
                .clone()
                .items()
                .iter()
                .map(Self::to_toml)
                .collect::<Option<_>>()
                .map(toml::Value::Array),
            Value::Mapping(_) => {
                let entries = self
                    .entries()
                    .into_iter()
                    .map(|(key, it)| Some((key, it.to_toml()?)));
                entries.collect::<Option<_>>().map(toml::Value::Table)
            }
            Value::Null => Some("".into()),
            value => scalar(value)
                .filter(|text| !text.contains("{{"))
                .map(Into::into),
        }
    }

    fn child(&self, keys: &str, value: Value) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        let path = [&self.path, dot, keys]
            .map(str::chars)
            .into_iter()
            .flatten();
        Self {
            path: path.take(LONGEST_PATH).collect(),
            value,
        }
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Sequence(items) => items.is_empty(),
        Value::Mapping(entries) => entries.values().all(is_empty),
        _ => false,
    }
}

fn weight(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len() / 64,
        Value::Tagged(tagged) => weight(&tagged.value),
        Value::Sequence(items) => items.iter().map(weight).sum(),
        Value::Mapping(entries) => entries
            .iter()
            .map(|(key, inner)| weight(key) - 1 + weight(inner))
            .sum(),
        _ => 0,
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(truth) => Some(truth.to_string()),
        _ => None,
    }
}
