//! An Ansible inventory, in INI or YAML, and the variables that each of its hosts ends up with.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{draft::too_many_hosts, patterns::expand, tree::Tree, variable_files};
use crate::{
    Error, Source,
    limits::{HOSTS, PATTERN, VARIABLES},
    yaml::{self, Budget},
};

/// What it costs to name a host in a group, as so many variables.
const MENTION: usize = 20;

#[derive(Default)]
pub struct Inventory {
    /// In the file's order, which says who the first control plane is.
    hosts: Vec<Host>,
    /// Each name's place in `hosts`.
    places: HashMap<String, usize>,
    groups: BTreeMap<String, Group>,
    copied: Tally,
}

/// Counts variables before they are copied.
#[derive(Default)]
struct Tally(usize);

impl Tally {
    fn add(&mut self, count: usize) -> Result<(), String> {
        self.0 += count;
        match self.0 > VARIABLES {
            true => Err(format!(
                "its hosts together are over the limit of {VARIABLES} variables and groups; convert fewer hosts, or fewer variables"
            )),
            false => Ok(()),
        }
    }
}

#[derive(Clone, Default)]
pub struct Host {
    pub name: String,
    pub groups: BTreeSet<String>,
    pub variables: Tree,
}

#[derive(Default)]
struct Group {
    parents: BTreeSet<String>,
    variables: Tree,
}

/// Whether a line is a section's heading, which no inventory in YAML has.
pub fn is_ini(source: &Source) -> bool {
    source
        .lines()
        .any(|(_, line)| heading(line.trim()).is_some())
}

fn heading(line: &str) -> Option<&str> {
    let (name, rest) = line.strip_prefix('[')?.split_once(']')?;
    let is_name = (1..=PATTERN).contains(&name.len())
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || "_-:.".contains(c));
    (is_name && (rest.is_empty() || rest.trim_start().starts_with(['#', ';']))).then_some(name)
}

impl Inventory {
    pub fn from_ini(source: &Source) -> Result<Self, Error> {
        let (mut inventory, mut section) = (Self::default(), "all");
        let mut budget = Budget::default();
        for (number, line) in source.lines() {
            let line = line.trim();
            if let Some(name) = heading(line) {
                section = name;
            } else if !line.is_empty() && !line.starts_with(['#', ';']) {
                // The line is not shown, because it may hold a password.
                inventory
                    .add_line(section, line, &mut budget)
                    .map_err(|problem| source.error(0..0, format!("line {number}: {problem}")))?;
            }
        }
        Ok(inventory)
    }

    fn add_line(&mut self, section: &str, line: &str, budget: &mut Budget) -> Result<(), String> {
        let words = || shlex::split(line).ok_or("a quote is not closed");
        match section.split_once(':') {
            Some((group, "vars")) => self.add_variables(group, &assignment(line, budget)?),
            Some((group, "children")) => words()?
                .iter()
                .take(1)
                .for_each(|child| self.add_child(group, child)),
            Some(_) => {
                return Err(
                    "its section must be [GROUP], [GROUP:vars] or [GROUP:children]".to_owned(),
                );
            }
            None => {
                let (words, mut variables) = (words()?, Tree::default());
                for word in words.iter().skip(1) {
                    variables.overlay(&assignment(word, budget)?);
                }
                self.add_host(
                    section,
                    words.first().map_or("", String::as_str),
                    &variables,
                )?;
            }
        }
        Ok(())
    }

    pub fn from_yaml(documents: Vec<Tree>, source: &Source) -> Result<Self, Error> {
        let mut inventory = Self::default();
        for (name, group) in documents.iter().flat_map(Tree::entries) {
            inventory
                .add_group(&name, group)
                .map_err(|problem| source.error(0..0, problem))?;
        }
        match inventory.hosts.is_empty() {
            true => Err(source.error(0..0, "it lists no hosts in a form that kbundle knows: give sealos's Clusterfile, KubeKey's configuration or Kubespray's inventory")),
            false => Ok(inventory),
        }
    }

    fn add_group(&mut self, name: &str, mut group: Tree) -> Result<(), String> {
        self.add_variables(name, &group.take("vars"));
        for (host, variables) in group.take("hosts").into_entries() {
            self.add_host(name, &host, &variables)?;
        }
        for (child, group) in group.take("children").into_entries() {
            self.add_child(name, &child);
            self.add_group(&child, group)?;
        }
        Ok(())
    }

    pub fn add_variables(&mut self, group: &str, variables: &Tree) {
        self.groups
            .entry(group.to_owned())
            .or_default()
            .variables
            .overlay(variables);
    }

    pub fn add_child(&mut self, group: &str, child: &str) {
        self.groups
            .entry(child.to_owned())
            .or_default()
            .parents
            .insert(group.to_owned());
    }

