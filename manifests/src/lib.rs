//! The files people write: `kbundle.toml` and `hosts.toml`.
