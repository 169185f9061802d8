//! Finds a routing rule that plainly takes a range away from the main table. Where its effect is in doubt, the probe decides.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::checks::network::overlap;

/// The priority of such a rule, from the output of `ip rule` and `ip route show table all`.
pub fn diverts(rules: &str, routes: &str, range: IpNet) -> Option<u32> {
    let parse = |text: &str| match text {
        "default" => IpNet::new(range.addr(), 0).ok().map(|it| it.trunc()),
        _ => text
            .parse()
            .ok()
            .or(text.parse::<IpAddr>().ok().map(IpNet::from)),
    };
    let has_route = |table: &str, within: IpNet| {
        routes.lines().any(|line| {
            let words = Vec::from_iter(line.split_whitespace());
            let destination = words.iter().take(2).find_map(|it| parse(it));
            words.windows(2).any(|pair| pair == ["table", table])
                && words[0] != "throw"
                && destination.is_some_and(|it| overlap(it, range) && overlap(it, within))
        })
    };
    for rule in rules.lines() {
        let words = Vec::from_iter(rule.split_whitespace());
        let (priority, to, action) = match &words[..] {
            [priority, "from", "all", "to", to, action @ ..] => (priority, parse(to)?, action),
            [priority, "from", "all", action @ ..] => (priority, range, action),
            _ => continue,
        };
        let action = action.split(|word| *word == "proto").next()?;
        let takes_it = match action {
            ["lookup", "main", ..] if to.contains(&range) => return None,
            ["lookup", "local" | "main"] => false,
            ["lookup", table] => has_route(table, to),
            _ => matches!(action, ["blackhole" | "prohibit" | "unreachable"]),
        };
        if takes_it && overlap(to, range) {
            return priority.trim_end_matches(':').parse().ok();
        }
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_rule_whose_table_has_the_range_diverts_it() {
        let routes = "default via 192.0.2.1 dev eth1 table 100\n100.64.0.0/10 dev tailscale0 table 52\nthrow 10.0.0.0/8 table 7\n";
        let diverts = |rules: &str| {
            let rules = format!(
                "0:\tfrom all lookup local\n{rules}\n32766:\tfrom all lookup main\n32767:\tfrom all lookup 100\n"
            );
            super::diverts(&rules, routes, "10.244.0.0/16".parse().unwrap())
        };
        assert_eq!(
            diverts("90:\tfrom all to 10.0.0.0/8 lookup 100 proto static"),
            Some(90)
        );
        assert_eq!(
            diverts("91:\tfrom all to 10.244.3.0/24 blackhole"),
            Some(91)
        );
        for harmless in [
            "5270:\tfrom all lookup 52",
            "9:\tfrom all lookup 7",
            "9:\tfrom 192.0.2.7 lookup 100",
            "9:\tfrom all fwmark 0x1 lookup 100",
            "9:\tfrom all to 172.16.0.0/12 lookup 100",
            "8:\tfrom all to 10.244.0.0/16 lookup main\n9:\tfrom all lookup 100",
        ] {
            assert_eq!(diverts(harmless), None, "{harmless}");
        }
    }
}
