//! Removes the packet-filter rules of kube-proxy, the kubelet and the CNI plugins, and nobody else's.

use anyhow::Result;

use crate::{net::tool::Tool, state::baseline::Baseline};

/// kube-proxy brings its own iptables, and may have chosen either kind.
const IPTABLES: [&str; 6] = [
    "iptables",
    "iptables-legacy",
    "iptables-nft",
    "ip6tables",
    "ip6tables-legacy",
    "ip6tables-nft",
];

/// Tells the cluster's chains from others.
struct Chains {
    /// Podman and nerdctl share the CNI plugins' chains. Their rules name their network.
    cni_is_shared: bool,
}

impl Chains {
    fn among(rules: &str) -> Self {
        let is_anothers = |rule: &str| {
            rule.contains("CNI-") && rule.contains("name: ") && !rule.contains("kbundle")
        };
        Self {
            cni_is_shared: rules.lines().any(is_anothers),
        }
    }

    fn is_ours(&self, chain: &str) -> bool {
        chain.starts_with("KUBE-")
            || chain.starts_with("KBUNDLE-")
            || (chain.starts_with("CNI-") && !self.cni_is_shared)
    }

    fn is_target_of(&self, rule: &str) -> bool {
        let mut words = rule.split_whitespace().rev();
        words.next().is_some_and(|target| self.is_ours(target))
            && words
                .next()
                .is_some_and(|verb| ["-j", "-g"].contains(&verb))
    }
}

/// Input for `iptables-restore --noflush`, from the output of `iptables-save`. Empty if there is nothing to remove.
pub fn removal(saved: &str) -> String {
    let chains = Chains::among(saved);
    let (mut script, mut table) = (String::new(), "");
    let (mut ours, mut jumps) = (Vec::new(), String::new());
    for line in saved.lines() {
        let chain_after = |prefix: &str| line.strip_prefix(prefix)?.split(' ').next();
        if line.starts_with('*') {
            table = line;
        } else if let Some(chain) = chain_after(":").filter(|chain| chains.is_ours(chain)) {
            ours.push(chain);
        } else if chain_after("-A ").is_some_and(|chain| !chains.is_ours(chain))
            && chains.is_target_of(line)
        {
            jumps += &format!("-D {}\n", &line[3..]);
        } else if line == "COMMIT" && !ours.is_empty() {
            // Declaring a chain empties it.
            let emptied: String = ours
                .iter()
                .map(|chain| format!(":{chain} - [0:0]\n"))
                .collect();
            let deleted: String = ours
                .drain(..)
                .map(|chain| format!("-X {chain}\n"))
                .collect();
            script += &format!(
                "{table}\n{emptied}{}{deleted}COMMIT\n",
                std::mem::take(&mut jumps)
            );
        }
    }
    script
}

/// Tries every kind, and returns how each went.
pub fn remove(baseline: &Baseline) -> Vec<Result<()>> {
    let with_iptables = |name: &str| {
        let tools = Tool::find(&format!("{name}-save")).zip(Tool::find(&format!("{name}-restore")));
        let Some((save, restore)) = tools else {
            return Ok(());
        };
        match removal(&save.run(&[], "")?) {
            script if script.is_empty() => Ok(()),
            script => restore.run(&["-w", "5", "--noflush"], &script).map(drop),
        }
    };
    let mut results = Vec::from(IPTABLES.map(with_iptables));
    results.extend([remove_nft_tables(baseline), remove_ip_sets()]);
    results
}

/// The nftables tables, each as `FAMILY NAME`.
pub fn nft_tables() -> Result<Vec<String>> {
    let listing =
        Tool::find("nft").map_or(Ok(String::new()), |nft| nft.run(&["list", "tables"], ""))?;
    Ok(listing
        .lines()
        .filter_map(|line| line.strip_prefix("table "))
        .map(str::to_owned)
        .collect())
}

