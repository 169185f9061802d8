//! The manifest in the form that a bundle carries. Comments stay out, since nobody wrote them to be shipped.

use toml::{Table, Value};

use super::ImageRequest;
use crate::{Error, Source};

/// The images `from_lists` take the place of those files, which a bundle lacks.
pub fn text(source: &Source, from_lists: &[ImageRequest]) -> Result<String, Error> {
    let mut table: Table = source.parse()?;
    let entry = |image: &ImageRequest| {
        let name = Value::from(image.name.to_string());
        match image.only.is_everyone() {
            true => name,
            false => Table::from_iter([
                ("name".to_owned(), name),
                (
                    "only".to_owned(),
                    Vec::from_iter(image.only.0.clone()).into(),
                ),
            ])
            .into(),
        }
    };
    if table.remove("image-lists").is_some()
        && let Value::Array(images) = table.entry("images").or_insert(Value::Array(Vec::new()))
    {
        images.extend(from_lists.iter().map(entry));
    }
    // Their order means nothing, so it must not change the bundle's ID.
    for key in ["images", "platforms"] {
        if let Some(Value::Array(entries)) = table.get_mut(key) {
            entries.sort_by_cached_key(Value::to_string);
        }
    }
    toml::to_string_pretty(&table).map_err(|error| source.error(0..0, error))
}
