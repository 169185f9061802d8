//! The targets for what people write, and for other installers' files.

use kbundle_addons::{ClusterFacts, Found, documents};
use kbundle_bundles::printable;
use kbundle_manifests::{Manifest, Source, inventory::Inventory, starter::Starter};
use kbundle_planner::secrets::{Format, Scrubber, redact};

/// With no file beside it.
fn source(bytes: &[u8]) -> Option<Source> {
    Source::from_bytes("/nonexistent/input".as_ref(), bytes).ok()
}

fn assert_printable(error: Option<impl ToString>) {
    let text = error.map(|it| it.to_string()).unwrap_or_default();
    assert_eq!(text, printable(&text));
}

pub fn inventory(input: &[u8]) {
    assert_printable(source(input).and_then(|it| Inventory::parse(&it).err()));
}

/// What `init --from` writes must be readable.
pub fn import(input: &[u8]) {
    match source(input).map(|it| Starter::converted(&it)) {
        Some(Ok(starter)) => {
            Manifest::parse(source(starter.manifest().as_bytes()).unwrap()).unwrap();
            let inventory = Inventory::parse(&source(starter.inventory.as_bytes()).unwrap());
            assert!(inventory.is_ok() || !starter.files.is_empty());
        }
        other => assert_printable(other.and_then(Result::err)),
    }
}

/// An add-on's manifests: the facts in them, their objects and their images.
pub fn addon(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let filled = ClusterFacts::sample().fill(&text);
    if let Ok(documents) = documents(filled.as_deref().unwrap_or(&text))
        && let Ok(found) = Found::among(&documents, &[])
    {
        for sighting in found.images.iter().chain(&found.mentions) {
            assert_printable(Some(&sighting.place));
        }
    }
}

/// What `support` and errors take secrets out of.
pub fn scrub(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    redact(&text);
    for format in [Format::Text, Format::Json, Format::Toml, Format::Yaml] {
        let mut scrubber = Scrubber::default();
        let draft = scrubber.document(format, text.to_string());
        scrubber.finish(&draft);
    }
}
