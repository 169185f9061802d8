//! What the first release left on a host, which every later one must read whole.

use std::path::Path;

use kbundle_protocol::{
    ApiName, ImageSet, PodRoute, Receipt, RunRecord, Share, Stored, SystemSettings,
};
use serde_json::Value;

use super::{baseline::Baseline, checkpoint::Saved};
use crate::{host::files::read_versioned, kube::renewal::Note};

/// A later version may add keys.
fn holds(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old
            .iter()
            .all(|(key, old)| new.get(key).is_some_and(|new| holds(new, old))),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| holds(new, old))
        }
        _ => new == old,
    }
}

fn assert_nothing_is_lost<T: Stored>(name: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/fixtures/formats/host-v1")
        .join(name);
    let read = serde_json::to_value(read_versioned::<T>(&path).unwrap().unwrap()).unwrap();
    assert!(
        holds(
            &read,
            &serde_json::from_slice::<Value>(&std::fs::read(&path).unwrap()).unwrap()["content"]
        ),
        "{name} was read as {read:#}"
    );
}

#[test]
fn the_first_releases_files_are_read_whole() {
    assert_nothing_is_lost::<Receipt>("receipt.json");
    assert_nothing_is_lost::<Vec<RunRecord>>("runs.json");
    assert_nothing_is_lost::<ImageSet>("images.json");
    assert_nothing_is_lost::<Share>("share.json");
    assert_nothing_is_lost::<SystemSettings>("system.json");
    assert_nothing_is_lost::<ApiName>("api-name.json");
    assert_nothing_is_lost::<Baseline>("baseline.json");
    assert_nothing_is_lost::<Vec<PodRoute>>("pod-routes.json");
    assert_nothing_is_lost::<Note>("renewal.json");
    assert_nothing_is_lost::<Saved>("checkpoint.json");
}
