//! The admission policies by which the API refuses what would not work.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::{
    admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
    networking::v1::NetworkPolicy,
};
use kbundle_planner::kube::{
    admission::{NETWORK_POLICIES, NETWORK_POLICY_REMEDY, fence_name},
    objects::{items, text},
};
use serde_json::{Value, json};

use super::{
    api::Api,
    path::{self, ApiPath},
};
use crate::wait::until;

/// Policies, and then their bindings.
fn collections() -> [ApiPath; 2] {
    [
        path::all::<ValidatingAdmissionPolicy>(),
        path::all::<ValidatingAdmissionPolicyBinding>(),
    ]
}

/// The names of kbundle's that are in force.
pub async fn names(api: &Api<'_>) -> Result<BTreeSet<String>> {
    let path = path::all::<ValidatingAdmissionPolicyBinding>()
        .labels("app.kubernetes.io/managed-by=kbundle");
    let bindings = api.find::<Value>(&path).await?.unwrap_or_default();
    Ok(items(&bindings["items"])
        .iter()
        .map(|it| text(&it["metadata"]["name"]).to_owned())
        .collect())
}

/// The spec of a policy that refuses what `rule` matches, unless `allowed` is true of it.
pub fn refusal(rule: Value, allowed: &str, message: &str) -> Value {
    json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": allowed, "message": message}]})
}

fn creation(group: &str, resource: &str) -> Value {
    json!({"apiGroups": [group], "apiVersions": ["*"], "operations": ["CREATE"], "resources": [resource]})
}

pub async fn enforce(api: &Api<'_>, name: &str, policy: Value) -> Result<()> {
    let specs = [
        policy,
        json!({"policyName": name, "validationActions": ["Deny"]}),
    ];
    for (collection, spec) in collections().iter().zip(specs) {
        let metadata = json!({"name": name, "labels": {"app.kubernetes.io/managed-by": "kbundle"}});
        api.put(collection, &json!({"metadata": metadata, "spec": spec}))
            .await?;
    }
    Ok(())
}

/// The binding goes last, since it is what a later run looks for.
pub async fn lift(api: &Api<'_>, name: &str) -> Result<()> {
    for collection in collections() {
        api.delete(&collection.named(name)).await?;
    }
    Ok(())
}

/// Returns once the API acts on it.
pub async fn set_network_policies_refused(api: &Api<'_>, refused: bool) -> Result<()> {
    let message = format!(
        "this cluster's pod network enforces no NetworkPolicy, so this one would protect nothing; {NETWORK_POLICY_REMEDY}; then run `kbundle apply`"
    );
    match refused {
        true => {
            enforce(
                api,
                NETWORK_POLICIES,
                refusal(
                    creation("networking.k8s.io", "networkpolicies"),
                    "false",
                    &message,
                ),
            )
            .await?
        }
        false => lift(api, NETWORK_POLICIES).await?,
    }
    let trial = json!({"metadata": {"generateName": "kbundle-"}, "spec": {"podSelector": {}}});
    until(async || {
        let path = &path::system::<NetworkPolicy>().with("dryRun=All");
        Ok(match api.try_create(path, &trial).await? {
            Ok(_) if refused => Err("the API still takes a NetworkPolicy".to_owned()),
            Err(refusal) if !refused && refusal.contains(NETWORK_POLICIES) => Err(refusal),
            _ => Ok(()),
        })
    })
    .await
}

/// Keeps a removed node from registering. A host that was not cleaned still has its kubelet's certificate, and its old pod range.
pub async fn fence(api: &Api<'_>, node: &str) -> Result<()> {
    let name = fence_name(node);
    let message = format!(
        "the node {node} was removed; join it again with `kbundle apply`, or delete the ValidatingAdmissionPolicyBinding {name}"
    );
    let allowed = format!("object.metadata.name != {}", json!(node));
    enforce(
        api,
        &name,
        refusal(creation("", "nodes"), &allowed, &message),
    )
    .await
}
