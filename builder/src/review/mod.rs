//! What a reviewer needs from a bundle: differences, a bill of materials, and the artifacts.

mod diff;
mod extract;
mod reasons;
mod sbom;
mod texts;

pub use diff::{Change, diff};
pub use extract::{extract, extract_manifest, select};
pub use reasons::reasons;
pub use sbom::sbom;
pub use texts::{TextChange, text_changes};
