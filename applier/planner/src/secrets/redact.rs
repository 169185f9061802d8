//! Hides secrets in a message, by their shape or by their value.

use std::sync::LazyLock;

use base64::{Engine, engine::general_purpose::STANDARD};
use kbundle_protocol::Secret;
use regex_lite::Regex;
use serde_json::json;

/// Hides anything shaped like a bootstrap token, a certificate key or a private key.
/// It goes by shape, so that it also catches those which kubeadm or an earlier run made.
pub fn redact(text: &str) -> String {
    static SECRET: LazyLock<Regex> = LazyLock::new(|| {
        let shapes = [
            r"(?<digest>(?:sha256:|/)[0-9a-f]{64})",
            r"\b[a-z0-9]{6}\.[a-z0-9]{16}\b",
            r"\b[0-9a-f]{64}\b",
            r"(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|$))",
            // Any PEM in base64, as kubeconfigs and Secrets hold it.
            r"LS0tLS1CRUdJTi[A-Za-z0-9+/=]+",
        ];
        Regex::new(&shapes.join("|")).expect("a valid pattern")
    });
    let hide = |found: &regex_lite::Captures| {
        found
            .name("digest")
            .map_or(Secret::HIDDEN, |digest| digest.as_str())
            .to_owned()
    };
    SECRET.replace_all(text, hide).into_owned()
}

/// Hides these values: as they are, in base64, as JSON quotes them, and line by line.
pub fn hide(secrets: &[Secret], text: &str) -> String {
    let secrets = secrets.iter().map(Secret::expose);
    let forms = secrets.flat_map(|it| {
        [
            STANDARD.encode(it),
            json!(it).to_string().trim_matches('"').to_owned(),
        ]
        .into_iter()
        .chain(it.lines().map(str::to_owned))
    });
    let mut forms = Vec::from_iter(forms.filter(|form| !form.trim().is_empty()));
    // Or a secret that holds another would be hidden only in part.
    forms.sort_by_key(|form| std::cmp::Reverse(form.len()));
    forms.iter().fold(text.to_owned(), |text, form| {
        text.replace(form, Secret::HIDDEN)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_go_and_digests_stay() {
        let hex = "0123456789abcdef".repeat(4);
        let text = format!(
            "--token abcdef.0123456789abcdef --certificate-key {hex} sha256:{hex} key-data: LS0tLS1CRUdJTiBFQw==\n\
             -----BEGIN EC PRIVATE KEY-----\nMHcC\n-----END EC PRIVATE KEY-----\nend"
        );
        let expected = format!(
            "--token [secret] --certificate-key [secret] sha256:{hex} key-data: [secret]\n[secret]\nend"
        );
        assert_eq!(redact(&text), expected);
    }
}
