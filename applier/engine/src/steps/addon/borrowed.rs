//! Gives back the fields that an add-on has set in others' objects.

use anyhow::{Result, bail};
use kbundle_bundles::Digest;
use kbundle_planner::{
    addons::{fields, managers},
    kube::objects::text,
};
use serde_json::{Value, json};

use crate::kube::{api::Api, resources::Found};

/// The field manager of the values that are put back.
const RESTORER: &str = "before-kbundle";

/// Puts back those of the values whose fields the add-on still holds.
pub async fn put_back(api: &Api<'_>, manager: &str, found: &Found, values: &Value) -> Result<()> {
    let values = fields::unkeyed(&fields::within(
        values,
        &fields::owned(&found.object, manager),
    ));
    // A manager that applied twice would drop its first fields.
    let manager = format!(
        "{RESTORER}-{}",
        Digest::of(text(&found.object["metadata"]["resourceVersion"])).short()
    );
    if values.is_object()
        && let Err(refusal) = api
            .try_apply(&found.path, &manager, &named(&found.object, values))
            .await?
    {
        bail!(refusal);
    }
    Ok(())
}

/// Puts back the values that it replaced, and takes out the fields that it added.
pub async fn give_up(
    api: &Api<'_>,
    manager: &str,
    found: &Found,
    replaced: Option<&Value>,
) -> Result<()> {
    let Found { path, object, .. } = found;

    put_back(api, manager, found, replaced.unwrap_or(&Value::Null)).await?;
    // Without a note of the values before, or where the object cannot do without them, its fields stay as they are.
    if replaced.is_none()
        || api
            .try_apply(path, manager, &named(object, json!({})))
            .await?
            .is_err()
    {
        let live: Value = api.get(path).await?;
        let others = managers::entries(&live)
            .iter()
            .filter(|entry| entry["manager"] != manager && entry["manager"] != managers::COMMON);
        let others = Some(Vec::from_iter(others.cloned()))
            .filter(|it| !it.is_empty())
            .unwrap_or(vec![json!({})]);
        api.patch(path, &json!({"metadata": {"managedFields": others}}))
            .await?;
    }
    Ok(())
}

fn named(object: &Value, mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = (object["apiVersion"].clone(), object["kind"].clone());
    fields["metadata"]["name"] = object["metadata"]["name"].clone();
    fields
}
