//! An Ansible inventory, in INI or YAML, and the variables that each of its hosts ends up with.

use std::collections::{BTreeMap, BTreeSet};

use super::{tree::Tree, variable_files};
use crate::{Error, Source, inventory::MAX_HOSTS};

#[derive(Default)]
pub struct Inventory {
    /// In the file's order, which says who the first control plane is.
    hosts: Vec<Host>,
    groups: BTreeMap<String, Group>,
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
pub fn is_ini(text: &str) -> bool {
    text.lines().any(|line| heading(line.trim()).is_some())
}

fn heading(line: &str) -> Option<&str> {
    let (name, rest) = line.strip_prefix('[')?.split_once(']')?;
    let is_name = !name.is_empty()
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || "_-:.".contains(c));
    (is_name && (rest.is_empty() || rest.trim_start().starts_with(['#', ';']))).then_some(name)
}

impl Inventory {
    pub fn from_ini(source: &Source) -> Result<Self, Error> {
        let (mut inventory, mut section) = (Self::default(), "all");
        for (number, line) in (1..).zip(source.text().lines().map(str::trim)) {
            if let Some(name) = heading(line) {
                section = name;
            } else if !line.is_empty() && !line.starts_with(['#', ';']) {
                // The line is not shown, because it may hold a password.
                inventory
                    .add_line(section, line)
                    .map_err(|problem| source.error(0..0, format!("line {number}: {problem}")))?;
            }
        }
        Ok(inventory)
    }

    fn add_line(&mut self, section: &str, line: &str) -> Result<(), String> {
        let words = || shlex::split(line).ok_or("a quote is not closed");
        match section.split_once(':') {
            Some((group, "vars")) => self.add_variables(group, &assignment(line)?),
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
                    variables.overlay(&assignment(word)?);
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
        for (host, variables) in group.take("hosts").entries() {
            self.add_host(name, &host, &variables)?;
        }
        for (child, group) in group.take("children").entries() {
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
        for name in expand(pattern)? {
            let (name, port) = match name.split_once(':') {
                Some((name, port)) if port.parse::<u16>().is_ok() => (name, Some(port)),
                _ => (&*name, None),
            };
            let at = self
                .hosts
                .iter()
                .position(|host| host.name == name)
                .unwrap_or_else(|| {
                    self.hosts.push(Host {
                        name: name.to_owned(),
                        ..Host::default()
                    });
                    self.hosts.len() - 1
                });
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
        let mut group_files = BTreeMap::new();
        let mut hosts = self.hosts.clone();
        for host in &mut hosts {
            let (groups, mut variables) = (self.lineage(host), Tree::default());
            for group in groups.iter().filter_map(|name| self.groups.get(name)) {
                variables.overlay(&group.variables);
            }
            for name in &groups {
                if !group_files.contains_key(name) {
                    group_files.insert(
                        name.clone(),
                        variable_files::read(&source.resolve("group_vars"), name)?,
                    );
                }
                variables.overlay(&group_files[name]);
            }
            variables.overlay(&host.variables);
            variables.overlay(&variable_files::read(
                &source.resolve("host_vars"),
                &host.name,
            )?);
            (host.groups, host.variables) = (groups.into_iter().collect(), variables);
        }
        Ok(hosts)
    }

    /// A host's groups, each after those that it outranks: by depth, then by name.
    fn lineage(&self, host: &Host) -> Vec<String> {
        let mut groups = Vec::from_iter(
            self.ancestors(
                host.groups
                    .iter()
                    .cloned()
                    .chain(["all".to_owned()])
                    .collect(),
            ),
        );
        groups.sort_by_key(|name| {
            (
                name != "all",
                self.ancestors([name.clone(), "all".to_owned()].into())
                    .len(),
            )
        });
        groups
    }

    fn ancestors(&self, mut found: BTreeSet<String>) -> BTreeSet<String> {
        let mut pending = Vec::from_iter(found.clone());
        while let Some(name) = pending.pop() {
            let parents = self
                .groups
                .get(&name)
                .into_iter()
                .flat_map(|group| &group.parents);
            pending.extend(
                parents
                    .filter(|&parent| found.insert(parent.clone()))
                    .cloned(),
            );
        }
        found
    }
}

/// `key=value`, where a list or a table is written as Python writes it.
fn assignment(text: &str) -> Result<Tree, &'static str> {
    let (key, value) = text
        .split_once('=')
        .ok_or("expected key=value, as in an Ansible inventory")?;
    let value = value.trim();
    let is_literal = value.starts_with(['[', '{', '"', '\'']) && !value.contains("{{");
    let literal = is_literal
        .then(|| yaml_serde::from_str(value).ok())
        .flatten();
    Ok(Tree::of(key.trim(), literal.unwrap_or(value.into())))
}

/// Every name that `node[01:20]`, `db-[a:c]` or `node[1:9:2]` stands for.
pub fn expand(pattern: &str) -> Result<Vec<String>, String> {
    let Some((before, (range, after))) = pattern
        .split_once('[')
        .and_then(|(before, rest)| Some((before, rest.split_once(']')?)))
    else {
        return Ok(vec![pattern.to_owned()]);
    };
    let (values, endings) = (values(range).unwrap_or_default(), expand(after)?);
    if !(1..MAX_HOSTS as usize).contains(&(values.len() * endings.len())) {
        return Err(format!(
            "{pattern} is not a rising range of fewer than {MAX_HOSTS} hosts"
        ));
    }
    Ok(values
        .iter()
        .flat_map(|value| {
            endings
                .iter()
                .map(move |ending| format!("{before}{value}{ending}"))
        })
        .collect())
}

fn values(range: &str) -> Option<Vec<String>> {
    let (first, rest) = range.split_once(':')?;
    let (last, step) = rest.split_once(':').unwrap_or((rest, "1"));
    let step = step.parse().ok().filter(|&step| step > 0)?;
    if let (Ok(from), Ok(to)) = (first.parse::<u32>(), last.parse()) {
        let numbers = (from..=to).step_by(step).take(MAX_HOSTS as usize);
        return Some(
            numbers
                .map(|number| format!("{number:0width$}", width = first.len().min(10)))
                .collect(),
        );
    }
    let letters = first.parse::<char>().ok()?..=last.parse().ok()?;
    Some(
        letters
            .step_by(step)
            .take(MAX_HOSTS as usize)
            .map(String::from)
            .collect(),
    )
}
