//! The files from which the agent's service restores what a reboot loses.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use crate::Network;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct SystemSettings {
    pub modules: Vec<String>,
    pub sysctls: BTreeMap<String, String>,
    pub swap_off: bool,
    /// For pods, while the host has none of its own. With `None`, no resolver file is kept for them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub borrowed_name_servers: Option<Vec<IpAddr>>,
    /// Without its pod routes, which are known later and have their own file.
    pub network: Network,
}

/// The line that kbundle keeps in `/etc/hosts`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApiName {
    pub name: String,
    pub address: IpAddr,
}
