//! A site's settings on one host, to try a bundle with.

use toml::Table;

use super::Inventory;
use crate::{Error, Source};

/// The others describe the site's hosts, and what lies around them.
const SETTINGS: [&str; 3] = ["addon", "cluster", "merge"];
/// The site's addresses cannot be reached, and its CA's key has no place in a trial.
const SITE_BOUND: [&str; 4] = [
    "ca",
    "endpoint",
    "floating-ip",
    "schedule-on-control-planes",
];

impl Inventory {
    /// `host` is an entry of `[[host]]`. `site` is the site's own inventory, which may list no host.
    pub fn single_node(
        site: Option<&Source>,
        host: Table,
        groups: &[String],
    ) -> Result<Self, Error> {
        let blank = Source::from_bytes("hosts.toml".as_ref(), b"")?;
        let site = site.unwrap_or(&blank);
        // For errors that point into the file as it is.
        site.parse::<super::File>()?;
        let mut file: Table = site.parse()?;
        file.retain(|key, _| SETTINGS.contains(&key));
        if let Some(cluster) = file.get_mut("cluster").and_then(|it| it.as_table_mut()) {
            cluster.retain(|key, _| !SITE_BOUND.contains(&key));
        }
        file.insert("host".to_owned(), vec![host].into());
        let mut inventory = Self::parse(&Source::from_bytes(
            site.path(),
            file.to_string().as_bytes(),
        )?)?;
        for host in &mut inventory.hosts {
            (host.takes_all_images, host.groups) = (true, groups.to_vec());
        }
        inventory
            .addons
            .values_mut()
            .for_each(|addon| addon.hold = false);
        Ok(inventory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sites_floating_ip_is_left_out() {
        let site = Source::from_bytes("a".as_ref(), b"cluster.floating-ip = '10.0.0.9'").unwrap();
        let host = toml::toml! { address = "198.51.100.2"
        role = "control-plane" };
        let inventory = Inventory::single_node(Some(&site), host, &[]).unwrap();
        assert_eq!(inventory.cluster.floating_ip, None);
    }
}
