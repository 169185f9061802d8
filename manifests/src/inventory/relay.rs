//! Whether hosts pass a bundle on to each other.

use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::Deserialize;

const DEFAULT_PORT: NonZeroU16 = NonZeroU16::new(10444).unwrap();

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table such as { enabled = true }"
)]
pub struct Relay {
    /// Hosts pass the bundle on to each other.
    pub enabled: bool,
    pub port: NonZeroU16,
}

impl Default for Relay {
    fn default() -> Self {
        Self {
            enabled: false,
            port: DEFAULT_PORT,
        }
    }
}
