//! Finds any kind of object in the API, by the name that an add-on's note has for it.

use std::{cell::RefCell, collections::BTreeMap};

use anyhow::Result;
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList},
};
use kbundle_planner::kube::{
    ObjectKey,
    objects::{self, text},
};
use kube_core::{ApiResource, GroupVersionKind};
use serde_json::Value;

use super::{
    api::Api,
    path::{self, ApiPath},
};

pub fn definition(name: &str) -> ApiPath {
    path::all::<CustomResourceDefinition>().named(name)
}

/// An object that exists.
pub struct Found {
    pub path: ApiPath,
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
    api: ApiResource,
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
            api,
            is_namespaced,
            is_custom,
        }) = self.kinds.borrow()[&kind].clone()
        else {
            return Ok(None);
        };
        let path = path::dynamic(&api, is_namespaced.then(|| key.namespace())).named(key.name());
        Ok(self.api.find(&path).await?.map(|object| Found {
            path,
            object,
            is_custom,
        }))
    }

    async fn discover(&self, group: &str, kind: &str) -> Result<Option<Resource>> {
        let (root, versions) = match group {
            "" => ("/api".to_owned(), vec!["v1".to_owned()]),
            _ => {
                let root = format!("/apis/{group}");
                let found: APIGroup = self
                    .api
                    .find(&ApiPath::raw(&root))
                    .await?
                    .unwrap_or_default();
                (
                    root,
                    found.versions.into_iter().map(|it| it.version).collect(),
                )
            }
        };
        for version in versions {
            let listed: APIResourceList = self
                .api
                .find(&ApiPath::raw(format!("{root}/{version}")))
                .await?
                .unwrap_or_default();
            if let Some(resource) = listed
                .resources
                .iter()
                .find(|it| it.kind == kind && !it.name.contains('/'))
            {
                let definition = definition(&format!("{}.{group}", resource.name));
                return Ok(Some(Resource {
                    api: ApiResource::from_gvk_with_plural(
                        &GroupVersionKind::gvk(group, &version, kind),
                        &resource.name,
                    ),
                    is_namespaced: resource.namespaced,
                    is_custom: group.contains('.')
                        && self.api.find::<Value>(&definition).await?.is_some(),
                }));
            }
        }
        Ok(None)
    }
}
