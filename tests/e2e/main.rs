//! End-to-end tests, in the lab. They need root, so `cargo test` leaves them out and `tests/run` runs them.

mod cluster;
mod lab;
mod secrets;
