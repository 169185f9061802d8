//! Who has set an object's fields. Each add-on is a field manager of its own, so that two can share an object.

use serde_json::Value;

use crate::kube::objects::{items, text};

/// The first release applied every add-on under this name.
pub const COMMON: &str = "kbundle";

pub fn of_addon(name: &str) -> String {
    format!("{COMMON}/{name}")
}

pub fn is_an_addon(manager: &str) -> bool {
    manager.split('/').next() == Some(COMMON)
}

pub fn entries(object: &Value) -> &[Value] {
    items(&object["metadata"]["managedFields"])
}

/// All but controllers.
pub fn of(object: &Value) -> impl Iterator<Item = &str> {
    let own = entries(object)
        .iter()
        .filter(|it| it["subresource"].is_null());
    own.map(|entry| text(&entry["manager"]))
        .filter(|&manager| manager != "kube-controller-manager")
}

/// Whether only add-ons have set an object's fields. That decides where no record says who created it.
pub fn are_all_addons(object: &Value) -> bool {
    of(object).next().is_some() && of(object).all(is_an_addon)
}
