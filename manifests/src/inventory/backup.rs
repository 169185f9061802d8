//! The backups that control planes make by themselves, and who can read those of `kbundle backup`.

use std::{path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    HostPath,
    upgrade::{DurationSetting, or_minutes},
};

#[derive(Debug, Clone)]
pub struct Backups {
    pub interval: Duration,
    /// On each control plane. With 0, none are made by the clock.
    pub keep: usize,
    /// On the control planes. `None` is their store.
    pub directory: Option<PathBuf>,
    /// age's or SSH's public keys.
    pub recipients: Vec<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Table {
    /// The time between a control plane's own backups, such as "6h".
    #[schemars(with = "Option<String>")]
    interval: Option<DurationSetting>,
    /// How many of those each keeps.
    keep: Option<usize>,
    /// Where each keeps them.
    #[schemars(with = "Option<String>")]
    directory: Option<HostPath>,
    /// The age or SSH public keys that `kbundle backup` encrypts to.
    recipients: Vec<String>,
}

impl From<Table> for Backups {
    fn from(table: Table) -> Self {
        Self {
            interval: or_minutes(table.interval, 6 * 60),
            keep: table.keep.unwrap_or(8),
            directory: table.directory.map(|it| it.as_str().into()),
            recipients: table.recipients,
        }
    }
}
