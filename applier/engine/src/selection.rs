//! Which hosts a run may change.

use kbundle_manifests::inventory::{Host, Inventory, Role};

use crate::operator::Error;

/// Each entry is a host's name or address, a group or a role.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    limit: Vec<String>,
    exclude: Vec<String>,
    /// The hosts' labels. Unlike an entry, one never means a group or a role.
    only: Option<Vec<String>>,
}

/// Whether `who` is the host's name or address. `node` is the name that the host reported, once it is known.
pub fn is_called(who: &str, host: &Host, node: Option<&str>) -> bool {
    let address = host.address.as_ref().map(|address| &*address.host);
    [Some(&*host.label()), node, address]
        .into_iter()
        .flatten()
        .any(|name| name.eq_ignore_ascii_case(who))
}

fn means(who: &str, host: &Host, node: Option<&str>) -> bool {
    is_called(who, host, node)
        || host.groups.iter().any(|group| group == who)
        || Role::try_from(who.to_owned()) == Ok(host.role)
}

impl Selection {
    pub fn new(limit: Vec<String>, exclude: Vec<String>) -> Self {
        Self {
            limit,
            exclude,
            only: None,
        }
    }

    pub(crate) fn narrowed_to(&self, labels: Vec<String>) -> Self {
        Self {
            only: Some(labels),
            ..Self::new(Vec::new(), self.exclude.clone())
        }
    }

    pub fn excludes(&self, host: &Host, node: Option<&str>) -> bool {
        self.exclude.iter().any(|who| means(who, host, node))
    }

    pub fn includes(&self, host: &Host, node: Option<&str>) -> bool {
        let wanted = self.limit.is_empty() || self.limit.iter().any(|who| means(who, host, node));
        let is_among = |labels: &Vec<String>| labels.contains(&host.label());
        wanted && self.only.as_ref().is_none_or(is_among) && !self.excludes(host, node)
    }

    /// The entries that mean no host, given the names that hosts have reported.
    fn unmatched<'a>(
        &'a self,
        hosts: &'a [(&Host, Option<&str>)],
    ) -> impl Iterator<Item = &'a String> {
        let matches = |who: &str| hosts.iter().any(|(host, node)| means(who, host, *node));
        self.limit
            .iter()
            .chain(&self.exclude)
            .filter(move |who| !matches(who))
    }

    /// Whether an entry may be the hostname of a host that the inventory gives no name.
    pub fn needs_hostnames(&self, inventory: &Inventory) -> bool {
        let hosts: Vec<_> = inventory.hosts.iter().map(|host| (host, None)).collect();
        self.unmatched(&hosts).next().is_some()
    }

    /// Refuses an entry that means no host. A misspelt `--exclude` must not let a run change the host that it meant.
    pub fn check(&self, hosts: &[(&Host, Option<&str>)]) -> Result<(), Error> {
        match self.unmatched(hosts).next() {
            None => Ok(()),
            Some(who) => Err(Error::Misuse(format!(
                "{who:?} is no host's name, address, group or role; a host that is down and has no `name` goes by its address"
            ))),
        }
    }
}
