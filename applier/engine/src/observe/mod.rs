//! Asks hosts and the cluster how they are, and changes nothing.

pub mod addons;
pub mod bundles;
pub mod health;
mod images;
pub mod preflight;
mod reach;
pub mod static_pods;
pub mod survey;
pub mod vitals;
