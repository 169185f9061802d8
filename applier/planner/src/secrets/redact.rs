//! Hides text that has the shape of a secret.

use std::sync::LazyLock;

use regex_lite::Regex;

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
            .map_or("[secret]", |digest| digest.as_str())
            .to_owned()
    };
    SECRET.replace_all(text, hide).into_owned()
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
