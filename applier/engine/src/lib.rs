//! Runs kbundle's commands against hosts, on one thread. What they do is decided in `kbundle_planner`.
//!
//! Each of `commands` connects through `transport`, looks through `observe` and `kube`, and has `runner` take its `steps`.

mod backup;
mod bundle_source;
mod clock;
mod commands;
mod fleet;
mod kube;
pub mod machine;
mod observe;
mod operator;
mod probe;
mod random;
mod runner;
mod selection;
mod session;
mod steps;
pub mod transport;
mod wait;

pub use backup::Backup;
pub use bundle_source::MediaCheck;
pub use commands::{
    apply::{Goal, Options, Origin, apply},
    backup::{Summary, backup},
    certs::{Certificates, certificates, renew_certificates},
    kubeconfig::{Kubeconfig, grant, kubeconfig, revoke, supersedes},
    load::load,
    readdress::readdress,
    reboot::reboot,
    remove::{Removal, remove},
    reset::reset,
    restore::{from_host, restore},
    rotate::rotate_secrets_key,
    status::{EtcdStatus, HostStatus, PastRun, Status, status},
    support::support,
    trial::{Trial, TrialOptions, trial},
};
pub use fleet::Access;
pub use kbundle_planner::{
    Problem,
    diff::bundle::BundleInUse,
    model::Certificate,
    plan::{
        StepSummary,
        access::{ROLES, UserName},
        summary,
    },
    text::{count, host_list},
};
pub use kbundle_protocol::RunResult;
pub use operator::{Console, Error, Event, Operator};
pub use runner::{Delivered, Report, RunOptions};
pub use selection::Selection;
pub use steps::reboot::RebootOptions;
