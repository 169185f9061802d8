//! `kbundle.toml`: what goes into a bundle.

mod addon;
mod carried;
mod checked;
pub mod etcd;
mod fields;
mod image;
mod location;
mod packages;
mod placed;
mod program;
pub(crate) mod raw;
mod ready;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use addon::{AddonRequest, ChartRequest};
pub use checked::{Manifest, ProgramSource};
pub use image::{ImageName, ImageRequest};
pub use location::{Location, expand};
pub use packages::PackageRequest;
pub use placed::{FileRequest, HookRequest};
pub use program::{KubernetesVersion, Program};
pub use ready::ready_values;

use crate::{Error, Source};

impl Manifest {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(Source::read(path)?)
    }

    pub fn parse(source: Source) -> Result<Self, Error> {
        raw::parse(source)
    }
}
