//! YAML from which settings are taken one by one, so that what remains can be listed.

use serde::Deserialize;
use yaml_serde::Value;

use crate::{Error, Source};

#[derive(Debug, Clone, Default)]
pub struct Tree {
    /// The keys that lead here, as the user would look for them.
    pub path: String,
    pub value: Value,
}

impl Tree {
    pub fn documents(source: &Source) -> Result<Vec<Self>, Error> {
        let read = |document| {
            let mut value = Value::deserialize(document)?;
            value.apply_merge()?;
            Ok(Self {
                path: String::new(),
                value,
            })
        };
        let explain = |error: yaml_serde::Error| match source.text().contains("{{") {
            true => format!("{error}; if this is a template, render it first"),
            false => format!("not YAML: {error}"),
        };
        yaml_serde::Deserializer::from_str(source.text())
            .map(|document| read(document).map_err(|error| source.error(0..0, explain(error))))
            .collect()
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

    pub fn with(self, value: impl Into<Value>) -> Self {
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
        let entry = |(key, value): (&Value, &Value)| {
            scalar(key).map(|key| (key.clone(), self.child(&key, value.clone())))
        };
        self.value
            .as_mapping()
            .into_iter()
            .flatten()
            .filter_map(entry)
            .collect()
    }

    /// The other's top-level keys replace this one's.
    pub fn overlay(&mut self, other: &Self) {
        let entries = [&self.value, &other.value]
            .into_iter()
            .filter_map(Value::as_mapping)
            .flatten();
        self.value = Value::Mapping(
            entries
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
        );
    }

    pub fn is_empty(&self) -> bool {
        self.remaining().is_empty()
    }

    /// The path of each value that is still here. A list counts as one.
    pub fn remaining(&self) -> Vec<String> {
        match &self.value {
            Value::Null => Vec::new(),
            Value::String(text) if text.is_empty() => Vec::new(),
            Value::Sequence(items) if items.is_empty() => Vec::new(),
            Value::Mapping(_) => self
                .entries()
                .iter()
                .flat_map(|(_, it)| it.remaining())
                .collect(),
            _ => vec![self.path.clone()],
        }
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
        Self {
            path: format!("{}{dot}{keys}", self.path),
            value,
        }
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
