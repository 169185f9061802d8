//! Takes the addresses out of programs, so that they compress better. It is exactly reversible on any bytes.
//!
//! Programs that are built from the same libraries have the same code at different addresses. Without those, a compressor finds it.
//! `docs/reference/bundle-format.md` has the format. A recipe fixes what [`encode`] writes, so any other choice needs a new recipe.

mod arm64;
mod block;
mod decode;
mod elf;
mod encode;
mod tables;
mod x86;

pub use decode::Decoder;
pub use encode::encode;
