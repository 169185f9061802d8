//! Kubernetes objects in YAML.

use std::{collections::BTreeSet, fmt};

use anyhow::{Context, Result, ensure};
use kbundle_manifests::yaml::Budget;
use serde_json::Value;

/// One YAML document.
#[derive(Debug, Clone)]
pub struct Document {
    /// As it was written. Kubernetes reads YAML 1.1, where `0644` and `yes` mean what they do not to our parser.
    pub text: String,
    /// One, or the items of a list.
    pub objects: Vec<Value>,
}

/// What tells an object from the others in a cluster.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    pub group: String,
    pub kind: String,
    /// Absent for the add-on's own, and for an object that has none.
    pub namespace: Option<String>,
    pub name: String,
}

impl ObjectName {
    pub fn of(object: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let metadata = &object["metadata"];
        Self {
            group: text(&object["apiVersion"])
                .rsplit_once('/')
                .unwrap_or_default()
                .0
                .to_owned(),
            kind: text(&object["kind"]),
            namespace: Some(text(&metadata["namespace"])).filter(|it| !it.is_empty()),
            name: text(metadata.get("name").unwrap_or(&metadata["generateName"])),
        }
    }

    pub fn is_definition(&self) -> bool {
        self.kind == "CustomResourceDefinition"
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

impl Document {
    pub fn names(&self) -> impl Iterator<Item = ObjectName> {
        self.objects.iter().map(ObjectName::of)
    }
}

/// `GROUP/VERSION` and `GROUP/VERSION/KIND` of each CRD.
pub fn apis(documents: &[Document]) -> Vec<String> {
    let mut apis = BTreeSet::new();
    for object in documents
        .iter()
        .flat_map(|it| &it.objects)
        .filter(|it| ObjectName::of(it).is_definition())
    {
        let (spec, text) = (&object["spec"], |value: &Value| {
            value.as_str().unwrap_or_default().to_owned()
        });
        for version in spec["versions"].as_array().into_iter().flatten() {
            let api = format!("{}/{}", text(&spec["group"]), text(&version["name"]));
            apis.extend([format!("{api}/{}", text(&spec["names"]["kind"])), api]);
        }
    }
    apis.into_iter()
        .filter(|api| kbundle_bundles::names::LINE.check(api).is_ok())
        .collect()
}

/// The documents that hold anything.
pub fn documents(text: &str) -> Result<Vec<Document>> {
    let mut pieces = vec![(1, String::new())];
    for (number, line) in (1..).zip(text.lines()) {
        // As kubectl splits them.
        let is_separator = line
            .strip_prefix("---")
            .map(str::trim)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('#'));
        match pieces.last_mut() {
            Some((_, piece)) if !is_separator => piece.extend([line, "\n"]),
            Some((start, piece)) if piece.is_empty() => *start = number + 1,
            _ => pieces.push((number + 1, String::new())),
        }
    }
    let (mut documents, mut budget) = (Vec::new(), Budget::default());
    for (line, text) in pieces.into_iter().filter(|(_, text)| !text.is_empty()) {
        let objects = objects(&text, &mut budget)
            .with_context(|| format!("in the document that starts at line {line}"))?;
        documents.extend((!objects.is_empty()).then_some(Document { text, objects }));
    }
    Ok(documents)
}

fn objects(text: &str, budget: &mut Budget) -> Result<Vec<Value>> {
    let mut value = budget.value(text)?;
    let is_list = value["kind"]
        .as_str()
        .is_some_and(|kind| kind.ends_with("List"))
        && value["items"].is_array();
    let objects = match value {
        Value::Null => Vec::new(),
        _ if is_list => serde_json::from_value(value["items"].take())?,
        _ => vec![value],
    };
    for object in &objects {
        ensure!(
            object["kind"] != "Kustomization",
            "this is input for Kustomize; list the directory that has it"
        );
        ensure!(
            object["apiVersion"].is_string()
                && object["kind"].is_string()
                && !ObjectName::of(object).name.is_empty(),
            "this is no Kubernetes object: it lacks apiVersion, kind or metadata.name"
        );
    }
    Ok(objects)
}
