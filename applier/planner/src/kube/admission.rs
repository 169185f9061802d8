//! The names of kbundle's admission policies.

use kbundle_bundles::Digest;

pub const NETWORK_POLICIES: &str = "kbundle-network-policies";
pub const NETWORK_POLICY_REMEDY: &str = "bundle an add-on that enforces them and give it `network-policy = true`, \
    or set `network-policy = \"ignore\"` under [cluster] in the inventory";

/// The name of the policy that keeps a removed node out.
pub fn fence_name(node: &str) -> String {
    format!("kbundle-removed-{}", Digest::of(node).short())
}
