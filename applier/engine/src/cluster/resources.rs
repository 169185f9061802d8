//! Finds any kind of object in the API, by the name that an add-on's note has for it.

use std::{cell::RefCell, collections::BTreeMap, fmt};

use anyhow::Result;
use kbundle_addons::ObjectName;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    api::Api,
    objects::{items, text},
};

pub const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// A namespace and `KIND.GROUP/NAME`. An object that has no namespace stands under its add-on's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectKey(String, String);

impl ObjectKey {
    pub fn new(name: &ObjectName, default_namespace: &str) -> Self {
        let namespace = name.namespace.as_deref().unwrap_or(default_namespace);
        Self(
            namespace.to_owned(),
            format!("{}.{}/{}", name.kind, name.group, name.name),
        )
    }

    pub fn namespace(&self) -> &str {
        &self.0
    }

    fn kind_and_group(&self) -> (&str, &str) {
        let (both, _) = self.1.split_once('/').unwrap_or_default();
        both.split_once('.').unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.kind_and_group().0
    }

    pub fn group(&self) -> &str {
        self.kind_and_group().1
    }

    pub fn name(&self) -> &str {
        self.1.split_once('/').unwrap_or_default().1
    }

    /// Whether they name one object, if its kind has no namespaces.
    pub fn has_name_of(&self, other: &Self) -> bool {
        self.1 == other.1
    }

    /// Its place in the API, if it is a Deployment, a DaemonSet or a StatefulSet.
    pub fn workload_path(&self) -> Option<String> {
        let is_workload = self.group() == "apps"
            && ["DaemonSet", "Deployment", "StatefulSet"].contains(&self.kind());
        is_workload.then(|| {
            format!(
                "/apis/apps/v1/namespaces/{}/{}s/{}",
                self.0,
                self.kind().to_lowercase(),
                self.name()
            )
        })
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind(), self.0, self.name())
    }
}

/// An object that exists.
pub struct Found {
    pub path: String,
    pub object: Value,
    /// A CRD defines its kind.
    pub is_custom: bool,
}

impl Found {
    pub fn is_namespaced(&self) -> bool {
        self.object["metadata"]["namespace"].is_string()
    }

    /// `KIND NAMESPACE/NAME`, or `KIND NAME`.
    pub fn title(&self) -> String {
        let name = super::objects::full_name(&self.object);
        format!(
            "{} {}",
            text(&self.object["kind"]),
            name.trim_start_matches('/')
        )
    }
}

#[derive(Clone)]
struct Resource {
    root: String,
    plural: String,
    is_namespaced: bool,
    is_custom: bool,
}

/// Remembers what it has learnt of each kind.
pub struct Finder<'a> {
    api: &'a Api<'a>,
    kinds: RefCell<BTreeMap<(String, String), Option<Resource>>>,
}

impl<'a> Finder<'a> {
    pub fn new(api: &'a Api<'a>) -> Self {
        Self {
            api,
            kinds: RefCell::default(),
        }
    }

    pub async fn find(&self, key: &ObjectKey) -> Result<Option<Found>> {
        let kind = (key.group().to_owned(), key.kind().to_owned());
        if !self.kinds.borrow().contains_key(&kind) {
            let resource = self.discover(key.group(), key.kind()).await?;
            self.kinds.borrow_mut().insert(kind.clone(), resource);
        }
        let Some(Resource {
            root,
            plural,
            is_namespaced,
            is_custom,
        }) = self.kinds.borrow()[&kind].clone()
        else {
            return Ok(None);
        };
        // The names of roles may hold almost anything.
        let name =
            percent_encoding::utf8_percent_encode(key.name(), percent_encoding::NON_ALPHANUMERIC);
        let path = match is_namespaced {
            true => format!("{root}/namespaces/{}/{plural}/{name}", key.namespace()),
            false => format!("{root}/{plural}/{name}"),
        };
        Ok(self.api.find(&path).await?.map(|object| Found {
            path,
            object,
            is_custom,
        }))
    }

    async fn discover(&self, group: &str, kind: &str) -> Result<Option<Resource>> {
        let roots = match group {
            "" => vec!["/api/v1".to_owned()],
            _ => {
                let found: Value = self
                    .api
                    .find(&format!("/apis/{group}"))
                    .await?
                    .unwrap_or_default();
                items(&found["versions"])
                    .iter()
                    .map(|it| format!("/apis/{}", text(&it["groupVersion"])))
                    .collect()
            }
        };
        for root in roots {
            let listed: Value = self.api.find(&root).await?.unwrap_or_default();
            let is_it = |it: &&Value| it["kind"] == kind && !text(&it["name"]).contains('/');
            if let Some(resource) = items(&listed["resources"]).iter().find(is_it) {
                let plural = text(&resource["name"]).to_owned();
                let definition = format!("{DEFINITIONS}/{plural}.{group}");
                return Ok(Some(Resource {
                    is_custom: group.contains('.')
                        && self.api.find::<Value>(&definition).await?.is_some(),
                    is_namespaced: resource["namespaced"] == true,
                    root,
                    plural,
                }));
            }
        }
        Ok(None)
    }
}
