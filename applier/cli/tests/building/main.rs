//! The connected side's commands, against small made-up artifacts on loopback.
//! `tests/e2e` has the same against real ones.

mod addons;
mod deltas;
mod json;
mod limits;
mod locking;
mod logging;
mod manual;
mod media;
mod network;
mod piping;
mod properties;
mod reproducing;
mod review;
mod server;
mod signing;
mod sources;
mod starting;
mod store;
mod support;
mod transcripts;
mod upstream;
mod world;