    /// `pattern` may have ranges, and a port.
    pub fn add_host(&mut self, group: &str, pattern: &str, variables: &Tree) -> Result<(), String> {
        let names = expand(pattern)?;
        let each = MENTION + group.len() + 5 * variables.weight();
        self.copied.add(names.len() * each)?;
        for name in names {
            let (name, port) = match name.split_once(':') {
                Some((name, port)) if port.parse::<u16>().is_ok() => (name, Some(port)),
                _ => (&*name, None),
            };
            let at = *self
                .places
                .entry(name.to_owned())
                .or_insert(self.hosts.len());
            if at == HOSTS {
                return Err(too_many_hosts());
            } else if at == self.hosts.len() {
                self.hosts.push(Host {
                    name: name.to_owned(),
                    ..Host::default()
                });
            }
            let host = &mut self.hosts[at];
            host.groups.insert(group.to_owned());
            port.inspect(|&port| {
                host.variables
                    .overlay(&Tree::of("ansible_port", port.into()))
            });
            host.variables.overlay(variables);
        }
        Ok(())
    }

    /// Each host with all its groups and variables, those of `group_vars` and `host_vars` beside the file included.
    pub fn resolve(&self, source: &Source) -> Result<Vec<Host>, Error> {
        let excess = |problem| source.error(0..0, problem);
        let (mut tally, mut budget) = (Tally::default(), Budget::default());
        let (mut ranked, mut lineages) = (HashMap::new(), Vec::new());
        for host in &self.hosts {
            let own = host.groups.iter().map(String::as_str);
            let mut lineage = self.ancestors(own, &mut tally).map_err(excess)?;
            for &name in &lineage {
                if !ranked.contains_key(name) {
                    let depth = self.ancestors([name], &mut tally).map_err(excess)?.len();
                    let files =
                        variable_files::read(&source.resolve("group_vars"), name, &mut budget)?;
                    let inline = self.groups.get(name).map_or(0, |it| it.variables.weight());
                    let weight = inline + files.weight() + name.len();
                    ranked.insert(
                        name,
                        Ranked {
                            depth,
                            files,
                            weight,
                        },
                    );
                }
                tally.add(ranked[name].weight).map_err(excess)?;
            }
            // Each after those that it outranks: by depth, then by name.
            lineage.sort_by_key(|name| (ranked[name].depth, *name));
            lineages.push(lineage);
        }
        let complete = |(host, lineage): (&Host, Vec<&str>)| {
            let inline = lineage.iter().filter_map(|&name| self.groups.get(name));
            let own_files =
                variable_files::read(&source.resolve("host_vars"), &host.name, &mut budget)?;
            let mut variables = Tree::default();
            inline
                .map(|group| &group.variables)
                .chain(lineage.iter().map(|name| &ranked[name].files))
                .chain([&host.variables, &own_files])
                .for_each(|layer| variables.overlay(layer));
            Ok(Host {
                name: host.name.clone(),
                groups: lineage.into_iter().map(str::to_owned).collect(),
                variables,
            })
        };
        self.hosts.iter().zip(lineages).map(complete).collect()
    }

    /// These groups, `all`, and every group above them.
    fn ancestors<'a>(
        &'a self,
        groups: impl IntoIterator<Item = &'a str>,
        tally: &mut Tally,
    ) -> Result<Vec<&'a str>, String> {
        let mut found = BTreeSet::from_iter(groups.into_iter().chain(["all"]));
        let mut pending = Vec::from_iter(found.clone());
        while let Some(name) = pending.pop() {
            let parents = self.groups.get(name).into_iter().flat_map(|it| &it.parents);
            tally.add(3 * (1 + parents.clone().count()))?;
            pending.extend(parents.map(String::as_str).filter(|&it| found.insert(it)));
        }
        Ok(Vec::from_iter(found))
    }
}

/// A group that some host is in.
struct Ranked {
    depth: usize,
    /// Its variables in `group_vars`.
    files: Tree,
    weight: usize,
}

/// `key=value`, where a list or a table is written as Python writes it.
fn assignment(text: &str, budget: &mut Budget) -> Result<Tree, String> {
    let (key, value) = text
        .split_once('=')
        .ok_or("expected key=value, as in an Ansible inventory")?;
    let value = value.trim();
    let is_literal = value.starts_with(['[', '{', '"', '\'']) && !value.contains("{{");
    let literal = match is_literal.then(|| yaml::documents(value, budget)) {
        Some(Ok(documents)) => documents.into_iter().next(),
        None | Some(Err(yaml::Error::Invalid(_))) => None,
        Some(Err(excess)) => return Err(excess.to_string()),
    };
    Ok(Tree::of(key.trim(), literal.unwrap_or(value.into())))
}
