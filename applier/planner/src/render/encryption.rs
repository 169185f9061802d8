//! The API server's key for Secrets at rest.

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_protocol::{HostFile, paths};
use serde_json::json;

use crate::text;

/// The first provider writes. The second reads what an earlier attempt at the cluster stored in the clear.
pub fn config(key: [u8; 32]) -> HostFile {
    let secretbox =
        json!({"secretbox": {"keys": [{"name": "key1", "secret": BASE64_STANDARD.encode(key)}]}});
    let config = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [secretbox, {"identity": {}}]}],
    });
    HostFile::private(paths::ENCRYPTION_CONFIG, text::json(&config))
}
