//! Proves a node by using it: starts a pod there, and reaches a Service, another node's pod and DNS from inside.
//!
//! It makes the same few requests for a node, however many others there are.

mod hops;
mod kubelets;
mod outcome;
mod pod;
mod request;
mod scheduling;

pub use kubelets::await_workers;
pub use outcome::{Failure, Gap, Hop, problem};
pub use request::Probe;
pub use scheduling::{Shown, prove as prove_scheduling};

/// Deletes what probes that were cut off have left in the cluster.
pub async fn sweep(api: &crate::kube::api::Api<'_>) -> anyhow::Result<()> {
    pod::sweep(api, None).await?;
    scheduling::sweep(api).await?;
    crate::kube::election::sweep(api).await
}
