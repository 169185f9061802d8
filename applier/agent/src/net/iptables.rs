//! An iptables chain of kbundle's own, reached from the end of a built-in one.

use anyhow::{Context, Result};

use super::{family::Family, repair::Repair, tool::Tool};

/// Seconds to wait for the lock that kube-proxy also takes.
const LOCK_WAIT: &str = "5";

#[derive(Clone, Copy)]
pub struct Chain {
    pub table: &'static str,
    pub parent: &'static str,
    pub name: &'static str,
}

#[derive(Clone)]
pub struct Iptables {
    name: &'static str,
    tool: Tool,
}

/// A chain's parent, as iptables lists it.
pub struct Parent {
    iptables: Iptables,
    chain: Chain,
    listing: Vec<String>,
}

impl Iptables {
    pub fn find(family: Family) -> Option<Self> {
        let name = match family {
            Family::V4 => "iptables",
            Family::V6 => "ip6tables",
        };
        Tool::find(name).map(|tool| Self { name, tool })
    }

    /// `None` where iptables cannot use the table: the kernel lacks it, or the site fills it with nft.
    pub fn parent_of(&self, chain: Chain) -> Result<Option<Parent>> {
        const UNUSABLE: [&str; 3] = ["is incompatible", "does not exist", "not supported"];
        match self.list(chain.table, chain.parent) {
            Ok(listing) => Ok(Some(Parent {
                iptables: self.clone(),
                chain,
                listing,
            })),
            Err(error)
                if UNUSABLE
                    .iter()
                    .any(|words| error.to_string().contains(words)) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn list(&self, table: &str, chain: &str) -> Result<Vec<String>> {
        let listing = self
            .tool
            .run(&["-w", LOCK_WAIT, "-t", table, "-S", chain], "")?;
        Ok(listing.lines().map(str::to_owned).collect())
    }

    fn restore(&self, script: &str) -> Result<()> {
        let name = format!("{}-restore", self.name);
        let restore =
            Tool::find(&name).with_context(|| format!("{name} is missing; install it"))?;
        restore
            .run(&["-w", LOCK_WAIT, "--noflush"], script)
            .map(drop)
    }
}

impl Parent {
    /// By its policy, or by its last rule.
    pub fn drops_by_default(&self) -> bool {
        self.listing
            .contains(&format!("-P {} DROP", self.chain.parent))
            || self.closing_rule().is_some()
    }

    /// The number of the site's last rule, if that turns every packet away.
    fn closing_rule(&self) -> Option<usize> {
        let prefix = format!("-A {} ", self.chain.parent);
        let rules = self
            .listing
            .iter()
            .filter_map(|line| line.strip_prefix(&prefix));
        let (index, last) = rules
            .filter(|rule| rule.strip_prefix("-j ") != Some(self.chain.name))
            .enumerate()
            .last()?;
        let words = shlex::split(last)?;
        let skipped = if last.starts_with("-m comment ") {
            4
        } else {
            0
        };
        matches!(words.get(skipped..)?, [verb, target, ..] if verb == "-j" && ["DROP", "REJECT"].contains(&&**target)).then_some(index + 1)
    }

    /// What it takes for the chain to hold `rules`, spelt as `iptables -S` spells them. With none, it should not exist.
    pub fn repair(self, rules: &[String]) -> Result<Option<Repair>> {
        let Chain {
            table,
            parent,
            name,
        } = self.chain;
        let jump = format!("{parent} -j {name}");
        let jumps = self
            .listing
            .iter()
            .filter(|line| **line == format!("-A {jump}"))
            .count();
        let rules: Vec<_> = rules
            .iter()
            .map(|rule| format!("-A {name} {rule}"))
            .collect();
        let closing = self.closing_rule();
        let is_reached = closing.is_none() || self.listing.last() != Some(&format!("-A {jump}"));
        let holds = if rules.is_empty() {
            jumps == 0
        } else {
            jumps == 1 && is_reached && self.iptables.list(table, name)?.iter().skip(1).eq(&rules)
        };
        if holds {
            return Ok(None);
        }

        // Declaring a chain creates or empties it.
        let mut script = vec![format!("*{table}"), format!(":{name} - [0:0]")];
        script.extend(vec![format!("-D {jump}"); jumps]);
        let state = if rules.is_empty() {
            script.push(format!("-X {name}"));
            "no longer wanted"
        } else {
            script.extend(rules);
            script.push(closing.map_or(format!("-A {jump}"), |number| {
                format!("-I {parent} {number} -j {name}")
            }));
            "missing or changed"
        };
        script.push("COMMIT\n".to_owned());
        let difference = format!("the {} chain {name} is {state}", self.iptables.name);
        Ok(Some(Repair::new(difference, move || {
            self.iptables.restore(&script.join("\n"))
        })))
    }
}
