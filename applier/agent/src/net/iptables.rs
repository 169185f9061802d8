//! An iptables chain of kbundle's own, reached from a built-in one: at its end, or before a rule that turns all away.

use std::fs;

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
    pub name: String,
    tool: Tool,
}

/// A chain's parent, as iptables lists it.
pub struct Parent {
    iptables: Iptables,
    chain: Chain,
    listing: Vec<String>,
    /// The position of the site's first rule that turns every packet away.
    closing: Option<usize>,
}

impl Iptables {
    pub fn find(family: Family) -> Option<Self> {
        Self::named(match family {
            Family::V4 => "iptables".to_owned(),
            Family::V6 => "ip6tables".to_owned(),
        })
    }

    fn named(name: String) -> Option<Self> {
        Tool::find(&name).map(|tool| Self { name, tool })
    }

    /// The other backend, where it may have this table. The kernel heeds the rules of both.
    pub fn other_backend(&self, table: &str) -> Option<Self> {
        // To list a legacy table would load it.
        let names = self.name.replace("tables", "_tables_names");
        let has_legacy = fs::read_to_string(format!("/proc/thread-self/net/{names}"))
            .is_ok_and(|it| it.contains(table));
        let variant = |backend| Self::named(format!("{}-{backend}", self.name));
        let mut variants = variant("nft")
            .into_iter()
            .chain(variant("legacy").filter(|_| has_legacy));
        variants.find(|it| !it.tool.is(&self.tool))
    }

    pub fn has_chain(&self, table: &str, chain: &str) -> bool {
        self.list(table, chain).is_ok()
    }

    /// `None` where iptables cannot use the table: the kernel lacks it, or the site fills it with nft.
    pub fn parent_of(&self, chain: Chain) -> Result<Option<Parent>> {
        const UNUSABLE: [&str; 3] = ["is incompatible", "does not exist", "not supported"];
        match self.list(chain.table, chain.parent) {
            Ok(listing) => Ok(Some(Parent {
                iptables: self.clone(),
                closing: self.closing_rule(chain.table, &listing),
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

    fn closing_rule(&self, table: &str, listing: &[String]) -> Option<usize> {
        for (position, line) in listing.iter().enumerate() {
            let words = shlex::split(line).unwrap_or_default();
            let words = Vec::from_iter(words.iter().map(String::as_str));
            let ([
                "-A",
                _,
                "-m",
                "comment",
                "--comment",
                _,
                "-j" | "-g",
                target,
                ..,
            ]
            | ["-A", _, "-j" | "-g", target, ..]) = words[..]
            else {
                continue;
            };
            // iptables refuses chains that form a loop.
            let leads_to_one = || {
                let inner = self.list(table, target).unwrap_or_default();
                self.closing_rule(table, &inner).is_some()
            };
            match target {
                "ACCEPT" | "RETURN" => return None,
                "DROP" | "REJECT" => return Some(position),
                _ if table != "filter"
                    || target.starts_with("KUBE-")
                    || target.starts_with("KBUNDLE-") => {}
                _ if leads_to_one() => return Some(position),
                _ => {}
            }
        }
        None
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
    /// By its policy, or by a rule.
    pub fn drops_by_default(&self) -> bool {
        self.listing
            .contains(&format!("-P {} DROP", self.chain.parent))
            || self.closing.is_some()
    }

    /// What it takes for the chain to hold `rules`, spelt as `iptables -S` spells them. With none, it should not exist.
    pub fn repair(self, rules: &[String]) -> Result<Option<Repair>> {
        let Chain {
            table,
            parent,
            name,
        } = self.chain;
        let jump = format!("{parent} -j {name}");
        let count = |lines: &[String]| {
            lines
                .iter()
                .filter(|it| **it == format!("-A {jump}"))
                .count()
        };
        let jumps = count(&self.listing);
        let reached = count(&self.listing[..self.closing.unwrap_or(self.listing.len())]);
        let rules: Vec<_> = rules
            .iter()
            .map(|rule| format!("-A {name} {rule}"))
            .collect();
        let holds = if rules.is_empty() {
            jumps == 0
        } else {
            (jumps, reached) == (1, 1) && self.iptables.list(table, name)?.iter().skip(1).eq(&rules)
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
            // The policy is the listing's first line, so a rule's position is its number.
            script.push(self.closing.map_or(format!("-A {jump}"), |number| {
                format!("-I {parent} {} -j {name}", number - reached)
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
