//! Where objects are in the API.

use std::{fmt, time::Duration};

use anyhow::{Context, Result};
use kbundle_planner::kube::{ObjectKey, objects::text};
use kube_core::{
    ApiResource, DynamicObject, GroupVersionKind, Request, Resource,
    params::{GetParams, ListParams, WatchParams},
};
use serde_json::Value;

pub const SYSTEM: &str = "kube-system";

/// A collection or one of its objects, with a request's parameters.
#[derive(Debug, Clone, Default)]
pub struct ApiPath {
    collection: String,
    name: Option<String>,
    subresource: &'static str,
    selection: ListParams,
    options: Vec<String>,
}

/// The objects of a kind, in all namespaces.
pub fn all<K: Resource<DynamicType = ()>>() -> ApiPath {
    ApiPath::raw(K::url_path(&(), None))
}

pub fn within<K: Resource<DynamicType = ()>>(namespace: &str) -> ApiPath {
    ApiPath::raw(K::url_path(&(), Some(namespace)))
}

/// Those in `kube-system`.
pub fn system<K: Resource<DynamicType = ()>>() -> ApiPath {
    within::<K>(SYSTEM)
}

/// The object of this kind that has this metadata.
pub fn of<K: Resource<DynamicType = ()>>(metadata: &Value) -> ApiPath {
    within::<K>(text(&metadata["namespace"])).named(text(&metadata["name"]))
}

/// The objects of a kind that is known only at run time.
pub fn dynamic(resource: &ApiResource, namespace: Option<&str>) -> ApiPath {
    ApiPath::raw(DynamicObject::url_path(resource, namespace))
}

/// The same, for a kind of Kubernetes' own whose version is `v1`.
pub fn built_in(group: &str, kind: &str, namespace: Option<&str>) -> ApiPath {
    dynamic(
        &ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind)),
        namespace,
    )
}

pub fn workload(key: &ObjectKey) -> ApiPath {
    built_in(key.group(), key.kind(), Some(key.namespace())).named(key.name())
}

impl ApiPath {
    /// A path that holds no objects, such as one for discovery.
    pub fn raw(path: impl Into<String>) -> Self {
        Self {
            collection: path.into(),
            ..Self::default()
        }
    }

    pub fn named(self, name: impl fmt::Display) -> Self {
        Self {
            name: Some(name.to_string()),
            ..self
        }
    }

    pub fn subresource(self, subresource: &'static str) -> Self {
        Self {
            subresource,
            ..self
        }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self {
            selection: self.selection.labels(selector),
            ..self
        }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self {
            selection: self.selection.fields(selector),
            ..self
        }
    }

    /// The pods on one node, or on all.
    pub fn on_node(self, node: Option<&str>) -> Self {
        match node {
            Some(node) => self.fields(&format!("spec.nodeName={node}")),
            None => self,
        }
    }

    pub fn limit(self, items: u32) -> Self {
        Self {
            selection: self.selection.limit(items),
            ..self
        }
    }

    pub fn is_limited(&self) -> bool {
        self.selection.limit.is_some()
    }

    /// The page that this token from the one before leads to.
    pub fn page(self, token: &str) -> Self {
        Self {
            selection: self.selection.continue_token(token),
            ..self
        }
    }

    /// Adds a parameter as `KEY=VALUE`, which must need no escaping.
    pub fn with(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// The whole collection that this lies in.
    pub fn collection(&self) -> Self {
        Self::raw(&self.collection)
    }

    /// The watch for changes to these objects after a version of their collection.
    pub fn watch_url(&self, version: &str, length: Duration) -> Result<String> {
        let named = self.name.as_ref();
        let parameters = WatchParams {
            label_selector: self.selection.label_selector.clone(),
            field_selector: named
                .map(|name| format!("metadata.name={name}"))
                .or(self.selection.field_selector.clone()),
            timeout: Some(length.as_secs().try_into()?),
            bookmarks: false,
            ..WatchParams::default()
        };
        let request = Request::new(&self.collection).watch(&parameters, version)?;
        Ok(request.uri().to_string())
    }

    /// An empty name is an error, since the request would go to the whole collection.
    pub fn url(&self) -> Result<String> {
        let collection = Request::new(&self.collection);
        let request = match &self.name {
            Some(name) => collection.get(name, &GetParams::default()),
            None => collection.list(&self.selection),
        };
        let request =
            request.with_context(|| format!("addressing an object in {}", self.collection))?;
        let uri = request.uri();
        let parameters = uri
            .query()
            .unwrap_or_default()
            .split('&')
            .chain(self.options.iter().map(String::as_str));
        let query = Vec::from_iter(parameters.filter(|it| !it.is_empty())).join("&");
        let mark = if query.is_empty() { "" } else { "?" };
        Ok(format!("{}{}{mark}{query}", uri.path(), self.subresource))
    }
}

impl fmt::Display for ApiPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.collection)?;
        self.name.iter().try_for_each(|name| write!(f, "/{name}"))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{core::v1::Pod, rbac::v1::ClusterRole};

    use super::*;

    #[test]
    fn names_and_selectors_stay_text() {
        let pods = system::<Pod>()
            .labels("a=b&c")
            .on_node(Some("w1"))
            .with("timeout=4s");
        assert_eq!(
            pods.url().unwrap(),
            "/api/v1/namespaces/kube-system/pods?fieldSelector=spec.nodeName%3Dw1&labelSelector=a%3Db%26c&timeout=4s"
        );
        let role = all::<ClusterRole>().named("a b?c");
        assert_eq!(
            role.url().unwrap(),
            "/apis/rbac.authorization.k8s.io/v1/clusterroles/a%20b%3Fc"
        );
        assert!(system::<Pod>().named("").url().is_err());
    }
}
