//! Asks hosts and the cluster how they are, and changes nothing.

pub mod addons;
pub mod bundles;
pub mod floating_ip;
pub mod health;
mod images;
pub mod misses;
pub mod preflight;
mod reach;
pub mod rebuilt;
pub mod static_pods;
mod supply;
pub mod survey;
pub mod vitals;
