//! Puts back pods' hostPorts after a flush of the packet rules. The runtime makes them only as a pod starts.

use std::{fs, io::Write, path::Path};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_protocol::paths;
use serde_json::Value;

use super::repair::Repair;
use crate::host::{command, files, process::Process};

/// Where the runtime keeps what it asked of the CNI plugins for each pod, and what they answered.
const RESULTS: &str = "/var/lib/cni/results";
/// Each backend of the portmap plugin names the sandbox in its rules.
const LISTINGS: [(&str, &[&str]); 4] = [
    ("iptables", IPTABLES),
    ("ip6tables", IPTABLES),
    ("nft", &["list", "table", "ip", "cni_hostport"]),
    ("nft", &["list", "table", "ip6", "cni_hostport"]),
];
const IPTABLES: &[&str] = &["-w", "5", "-t", "nat", "-S", "CNI-HOSTPORT-DNAT"];

/// A call of the portmap plugin.
struct Mapping {
    sandbox: String,
    interface: String,
    config: String,
}

pub fn repairs() -> Vec<Repair> {
    let mut mappings = Vec::from_iter(
        files::entries(Path::new(RESULTS))
            .iter()
            .filter_map(|it| Mapping::read(it)),
    );
    for (program, arguments) in LISTINGS {
        if !mappings.is_empty() {
            let rules = command::run(program, arguments).unwrap_or_default();
            mappings.retain(|it| !rules.contains(&it.sandbox));
        }
    }
    let repair = |it: Mapping| {
        Repair::new(
            format!("the hostPorts of the sandbox {} are missing", it.sandbox),
            move || it.restore(),
        )
    };
    mappings.into_iter().map(repair).collect()
}

impl Mapping {
    fn read(path: &Path) -> Option<Self> {
        let cached: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let asked = &cached["capabilityArgs"];
        asked["portMappings"].get(0)?;
        let network: Value =
            serde_json::from_slice(&BASE64_STANDARD.decode(cached["config"].as_str()?).ok()?)
                .ok()?;
        let mut config = network["plugins"]
            .as_array()?
            .iter()
            .find(|it| it["type"] == "portmap")?
            .clone();
        for (key, value) in [
            ("name", &network["name"]),
            ("cniVersion", &network["cniVersion"]),
            ("runtimeConfig", asked),
            ("prevResult", &cached["result"]),
        ] {
            config[key] = value.clone();
        }
        Some(Self {
            sandbox: cached["containerId"].as_str()?.to_owned(),
            interface: cached["ifName"].as_str()?.to_owned(),
            config: config.to_string(),
        })
    }

    /// Only for a pod that runs: the address of one that has ended may be another's now.
    fn restore(&self) -> Result<()> {
        let is_inside = |process: &Process| {
            process
                .cgroups()
                .iter()
                .any(|it| it.pathname.contains(&self.sandbox))
        };
        let Some(pod) = Process::all().find(is_inside) else {
            return Ok(());
        };
        let added = self.call("ADD", pod);
        if is_inside(&pod) {
            added
        } else {
            self.call("DEL", pod)
        }
    }

    fn call(&self, verb: &str, pod: Process) -> Result<()> {
        let plugins = Path::new(paths::CURRENT).join("cni");
        let mut portmap = command::new(plugins.join("portmap"));
        portmap
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", &self.sandbox)
            .env("CNI_IFNAME", &self.interface)
            .env("CNI_NETNS", pod.path("ns/net"))
            .env("CNI_PATH", plugins);
        command::fed(portmap, |mut input| input.write_all(self.config.as_bytes()))?
            .checked("portmap")
            .map(drop)
    }
}
