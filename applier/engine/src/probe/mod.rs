//! Proves a node by using it: starts a pod there, and reaches a Service, another node's pod and DNS from inside.
//!
//! It makes the same few requests for a node, however many others there are.

mod hops;
mod outcome;
mod pod;
mod request;
mod scheduling;

pub use outcome::{Failure, Gap, Hop, problem};
pub use pod::sweep;
pub use request::Probe;
pub use scheduling::prove;
