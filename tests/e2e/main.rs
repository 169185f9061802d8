//! End-to-end tests, in the lab. They need root, so `cargo test` leaves them out and `tests/run` runs them.

mod cluster;
mod delivery;
mod foreign;
mod guest;
mod ipvs;
mod lab;
mod release;
mod secrets;
mod settings;
mod static_pod;
