//! Finds the nftables chains that plainly drop pods' traffic. Where a chain's effect is in doubt, the probe decides.

use ipnet::IpNet;

#[derive(Default)]
struct Chain<'a> {
    family: &'a str,
    table: &'a str,
    name: &'a str,
    /// Its hook and policy, and then its rules.
    lines: Vec<&'a str>,
}

/// For each such chain in the output of `nft list ruleset`: its name, and the commands that let these ranges pass.
/// With `opens_iptables`, the upkeep service deals with iptables' own.
pub fn closed(ruleset: &str, pods: &[IpNet], opens_iptables: bool) -> Vec<(String, String)> {
    let opening = |chain: Chain| {
        let name = format!("{} {} {}", chain.family, chain.table, chain.name);
        let mut commands = String::new();
        for range in pods {
            let ip = if range.addr().is_ipv6() { "ip6" } else { "ip" };
            for side in ["saddr", "daddr"]
                .iter()
                .filter(|_| [ip, "inet"].contains(&chain.family))
            {
                commands += &format!("\nnft insert rule {name} {ip} {side} {range} accept");
            }
        }
        (!commands.is_empty()).then_some((name, commands))
    };
    chains(ruleset)
        .into_iter()
        .filter(|it| it.is_closed() && !(opens_iptables && it.is_iptables()))
        .filter_map(opening)
        .collect()
}

fn chains(ruleset: &str) -> Vec<Chain<'_>> {
    let (mut chains, mut chain) = (Vec::new(), Chain::default());
    for line in ruleset.lines().map(str::trim) {
        match Vec::from_iter(line.split(' '))[..] {
            ["table", family, table, "{", ..] => (chain.family, chain.table) = (family, table),
            ["chain", name, "{"] => (chain.name, chain.lines) = (name, Vec::new()),
            ["}"] => chains.push(Chain {
                lines: std::mem::take(&mut chain.lines),
                ..chain
            }),
            ["comment", ..] => {}
            _ => chain.lines.push(line),
        }
    }
    chains
}

impl Chain<'_> {
    fn is_iptables(&self) -> bool {
        (self.table, self.name) == ("filter", "FORWARD") && self.family != "inet"
    }

    fn is_closed(&self) -> bool {
        let Some((head, rules)) = self
            .lines
            .split_first()
            .filter(|(head, _)| head.contains(" hook forward "))
        else {
            return false;
        };
        for rule in rules {
            let mut words = rule.split(' ');
            let may_pass = words
                .clone()
                .any(|it| ["accept", "goto", "jump", "queue", "return", "vmap"].contains(&it));
            let is_counter = |word: &&str| {
                ["counter", "packets", "bytes"].contains(word) || word.parse::<u64>().is_ok()
            };
            if words.find(|it| !is_counter(it)).is_some_and(|it| {
                ["drop", "reject"].contains(&it) || (it == "xt" && rule.contains("REJECT"))
            }) {
                return true;
            } else if may_pass && (!rule.starts_with("ct state") || rule.contains("new")) {
                return false;
            }
        }
        // Network add-ons append their own rules there.
        head.contains("policy drop") && !self.is_iptables()
    }
}

#[cfg(test)]
mod tests {
    fn closed(table: &str, policy: &str, rules: &str) -> Vec<(String, String)> {
        let ruleset = format!(
            "table {table} {{\n\tset s {{\n\t\ttype ipv4_addr\n\t}}\n\n\tchain forward {{\n\t\ttype filter hook forward priority filter; policy {policy};\n{rules}\t}}\n}}\n"
        );
        super::closed(&ruleset, &["10.244.0.0/16".parse().unwrap()], false)
    }

    #[test]
    fn only_a_chain_that_no_new_connection_can_pass_is_named() {
        let found = closed(
            "inet filter",
            "drop",
            "ct state established,related accept\n",
        );
        assert_eq!(found[0].0, "inet filter forward");
        assert!(
            found[0]
                .1
                .ends_with("nft insert rule inet filter forward ip daddr 10.244.0.0/16 accept")
        );
        assert_eq!(
            closed(
                "ip own",
                "accept",
                "counter packets 0 bytes 0 reject with icmp host-prohibited\naccept\n"
            )
            .len(),
            1
        );
        for (table, policy, rules) in [
            ("inet filter", "accept", "ip saddr 192.0.2.1 drop\n"),
            ("inet filter", "drop", "ip saddr 10.0.0.0/8 accept\n"),
            ("inet firewalld", "accept", "jump policies\nreject\n"),
            ("ip6 own", "drop", ""),
        ] {
            assert_eq!(closed(table, policy, rules), [], "{table} {rules}");
        }
    }
}
