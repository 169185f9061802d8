//! The names by which people and registries know an image.

use kbundle_addons::is_bare;
use kbundle_bundles::Image;
use kbundle_manifests::manifest::ImageName;

/// The name that fetches exactly this image again.
pub fn name_of(image: &Image) -> ImageName {
    let (repository, tag) = (image.repository.clone(), image.tag.clone());
    ImageName {
        repository,
        tag,
        digest: Some(image.top().digest),
    }
}

/// Whether `name` is an image's full name, its repository, or the last part of that.
pub fn selects(name: &str, image: &ImageName) -> bool {
    image.repository.rsplit('/').next() == Some(name)
        || name
            .parse::<ImageName>()
            .is_ok_and(|named| match is_bare(name) {
                true => named.repository == image.repository,
                false => named.collides_with(image),
            })
}
