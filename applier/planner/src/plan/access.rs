//! The plan of `kubeconfig --user`: the binding that gives a person a role.
//!
//! A certificate cannot be revoked. So a binding names a random group, which the person's certificates carry:
//! once that binding is gone, no later one brings them back to life.

use std::{fmt, str::FromStr};

use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, Subject};
use serde_json::{Value, json};

use super::{Plan, Work};

const PREFIX: &str = "kbundle:user:";
const GROUP_PREFIX: &str = "kbundle:grant:";
pub const ROLES: [&str; 4] = ["view", "edit", "admin", "cluster-admin"];

/// A name that a certificate and a binding can both have, and that is none of Kubernetes' own.
#[derive(Debug, Clone)]
pub struct UserName(String);

impl FromStr for UserName {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let is_plain = |c: char| c.is_alphanumeric() || "@._-+".contains(c);
        if name.is_empty() || name.chars().count() > 64 || !name.chars().all(is_plain) {
            Err("give up to 64 letters, digits and `@._-+`")
        } else if name.starts_with("kube-") || name.starts_with("kubernetes-") {
            Err("Kubernetes' own users have such names: give a person's")
        } else {
            Ok(Self(name.to_owned()))
        }
    }
}

impl fmt::Display for UserName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl UserName {
    /// By name, or by the group that the user's kubeconfigs carry.
    pub fn is_among(&self, subjects: Option<&[Subject]>, grant: Option<&Grant>) -> bool {
        subjects.into_iter().flatten().any(|it| match &*it.kind {
            "User" => it.name == self.0,
            "Group" => grant.is_some_and(|grant| grant.group == it.name),
            _ => false,
        })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub user: String,
    pub role: String,
    pub group: String,
}

impl Grant {
    pub fn new(user: &UserName, role: &str, random: &str) -> Self {
        Self {
            user: user.to_string(),
            role: role.to_owned(),
            group: format!("{GROUP_PREFIX}{random}"),
        }
    }

    /// `None` for a binding that kbundle has not made.
    pub fn of(binding: &ClusterRoleBinding) -> Option<Self> {
        let user = binding.metadata.name.as_ref()?.strip_prefix(PREFIX)?;
        let group = binding
            .subjects
            .iter()
            .flatten()
            .find(|it| it.kind == "Group" && it.name.starts_with(GROUP_PREFIX))?;
        Some(Self {
            user: user.to_owned(),
            role: binding.role_ref.name.clone(),
            group: group.name.clone(),
        })
    }

    /// The name of its ClusterRoleBinding.
    pub fn name(&self) -> String {
        format!("{PREFIX}{}", self.user)
    }

    pub fn binding(&self) -> Value {
        let rbac = "rbac.authorization.k8s.io";
        json!({
            "metadata": {"name": self.name()},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": self.role},
            "subjects": [{"apiGroup": rbac, "kind": "Group", "name": self.group}],
        })
    }
}

pub enum Task<'a> {
    Unbind(&'a Grant),
    Bind(&'a Grant),
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        None
    }
}

/// A person has one role at most.
pub fn plan<'a>(present: Option<&'a Grant>, wanted: Option<&'a Grant>) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    if present == wanted {
        return plan;
    }
    let unbound = present.map(|grant| plan.add(Task::Unbind(grant), []));
    if let Some(step) = unbound.map(|id| &mut plan.steps[id]) {
        step.details =
            vec!["the kubeconfigs that were made with it lose their rights for good".to_owned()];
        step.deletes = vec!["a person's role".to_owned()];
        // Whoever revokes has asked for just this.
        step.disruptive = wanted.is_some();
    }
    if let Some(grant) = wanted {
        plan.add(Task::Bind(grant), [unbound]);
    }
    plan
}
