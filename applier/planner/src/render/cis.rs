//! What `profile = "cis"` sets.

use kbundle_manifests::inventory::{Profile, audit_log};
use kbundle_protocol::HostFile;
use serde_json::{Value, json};

use crate::{model::DesiredState, text};

pub const AUDIT_POLICY: &str = "/etc/kubernetes/audit/policy.json";

const CIPHERS: &str = "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,\
    TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,\
    TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256";

pub const API_SERVER: [(&str, &str); 8] = [
    ("audit-log-maxage", audit_log::DAYS),
    ("audit-log-maxbackup", audit_log::FILES),
    ("audit-log-maxsize", audit_log::MEGABYTES),
    ("audit-log-path", audit_log::PATH),
    ("audit-policy-file", AUDIT_POLICY),
    ("profiling", "false"),
    ("service-account-extend-token-expiration", "false"),
    ("tls-cipher-suites", CIPHERS),
];
pub const CONTROLLER_MANAGER: [(&str, &str); 2] = [
    ("profiling", "false"),
    ("terminated-pod-gc-threshold", "1000"),
];
pub const SCHEDULER: [(&str, &str); 1] = [("profiling", "false")];

/// With `protectKernelDefaults`, the kubelet demands these and does not set them itself.
pub const SYSCTLS: [(&str, &str); 6] = [
    ("kernel.keys.root_maxbytes", "25000000"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
];

pub fn is_on(desired: &DesiredState) -> bool {
    desired.settings.record.profile == Some(Profile::Cis)
}

pub fn kubelet() -> Value {
    json!({
        "protectKernelDefaults": true,
        "readOnlyPort": 0,
        "podPidsLimit": 4096,
        "seccompDefault": true,
        "tlsCipherSuites": CIPHERS.split(',').collect::<Vec<_>>(),
    })
}

/// Who did what to which object, and never its content, which may be secret.
pub fn audit_policy(desired: &DesiredState) -> Option<HostFile> {
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*"]},
            {"level": "None", "verbs": ["get", "update"], "resources": [{"group": "coordination.k8s.io", "resources": ["leases"]}]},
            {"level": "Metadata"},
        ],
    });
    is_on(desired).then(|| HostFile::private(AUDIT_POLICY, text::json(&policy)))
}
