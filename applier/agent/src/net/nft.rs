//! An nftables table of kbundle's own, compared and replaced as a whole.

use anyhow::Result;
use kbundle_bundles::Digest;

use super::{family::Family, tool::Tool};

pub struct Table {
    pub family: Family,
    pub name: String,
    /// With no chains, the table should not exist.
    pub chains: Vec<Chain>,
}

pub struct Chain {
    pub name: &'static str,
    /// Such as `type nat hook output priority -100`.
    pub hook: &'static str,
    pub rules: Vec<String>,
}

/// The word for a family, both in a table's name and in an address match.
pub fn keyword(family: Family) -> &'static str {
    match family {
        Family::V4 => "ip",
        Family::V6 => "ip6",
    }
}

impl Table {
    /// Whether the kernel has exactly this table.
    pub fn holds(&self, nft: &Tool) -> Result<bool> {
        match nft.run(&["list", "table", keyword(self.family), &self.name], "") {
            Ok(listing) => Ok(self.matches(&listing)),
            Err(error) if error.to_string().contains("No such file or directory") => {
                Ok(self.chains.is_empty())
            }
            Err(error) => Err(error),
        }
    }

    /// Replaces the table in one transaction, so no packet meets half of it.
    pub fn write(&self, nft: &Tool) -> Result<()> {
        nft.run(&["-f", "-"], &self.script()).map(drop)
    }

    fn script(&self) -> String {
        let table = format!("table {} {}", keyword(self.family), self.name);
        // Adding first makes the deletion succeed whether or not the table exists.
        let mut script = format!("add {table}\ndelete {table}\n");
        if self.chains.is_empty() {
            return script;
        }
        let mark = self.mark();
        script += &format!("{table} {{\n");
        for chain in &self.chains {
            script += &format!("chain {} {{\n{}; policy accept;\n", chain.name, chain.hook);
            for rule in &chain.rules {
                script += &format!("{rule} {mark}\n");
            }
            script += "}\n";
        }
        script + "}\n"
    }

    /// Versions of nft print one rule differently, so every rule carries a digest of the table to be known by.
    fn mark(&self) -> String {
        let describe = |chain: &Chain| {
            let rules = chain.rules.join("\n");
            format!("{}\n{}\n{rules}\n\n", chain.name, chain.hook)
        };
        let table: String = self.chains.iter().map(describe).collect();
        format!("comment \"kbundle {}\"", Digest::of(table).short())
    }

    fn matches(&self, listing: &str) -> bool {
        let is_frame = |line: &str| {
            matches!(line, "" | "}") || line.ends_with('{') || line.ends_with("policy accept;")
        };
        let rules: Vec<_> = listing
            .lines()
            .map(str::trim)
            .filter(|line| !is_frame(line))
            .collect();
        let mark = self.mark();
        !self.chains.is_empty()
            && rules.len()
                == self
                    .chains
                    .iter()
                    .map(|chain| chain.rules.len())
                    .sum::<usize>()
            && rules.iter().all(|rule| rule.ends_with(&mark))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(rules: &[&str]) -> Table {
        let rules = rules.iter().map(ToString::to_string).collect();
        let chain = Chain {
            name: "out",
            hook: "type filter hook output priority 0",
            rules,
        };
        Table {
            family: Family::V4,
            name: "test".into(),
            chains: vec![chain],
        }
    }

    fn listing(rules: &[String]) -> String {
        let hook = "type filter hook output priority filter; policy accept;";
        format!(
            "table ip test {{\n\tchain out {{\n\t\t{hook}\n\t\t{}\n\t}}\n}}\n",
            rules.join("\n\t\t")
        )
    }

    #[test]
    fn a_listing_matches_only_with_all_rules_and_no_others() {
        let wanted = table(&["counter", "accept"]);
        let ours = |rule: &str| format!("{rule} {}", wanted.mark());
        let whole = listing(&[ours("counter packets 0"), ours("accept")]);

        assert!(wanted.matches(&whole));
        assert!(!table(&["counter", "drop"]).matches(&whole));
        assert!(!wanted.matches(&listing(&[ours("accept")])));
        assert!(!wanted.matches(&listing(&["drop".into(), ours("counter"), ours("accept")])));
        assert!(!wanted.matches(&whole.replace("policy accept", "policy drop")));
    }
}
