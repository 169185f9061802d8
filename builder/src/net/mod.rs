//! HTTP, with mirrors, credentials, redirects and retries; and the registry protocol on top.

mod auth;
mod client;
mod message;
mod mirror;
mod registry;
mod transport;
pub mod url;

pub use client::{ATTEMPTS, Network};
pub use message::Request;
pub use mirror::{Endpoint, Mirror};
pub use registry::Repository;
