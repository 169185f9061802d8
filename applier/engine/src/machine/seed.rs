//! What cloud-init needs to let kbundle in, and what SSH needs to trust the guest.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use serde_json::json;

use super::output_of;

pub const USER: &str = "kbundle";
pub const HOSTNAME: &str = "kbundle-test";
/// These lie in the machine's directory.
pub const SEED: &str = "seed";
pub const USER_KEY: &str = "user-key";
pub const KNOWN_HOSTS: &str = "known-hosts";
pub const SSH_CONFIG: &str = "ssh-config";

/// The keys are of a kind that a guest in FIPS mode takes too.
pub fn write(directory: &Path) -> Result<()> {
    let generate = |name: &str| -> Result<[String; 2]> {
        let path = directory.join(name);
        output_of(
            Command::new("ssh-keygen")
                .args(["-q", "-t", "ecdsa", "-N", "", "-C", USER, "-f"])
                .arg(&path),
            "OpenSSH's client",
        )?;
        Ok([
            fs::read_to_string(&path)?,
            fs::read_to_string(path.with_extension("pub"))?,
        ])
    };
    let ([_, user], [host_private, host]) = (generate(USER_KEY)?, generate("host-key")?);
    let config = json!({
            "users": [{"name": USER, "shell": "/bin/sh", "sudo": "ALL=(ALL) NOPASSWD:ALL", "ssh_authorized_keys": [user.trim()]}],
            "ssh_keys": {"ecdsa_private": host_private, "ecdsa_public": host.trim()},
            "package_update": false,
        "package_upgrade": false,

    });
    fs::create_dir(directory.join(SEED))?;
    for (name, text) in [
        (
            format!("{SEED}/user-data"),
            format!("#cloud-config\n{config}\n"),
        ),
        (
            format!("{SEED}/meta-data"),
            json!({"instance-id": HOSTNAME, "local-hostname": HOSTNAME}).to_string(),
        ),
        (KNOWN_HOSTS.to_owned(), format!("* {host}")),
        (
            SSH_CONFIG.to_owned(),
            "PreferredAuthentications publickey\nUpdateHostKeys no\n".to_owned(),
        ),
    ] {
        fs::write(directory.join(name), text)
            .with_context(|| format!("writing in {}", directory.display()))?;
    }
    Ok(())
}
