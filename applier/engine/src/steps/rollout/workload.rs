//! Gives a DaemonSet or a Deployment another image.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{kube::path::ApiPath, steps::context::ApplyContext, wait::until};

pub const IMAGE: &str = "/spec/template/spec/containers/0/image";

/// Keeps all else that people have set in the workload.
pub async fn set_image(run: &ApplyContext<'_>, path: &ApiPath, image: &str) -> Result<()> {
    until(async || {
        let mut workload: Value = run.api.get(path).await?;
        *workload
            .pointer_mut(IMAGE)
            .with_context(|| format!("{path} has no image"))? = image.into();
        let containers = &workload["spec"]["template"]["spec"]["containers"];
        let patch = json!({
            "metadata": {"resourceVersion": workload["metadata"]["resourceVersion"]},
            "spec": {"template": {"spec": {"containers": containers}}},
        });
        let is_done = run.api.patch(path, &patch).await?;
        Ok(is_done
            .then_some(())
            .ok_or_else(|| format!("something else keeps changing {path}")))
    })
    .await
}
