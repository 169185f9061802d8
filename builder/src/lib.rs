//! The connected side: resolves a manifest into a lock, fetches into a local store, packs,
//! and pushes. This is the only code that speaks to upstreams and registries.

mod archives;
mod builder;
mod delta;
mod fetch;
mod image_names;
mod merge;
mod net;
mod pack;
mod progress;

mod push;
mod resolve;
pub mod review;
mod store;

pub use archives::pack_archives;
pub use builder::Builder;
pub use merge::merge;
pub use net::{Endpoint, Mirror, Network};
pub use pack::{BuildOptions, Built};
pub use progress::{Observer, Task};
pub use push::{Pushed, PushedChart, push, push_charts};
pub use resolve::{Pins, Rebuilt, Stale, UnknownName};
pub use store::{Pruned, Store};

/// The parsers of outside text, for fuzzing.
pub mod parsers {
    pub use crate::{
        fetch::{
            chart::members as chart_members,
            local::Layouts,
            programs::{find_checksum, unpack as unpack_program},
        },
        net::url::join,
        resolve::packages::rpm::epoch as rpm_epoch,
    };
}
