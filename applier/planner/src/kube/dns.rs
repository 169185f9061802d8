//! CoreDNS's pods and configuration.

use std::net::IpAddr;

/// An annotation on CoreDNS's pods: the digest of the Corefile that they were started for.
pub const IN_USE: &str = "kbundle/corefile";

pub fn digest(corefile: &str) -> String {
    kbundle_bundles::Digest::of(corefile).short()
}

/// kubeadm's Corefile without its `forward` block: CoreDNS does not start when there is no server to forward to.
pub fn without_forwarding(corefile: &str) -> String {
    let mut depth = 0;
    let keep = |line: &&str| {
        let inside = depth > 0 || line.trim_start().starts_with("forward ");
        if inside {
            depth = (depth + line.matches('{').count()).saturating_sub(line.matches('}').count());
        }
        !inside
    };
    corefile.split_inclusive('\n').filter(keep).collect()
}

/// A pod that is ready.
#[derive(Debug, Clone)]
pub struct Server {
    pub node: String,
    pub ip: IpAddr,
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_forward_block_goes() {
        let corefile = ".:53 {\n  errors\n  forward . /etc/resolv.conf {\n    max_concurrent 1000\n  }\n  cache 30\n}\n";
        assert_eq!(
            super::without_forwarding(corefile),
            ".:53 {\n  errors\n  cache 30\n}\n"
        );
    }
}
