//! End-to-end tests, in the lab. They need root, so `cargo test` leaves them out and `tests/run` runs them.

mod cluster;
mod guest;
mod ipvs;
mod lab;
mod secrets;
mod static_pod;
