//! What a lab has used so far, and the speed of its operator's link.

use std::{fs, thread};

use serde_json::Value;

use crate::{Lab, Run};

impl Lab {
    /// The processor time of the operator and all hosts.
    pub fn cpu_seconds(&self) -> f64 {
        self.site.cgroup.cpu_seconds()
    }

    /// The bytes that have left the operator, headers included. Those between hosts are not counted.
    pub fn bytes_sent(&self) -> u64 {
        let mut show = self.command("ip");
        show.args(["-json", "-stats", "link", "show", "lab"]);
        let links: Value = serde_json::from_str(&show.run().text()).unwrap();
        links[0]["stats64"]["tx"]["bytes"].as_u64().unwrap()
    }

    /// Limits what the operator sends. Hosts still reach each other at full speed.
    pub fn limit_link(&self, megabits: u32) {
        let limit =
            format!("qdisc replace dev lab root tbf rate {megabits}mbit burst 256kb latency 100ms");
        self.command("tc").args(limit.split(' ')).run().success();
    }
}

pub fn machine() -> String {
    let field = |file: &str, label: &str| {
        let text = fs::read_to_string(file).unwrap();
        let line = text.lines().find(|line| line.starts_with(label));
        let value = line.and_then(|line| line.split_once(':'));
        value
            .map_or("unknown", |(_, value)| value.trim())
            .to_owned()
    };
    format!(
        "{} cores of {}, {} of memory, Linux {}",
        thread::available_parallelism().unwrap(),
        field("/proc/cpuinfo", "model name"),
        field("/proc/meminfo", "MemTotal"),
        fs::read_to_string("/proc/sys/kernel/osrelease")
            .unwrap()
            .trim(),
    )
}
