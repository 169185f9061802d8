//! Carries an audit log over: its flags, and a policy that `init` writes beside the inventory.

use super::{draft::Draft, reason::Reason, tree::Tree};
use crate::inventory::audit_log;

pub const POLICY_FILE: &str = "audit-policy.yaml";
const POLICY_ON_HOSTS: &str = "/etc/kubernetes/audit-policy/policy.yaml";

const HEAD: &str = "apiVersion: audit.k8s.io/v1\nkind: Policy\n";
const RULES: &str = "\
# Who did what to which object, without its content. Put your former rules here if you need more.
omitStages: [RequestReceived]
rules:
  - level: None
    nonResourceURLs: [/healthz*, /livez*, /readyz*]
  - level: Metadata
";

/// What another installer says of its audit log. Whatever is empty gets a default.
#[derive(Default)]
pub struct Audit {
    /// On the host.
    pub path: Tree,
    /// Its days, its files, and the megabytes of each.
    pub retention: [Tree; 3],
    /// The policy's list of rules, as YAML.
    pub rules: Tree,
}

impl Audit {
    pub fn carry_over(self, draft: &mut Draft) {
        let [days, files, size] = self.retention;
        for (key, default, from) in [
            ("api-server.args.audit-log-path", audit_log::PATH, self.path),
            ("api-server.args.audit-log-maxage", audit_log::DAYS, days),
            (
                "api-server.args.audit-log-maxbackup",
                audit_log::FILES,
                files,
            ),
            (
                "api-server.args.audit-log-maxsize",
                audit_log::MEGABYTES,
                size,
            ),
            (
                "api-server.args.audit-policy-file",
                POLICY_ON_HOSTS,
                Tree::default(),
            ),
        ] {
            draft.cluster.insert(key, default.into());
            draft.set_cluster(key, from);
        }
        let own = self.rules.value.as_str();
        let rules = match own.filter(|_| self.rules.to_toml().is_some() && !self.rules.is_empty()) {
            Some(rules) => format!("rules:\n{}\n", rules.trim_end()),
            None => {
                let lost = match self.rules.is_empty() {
                    true => "the former audit policy",
                    false => &self.rules.path,
                };
                draft.leave(
                    Reason::Important,
                    format!("{lost}: {POLICY_FILE} logs only metadata"),
                );
                RULES.to_owned()
            }
        };
        draft.audit_policy = Some(format!("{HEAD}{rules}"));
    }
}

/// The value of `api-server.files` that takes the policy to the control planes.
pub fn mounted_files() -> toml::Value {
    let file = [("from", POLICY_FILE), ("to", POLICY_ON_HOSTS)];
    let file = toml::Table::from_iter(file.map(|(key, it)| (key.to_owned(), it.into())));
    vec![file].into()
}
