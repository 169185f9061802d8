//! End-to-end tests, in the lab. They need root, so `cargo test` leaves them out and `tests/run` runs them.

mod access;
mod addons;
mod adopt;
mod archive;
mod building;
mod checks;
mod cluster;
mod delivery;
mod faults;
mod foreign;
mod guest;
mod health;
mod ipvs;
mod lab;
mod manual;
mod packages;
mod reconfigure;
mod recovery;
mod relay;
mod release;
mod secrets;
mod settings;
mod sites;
mod static_pod;
mod upgrade;
