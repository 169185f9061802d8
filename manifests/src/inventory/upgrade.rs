//! How nodes are taken out of service and brought back.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::cluster::read;
use crate::{Error, Source};

#[derive(Debug, Clone)]
pub struct Upgrade {
    /// Workers at once.
    pub batch: NonZeroUsize,
    pub drain_timeout: Duration,
    /// How long a restarted node has to work again.
    pub return_timeout: Duration,
    /// Earlier bundles that a host keeps, to go back to.
    pub keep: usize,
    pub before_drain: Option<Hook>,
    pub after_return: Option<Hook>,
}

#[derive(Clone)]
pub struct Hook {
    pub script: String,
    pub on: HookPlace,
    pub timeout: Duration,
}

/// A script may hold a password.
impl std::fmt::Debug for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.on.fmt(f)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HookPlace {
    /// Any healthy one, where kubectl works.
    #[default]
    ControlPlane,
    Node,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Table {
    /// Workers out of service at once.
    batch: Option<NonZeroUsize>,
    /// Such as "90s" or "10m".
    #[schemars(with = "Option<String>")]
    drain_timeout: Option<DurationSetting>,
    /// Such as "90s" or "10m".
    #[schemars(with = "Option<String>")]
    return_timeout: Option<DurationSetting>,
    /// Earlier bundles that each host keeps.
    keep: Option<usize>,
    before_drain: Option<HookTable>,
    after_return: Option<HookTable>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table such as { script = \"wait.sh\" }"
)]
struct HookTable {
    /// A file.
    #[schemars(with = "String")]
    script: Spanned<PathBuf>,
    #[serde(default)]
    on: HookPlace,
    /// Such as "90s" or "10m".
    #[schemars(with = "Option<String>")]
    timeout: Option<DurationSetting>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct DurationSetting(Duration);

impl TryFrom<String> for DurationSetting {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const LONGEST: Duration = Duration::from_secs(7 * 24 * 60 * 60);
        let length = humantime::parse_duration(&text)
            .ok()
            .filter(|length| !length.is_zero() && *length <= LONGEST);
        length.map(Self).ok_or_else(|| {
            format!("{text:?} is not a time of up to a week: write one like \"90s\" or \"10m\"")
        })
    }
}

pub(super) fn or_minutes(length: Option<DurationSetting>, minutes: u64) -> Duration {
    length.map_or(Duration::from_secs(60 * minutes), |length| length.0)
}

impl Table {
    pub fn resolve(self, source: &Source) -> Result<Upgrade, Error> {
        let hook = |table: HookTable| {
            // A carriage return would become part of the interpreter's name.
            let script = read(&table.script, source)?.replace("\r\n", "\n");
            Ok::<_, Error>(Hook {
                script,
                on: table.on,
                timeout: or_minutes(table.timeout, 30),
            })
        };
        Ok(Upgrade {
            batch: self.batch.unwrap_or(NonZeroUsize::MIN),
            drain_timeout: or_minutes(self.drain_timeout, 5),
            return_timeout: or_minutes(self.return_timeout, 5),
            keep: self.keep.unwrap_or(1),
            before_drain: self.before_drain.map(hook).transpose()?,
            after_return: self.after_return.map(hook).transpose()?,
        })
    }
}
