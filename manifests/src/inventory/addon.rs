//! `[addon.NAME]`: what this site makes of one of the bundle's add-ons.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::{
    Password,
    cluster::read,
    ssh,
    upgrade::{DurationSetting, or_minutes},
};
use crate::{Error, Source, schema::shapes};

#[derive(Clone)]
pub struct SiteAddon {
    pub enabled: bool,
    /// It stays as it is in the cluster, whatever the bundle has.
    pub hold: bool,
    /// How long it has to turn ready.
    pub timeout: Duration,
    /// YAML, which outranks the bundle's values. `values` outrank it, and `secrets` those.
    pub values_file: Option<String>,
    pub values: toml::Table,
    /// Each with the keys that lead to its place among the values.
    pub secrets: Vec<(Vec<String>, Password)>,
    /// What may be deleted although it holds data, once the add-on no longer has it.
    pub prune: BTreeSet<DataKind>,
}

/// The kinds of object that hold data, and so are kept unless the inventory names them.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum DataKind {
    Claims,
    Crds,
    CustomResources,
}

impl Default for SiteAddon {
    fn default() -> Self {
        Self {
            enabled: true,
            hold: false,
            timeout: or_minutes(None, 5),
            values_file: None,
            values: toml::Table::new(),
            secrets: Vec::new(),
            prune: BTreeSet::new(),
        }
    }
}

/// Values may hold a password.
impl fmt::Debug for SiteAddon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SiteAddon").finish_non_exhaustive()
    }
}

impl SiteAddon {
    pub fn has_values(&self) -> bool {
        self.values_file.is_some() || !self.values.is_empty() || !self.secrets.is_empty()
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Table {
    /// `false` leaves it out at this site, and uninstalls it.
    enabled: Option<bool>,
    /// Neither install, upgrade nor uninstall it.
    #[serde(default)]
    hold: bool,
    /// Such as "90s" or "10m".
    #[schemars(with = "Option<String>")]
    timeout: Option<DurationSetting>,
    #[schemars(with = "Option<String>")]
    values_file: Option<Spanned<PathBuf>>,
    /// These outrank the bundle's values.
    #[serde(default)]
    #[schemars(with = "shapes::AnyTable")]
    values: toml::Table,
    /// Values from a prompt, a variable or a file.
    #[serde(default)]
    #[schemars(with = "shapes::AnyTable")]
    secrets: BTreeMap<Spanned<String>, toml::Value>,
    /// What may be deleted once the add-on drops it.
    #[serde(default)]
    prune: BTreeSet<DataKind>,
}

impl Table {
    pub fn resolve(self, source: &Source) -> Result<SiteAddon, Error> {
        let mut secrets = Vec::new();
        for (key, value) in self.secrets {
            let value = Spanned::new(key.span(), value);
            collect_secrets(
                key.get_ref().split('.').map(str::to_owned).collect(),
                value,
                source,
                &mut secrets,
            )?;
        }
        Ok(SiteAddon {
            enabled: self.enabled.unwrap_or(true),
            hold: self.hold,
            timeout: or_minutes(self.timeout, 5),
            values_file: self
                .values_file
                .map(|path| read(&path, source))
                .transpose()?,
            values: self.values,
            prune: self.prune,
            secrets,
        })
    }
}

/// `auth.password = { env = … }` and `"auth.password" = { env = … }` mean the same.
fn collect_secrets(
    keys: Vec<String>,
    value: Spanned<toml::Value>,
    source: &Source,
    found: &mut Vec<(Vec<String>, Password)>,
) -> Result<(), Error> {
    match (ssh::password(&value, source), value.get_ref().as_table()) {
        (Ok(password), _) => found.push((keys, password)),
        (Err(error), None) => return Err(error),
        (Err(_), Some(table)) => {
            for (key, inner) in table {
                let keys = [&keys[..], std::slice::from_ref(key)].concat();
                collect_secrets(
                    keys,
                    Spanned::new(value.span(), inner.clone()),
                    source,
                    found,
                )?;
            }
        }
    }
    Ok(())
}
