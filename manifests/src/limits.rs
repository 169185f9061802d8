//! What the readers of people's files accept. `docs/reference/limits.md` states these.

/// The bytes of a manifest, an inventory, an image list, or a file of another installer's.
pub const SETTINGS: usize = 4 << 20;
/// The hosts of one inventory.
pub const HOSTS: usize = 10_000;
/// The hosts of one range.
pub const RANGE: usize = 5_000;
/// The bytes of a name or an address that has a range.
pub const PATTERN: usize = 512;
/// The bytes of settings that all hosts together inherit.
pub const INHERITED: usize = 128 << 20;
/// The variables that all hosts of another installer's inventory together get.
pub const VARIABLES: usize = 5_000_000;
/// The images that a manifest and its lists name.
pub const IMAGES: usize = 50_000;
/// The entries of each of a manifest's other lists.
pub const ENTRIES: usize = 5_000;
/// The names under one `only`.
pub const AUDIENCE: usize = 100;
