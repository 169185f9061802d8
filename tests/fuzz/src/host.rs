//! What a host's files, programs and kernel say.

use kbundle_planner::parsers;
use kbundle_protocol::{Edit, Receipt, StaticPod, Stored, backup::Name, edits};
use serde_json::Value;

pub fn output(input: &[u8]) {
    kbundle_agent::parsers::parse(input);
    Receipt::parse(input).ok();
    if let Ok(value) = serde_json::from_slice(input) {
        manifest(value);
    }

    let (text, pods) = (
        &*String::from_utf8_lossy(input),
        "10.244.0.0/16".parse().unwrap(),
    );
    parsers::closed(text, &[pods], false);
    parsers::diverts(text, text, pods);
    parsers::with_setting(text);
    edits::undone(text);
    Name::parse(text);
}

/// The value serves as a static pod, and as kubeadm's configuration.
fn manifest(mut value: Value) {
    let Some(pod) = StaticPod::of(&value) else {
        return;
    };
    assert_eq!(Edit::between("etcd", &pod, &pod), None);
    if let Some(edit) = Edit::between("etcd", &StaticPod::default(), &pod) {
        edit.fold_into(&mut value);
    }
}
