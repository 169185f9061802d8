//! Finds any kind of object in the API, by the name that an add-on's note has for it.

use std::{cell::RefCell, collections::BTreeMap};

use anyhow::Result;
use kbundle_planner::kube::{
    ObjectKey,
    objects::{self, items, text},
};
use serde_json::Value;

use super::api::Api;

pub const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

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
        let name = objects::full_name(&self.object);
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
