//! The images that `kbundle load` has put on a cluster's nodes.

use std::collections::BTreeSet;

use kbundle_bundles::Image;
use kbundle_protocol::Stored;
use serde::{Deserialize, Serialize};

/// Of each name's former images, so many are remembered.
const REMEMBERED: usize = 4;

/// It lives in a ConfigMap.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Loaded {
    pub images: Vec<Image>,
    /// Those that a later one of their name has replaced, the latest first. Pods may still run them.
    pub former: Vec<Image>,
}

impl Stored for Loaded {
    const FORMAT: u32 = 1;
}

impl Loaded {
    /// With these images in place of any of their name and platform, and without the `forgotten` names.
    pub fn with(&self, new: &[Image], forgotten: &[String]) -> Self {
        let Self {
            mut images,
            mut former,
        } = self.clone();
        for image in new {
            let is_same =
                |other: &Image| other.name() == image.name() && other.platform == image.platform;
            former.splice(..0, images.extract_if(.., |it| is_same(it)));
            let mut count = 0;
            former.retain(|it| {
                !is_same(it)
                    || (it != image && {
                        count += 1;
                        count <= REMEMBERED
                    })
            });
            images.push(image.clone());
        }
        for list in [&mut images, &mut former] {
            list.retain(|it| !forgotten.contains(&it.name()));
        }
        images.sort_by_cached_key(|image| (image.name(), image.platform));
        Self { images, former }
    }

    /// The images that are added, replaced or forgotten, as lines for the plan.
    pub fn changes_from(&self, before: &Self) -> Vec<String> {
        let has =
            |list: &Self, image: &Image| list.images.iter().any(|it| it.name() == image.name());
        let new = self
            .images
            .iter()
            .filter(|it| !before.images.contains(it))
            .map(|image| {
                let verb = if has(before, image) { "replace" } else { "add" };
                format!(
                    "{verb} {} ({}, {})",
                    image.name(),
                    image.platform,
                    image.config.digest.short()
                )
            });
        let gone = before.images.iter().filter(|it| !has(self, it));
        new.chain(BTreeSet::from_iter(
            gone.map(|it| format!("forget {}", it.name())),
        ))
        .collect()
    }
}
