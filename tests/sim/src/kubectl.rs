//! `kubectl apply` and discovery, for the kinds in the add-on of [`crate::Release::with_addon`].

use kbundle_protocol::{Client, Printed};
use serde_json::{Value, json};

use crate::{
    World,
    store::{name, text},
};

pub fn discovery(path: &str) -> Option<Value> {
    let only = |kind: &str| json!({"resources": [{"kind": kind, "name": plural(kind), "namespaced": true}]});
    match path {
        "/api/v1" => Some(only("ConfigMap")),
        "/version" => Some(json!({})),
        "/apis/apps" => Some(json!({"versions": [{"version": "v1"}]})),
        "/apis/apps/v1" => Some(only("Deployment")),
        _ => None,
    }
}

fn plural(kind: &str) -> String {
    kind.to_lowercase() + "s"
}

impl World {
    /// With `cut`, it ends after that many of the objects.
    pub(crate) fn kubectl(&mut self, host: usize, call: &Client, cut: Option<usize>) -> Printed {
        let flag = |flag: &str| {
            call.arguments
                .iter()
                .skip_while(|it| *it != flag)
                .nth(1)
                .unwrap()
        };
        let documents = call.inputs[0].1.expose().split("---\n");
        let objects =
            Vec::from_iter(documents.filter_map(|it| serde_json::from_str::<Value>(it).ok()));
        assert!(
            call.program == "kubectl" && !objects.is_empty(),
            "the simulator cannot run {call:?}"
        );
        let (cluster, count) = (
            self.served_by(host),
            cut.map_or(objects.len(), |cut| cut % (objects.len() + 1)),
        );
        for (mut object, cluster) in objects
            .into_iter()
            .take(count)
            .filter_map(|it| Some((it, cluster?)))
        {
            object["metadata"]["managedFields"] =
                json!([{"manager": flag("--field-manager"), "operation": "Apply"}]);
            let (plural, name) = (plural(text(&object["kind"])), name(&object).to_owned());
            self.clusters[cluster]
                .store
                .put(&plural, flag("--namespace"), &name, object);
        }
        Printed {
            success: cluster.is_some(),
            output: String::new().into(),
            errors: String::new().into(),
        }
    }
}
