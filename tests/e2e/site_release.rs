//! Bundles with two add-ons, whose objects a test chooses.

use std::{fs, path::PathBuf};

use kbundle_tests::{Output, Vendor};
use serde_json::{Value, json};

use crate::scenario::Cluster;

const ADDONS: &str = "[[addon]]\nname = 'plain'\nmanifests = 'plain.yaml'\n[[addon]]\nname = 'chart'\nchart = 'own'\n";

pub fn object(version: &str, kind: &str, name: &str, mut rest: Value) -> Value {
    (rest["apiVersion"], rest["kind"], rest["metadata"]["name"]) =
        (version.into(), kind.into(), name.into());
    rest
}

pub fn definition(kind: &str, fields: &[&str]) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let fields = Value::from_iter(
        fields
            .iter()
            .map(|&field| (field, json!({"type": "string"}))),
    );
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "properties": fields}}});
    let spec = json!({"group": "example.com", "scope": "Namespaced", "names": {"plural": plural, "kind": kind}, "versions": [version]});
    object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        &format!("{plural}.example.com"),
        json!({"spec": spec}),
    )
}

pub fn claim(name: &str) -> Value {
    object(
        "v1",
        "PersistentVolumeClaim",
        name,
        json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}}),
    )
}

fn deployment(name: &str) -> Value {
    let container = json!({"name": "main", "image": "busybox:1.37", "command": ["sleep", "3600"]});
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": {"terminationGracePeriodSeconds": 0, "containers": [container]}});
    object(
        "apps/v1",
        "Deployment",
        name,
        json!({"spec": {"selector": {"matchLabels": {"app": name}}, "template": template}}),
    )
}

/// What a bundle has besides one Deployment in each of its two add-ons.
#[derive(Default)]
pub struct Release<'a> {
    pub plain: Vec<Value>,
    pub templates: Vec<Value>,
    pub crds: Vec<Value>,
    pub files: Vec<(&'a str, &'a str)>,
    pub manifest: &'a str,
}

impl Release<'_> {
    #[track_caller]
    pub fn apply(self, cluster: &Cluster, version: &str) -> Output {
        cluster.lab.run_with("apply --yes", &self.build(version))
    }

    /// With a chart of this version.
    pub fn build(self, version: &str) -> PathBuf {
        let vendor = Box::leak(Box::new(Vendor::start(&["iptables", "nftables"])));

        let write = |name: &str, text: &str| {
            fs::create_dir_all(vendor.path(name).parent().unwrap()).unwrap();
            fs::write(vendor.path(name), text).unwrap()
        };
        let yaml = |objects: &[Value]| {
            objects
                .iter()
                .map(|it| format!("---\n{it:#}\n"))
                .collect::<String>()
        };
        write(
            "plain.yaml",
            &yaml(&[self.plain, vec![deployment("plain")]].concat()),
        );
        write(
            "own/Chart.yaml",
            &format!("apiVersion: v2\nname: own\nversion: {version}\n"),
        );
        write(
            "own/templates/all.yaml",
            &yaml(&[self.templates, vec![deployment("chart")]].concat()),
        );
        if !self.crds.is_empty() {
            write("own/crds/all.yaml", &yaml(&self.crds));
        }
        self.files.iter().for_each(|(name, text)| write(name, text));
        write("site.toml", &format!("{ADDONS}{}", self.manifest));
        vendor.build("", "site.kb").success();
        vendor.path("site.kb")
    }
}