fn remove_nft_tables(baseline: &Baseline) -> Result<()> {
    let Some(nft) = Tool::find("nft") else {
        return Ok(());
    };
    for table in nft_tables()? {
        let Some((family, name)) = table.split_once(' ') else {
            continue;
        };
        let is_shared =
            ["filter", "nat", "mangle", "raw"].contains(&name) && family.starts_with("ip");
        let is_new = baseline.was_node || !baseline.nft_tables.contains(&table);
        if name == "kube-proxy"
            || name.starts_with("kbundle-")
            || (is_shared
                && is_new
                && holds_only_ours(&nft.run(&["list", "table", family, name], "")?))
        {
            nft.run(&["delete", "table", family, name], "")?;
        }
    }
    Ok(())
}

/// For a table that iptables made. On a host without iptables the cluster's chains are still in it.
pub fn holds_only_ours(listing: &str) -> bool {
    let chains = Chains::among(listing);
    let mut in_ours = false;
    listing.lines().map(str::trim).all(|line| {
        let words: Vec<_> = line.split(' ').collect();
        match words[..] {
            [""] | ["}"] | ["#", ..] | ["table", ..] | ["type", .., "policy", "accept;"] => true,
            ["chain", name, "{"] => {
                in_ours = chains.is_ours(name);
                in_ours
                    || ["INPUT", "FORWARD", "OUTPUT", "PREROUTING", "POSTROUTING"].contains(&name)
            }
            _ => {
                in_ours
                    || words
                        .windows(2)
                        .any(|pair| pair[0] == "jump" && chains.is_ours(pair[1]))
            }
        }
    })
}

fn remove_ip_sets() -> Result<()> {
    let Some(ipset) = Tool::find("ipset") else {
        return Ok(());
    };
    let names = ipset.run(&["list", "-name"], "")?;
    let mut ours = names.lines().filter(|name| name.starts_with("KUBE-"));
    ours.try_for_each(|name| ipset.run(&["destroy", name], "").map(drop))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = r#"*raw
:OUTPUT ACCEPT [0:0]
COMMIT
*nat
:PREROUTING ACCEPT [0:0]
:CNI-HOSTPORT-DNAT - [0:0]
:DOCKER - [0:0]
:KUBE-SERVICES - [0:0]
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A PREROUTING -m comment --comment "not -j KUBE-SERVICES" -j DOCKER
-A PREROUTING -j CNI-HOSTPORT-DNAT
-A KUBE-SERVICES -j RETURN
COMMIT
"#;

    #[test]
    fn only_the_clusters_chains_and_the_jumps_to_them_go() {
        let expected = r#"*nat
:CNI-HOSTPORT-DNAT - [0:0]
:KUBE-SERVICES - [0:0]
-D PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-D PREROUTING -j CNI-HOSTPORT-DNAT
-X CNI-HOSTPORT-DNAT
-X KUBE-SERVICES
COMMIT
"#;
        assert_eq!(removal(SAVED), expected);
        let podman = r#"-A CNI-HOSTPORT-DNAT -m comment --comment "dnat name: \"podman\" id: \"1\"" -j CNI-DN-1"#;
        assert!(!removal(&SAVED.replace("-A KUBE-SERVICES -j RETURN", podman)).contains("CNI"));
    }

    #[test]
    fn a_table_with_a_rule_or_a_policy_of_the_sites_stays() {
        let table = "table ip filter {\n\tchain KUBE-FIREWALL {\n\t\tcounter drop\n\t}\n\n\tchain INPUT {\n\
                     \t\ttype filter hook input priority filter; policy accept;\n\t\tcounter jump KUBE-FIREWALL\n\t}\n}\n";
        assert!(holds_only_ours(table));
        assert!(!holds_only_ours(
            &table.replace("policy accept", "policy drop")
        ));
        assert!(!holds_only_ours(
            &table.replace("jump KUBE-FIREWALL", "drop")
        ));
    }
}
