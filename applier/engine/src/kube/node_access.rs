//! The right by which each node's agent follows the other nodes' pod ranges. A kubelet may otherwise read only its own Node.

use anyhow::Result;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{api::Api, path};

const NAME: &str = "kbundle:pod-network";

pub async fn is_granted(api: &Api<'_>) -> Result<bool> {
    let (role, binding) = (
        path::all::<ClusterRole>().named(NAME),
        path::all::<ClusterRoleBinding>().named(NAME),
    );
    let (role, binding) = futures_util::try_join!(
        api.find::<IgnoredAny>(&role),
        api.find::<IgnoredAny>(&binding)
    )?;
    Ok(role.is_some() && binding.is_some())
}

pub async fn grant(api: &Api<'_>) -> Result<()> {
    let (metadata, group) = (json!({"name": NAME}), "rbac.authorization.k8s.io");
    let rule = json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]});
    api.put(
        &path::all::<ClusterRole>(),
        &json!({"metadata": metadata, "rules": [rule]}),
    )
    .await?;
    let binding = json!({
        "metadata": metadata,
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": NAME},
        "subjects": [{"apiGroup": group, "kind": "Group", "name": "system:nodes"}],
    });
    api.put(&path::all::<ClusterRoleBinding>(), &binding).await
}
