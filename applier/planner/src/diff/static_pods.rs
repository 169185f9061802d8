//! What becomes of an edit that was made to a manifest by hand.

use kbundle_protocol::{Edit, Flag, Mount, section_of};

use super::change::{API_SERVER, ETCD};
use crate::{
    kube::{Overlay, objects::items},
    model::DesiredState,
    secrets::shown,
};

/// What the inventory has to do with an edit.
pub trait AgainstInventory: Sized {
    /// Without what the inventory has a say in. `None` if writing the manifest anew would then lose nothing.
    fn unless_listed(self, desired: &DesiredState) -> Option<Self>;
    fn describe(&self) -> String;
    /// The remedy, with the lines of the inventory that keep its flags and mounts.
    fn remedy(&self) -> String;
}

impl AgainstInventory for Edit {
    fn unless_listed(mut self, desired: &DesiredState) -> Option<Self> {
        let (wanted, applied) = (
            Overlay::wanted(desired).cluster,
            &desired.settings.record.applied.cluster,
        );
        let (listed, former) = (
            Flag::listed(&wanted, &self.component),
            Flag::listed(applied, &self.component),
        );
        // A listed flag replaces all that kubeadm would give of its name.
        let is_listed = |flag: &Flag| {
            if flag.is_repeatable() {
                let mut same = self.running.iter().filter(|it| it.name == flag.name);
                return same.all(|it| listed.contains(it) || former.contains(it));
            }
            listed
                .iter()
                .any(|it| it == flag || (it.name == flag.name && !former.contains(it)))
        };
        self.flags.retain(|flag| !is_listed(flag));
        let mounts = Mount::listed(&wanted, &self.component);
        self.mounts.retain(|mount| {
            !mounts
                .iter()
                .any(|it| it.mount_path.starts_with(&mount.mount_path))
        });
        let is_set_anew = |name: &str| {
            listed
                .iter()
                .any(|it| it.name == name && !former.contains(it))
        };
        let is_dropped = |name: &str| {
            former
                .iter()
                .any(|it| it.name == name && !listed.contains(it))
        };
        self.removed_flags
            .retain(|name| !is_set_anew(name) && !is_dropped(name));
        let place = format!("{}/extraEnvs", section_of(&self.component));
        let [listed, former] =
            [&wanted, applied].map(|it| it.pointer(&place).map_or(&[][..], items));
        let changed = listed
            .iter()
            .chain(former)
            .filter(|it| !(listed.contains(it) && former.contains(it)));
        for variable in changed {
            self.tuned
                .retain(|it| it.strip_prefix("env.") != variable["name"].as_str());
        }
        (!self.is_empty()).then_some(self)
    }

    fn describe(&self) -> String {
        let flags = self
            .flags
            .iter()
            .map(|flag| format!("it has --{}={}", flag.name, shown(&flag.name, &flag.value)));
        let removed = self
            .removed_flags
            .iter()
            .map(|name| format!("it lacks --{name}"));
        let mounts = self
            .mounts
            .iter()
            .map(|mount| format!("it mounts {}", mount.host_path.display()));
        let tuned = self.tuned.iter().map(|name| format!("it changes {name}"));
        let lines = Vec::from_iter(flags.chain(removed).chain(mounts).chain(tuned)).join("\n");
        format!(
            "the manifest of {} differs from the cluster's configuration:\n{lines}",
            self.component
        )
    }

    fn remedy(&self) -> String {
        let (table, section) = match &*self.component {
            API_SERVER => ("api-server", "apiServer"),
            ETCD => (ETCD, ""),
            "kube-controller-manager" => ("controller-manager", "controllerManager"),
            _ => ("scheduler", "scheduler"),
        };
        let mut lines = String::new();
        let (repeated, single): (Vec<_>, Vec<_>) =
            self.flags.iter().partition(|it| it.is_repeatable());
        if !single.is_empty() {
            lines += &format!("\n[cluster.{table}.args]");
            let last = std::collections::BTreeMap::from_iter(
                single.iter().map(|flag| (&flag.name, &flag.value)),
            );
            lines.extend(last.into_iter().map(|(name, value)| {
                match shown(name, value) == *value {
                    true => format!("\n{name} = {}", toml::Value::from(&**value)),
                    // Not TOML, so that it cannot be pasted as it is.
                    false => format!("\n{name} = <its value in the manifest>"),
                }
            }));
        }
        for flag in self
            .running
            .iter()
            .filter(|it| repeated.iter().any(|flag| flag.name == it.name))
        {
            lines += &format!(
                "\n[[merge.cluster.{section}.extraArgs]]\n{}",
                toml::to_string(flag).unwrap_or_default().trim_end()
            );
        }
        for mount in self.mounts.iter().filter(|_| !section.is_empty()) {
            let fields = toml::to_string(mount).unwrap_or_default();
            lines += &format!(
                "\n[[merge.cluster.{section}.extraVolumes]]\n{}",
                fields.trim_end()
            );
        }
        let undo = format!(
            "undo the edit in {}",
            kbundle_protocol::paths::manifest(&self.component).display()
        );
        let undo = match self.tuned.is_empty() {
            true => undo,
            false => format!(
                "{undo} (a variable can stay under `extraEnvs` in [merge.cluster], and resources or probes in a patch whose directory `patches` in [merge.init] and [merge.join] names)"
            ),
        };
        match lines.is_empty() {
            true => undo,
            false => format!("{undo}, or keep it with these lines in the inventory:{lines}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use kbundle_protocol::StaticPod;
    use serde_json::{Value, json};

    use super::*;

    fn pod(command: &[&str], mounted: &[&str]) -> StaticPod {
        let volumes = Vec::from_iter(
            mounted
                .iter()
                .map(|path| json!({"name": &path[1..], "hostPath": {"path": path}})),
        );
        let mounts = Vec::from_iter(
            mounted
                .iter()
                .map(|path| json!({"name": &path[1..], "mountPath": path})),
        );
        StaticPod::of(&json!({"spec": {"containers": [{"image": "a", "command": command, "volumeMounts": mounts}], "volumes": volumes}})).unwrap()
    }

    #[test]
    fn variables_and_resources_that_were_set_by_hand_are_named_without_their_values() {
        let pod = |variables: Value, resources: Value| {
            let container = json!({"image": "a", "env": variables, "resources": resources});
            StaticPod::of(&json!({"spec": {"containers": [container]}})).unwrap()
        };
        let usual = pod(json!([]), json!({"requests": {"cpu": "250m"}}));
        let variables =
            json!([{"name": "TOKEN", "value": "hunter2"}, {"name": "no_proxy", "value": "a"}]);
        let tuned = pod(
            variables,
            json!({"requests": {"cpu": "250m"}, "limits": {"memory": "8Gi"}}),
        );
        let edit = Edit::between(API_SERVER, &usual, &tuned).unwrap();
        assert!(edit.describe().ends_with(
            ":\nit changes env.TOKEN\nit changes env.no_proxy\nit changes limits.memory"
        ));
        assert!(!format!("{tuned:?}").contains("hunter2"));
    }

    #[test]
    fn a_repeated_flag_is_kept_with_all_of_its_values_in_order() {
        let expected = pod(&["api", "--service-account-issuer=old"], &[]);
        let running = pod(
            &[
                "api",
                "--service-account-issuer=new",
                "--service-account-issuer=old",
            ],
            &[],
        );
        let edit = Edit::between(API_SERVER, &expected, &running).unwrap();
        let lines: Value = toml::from_str(edit.remedy().split_once('\n').unwrap().1).unwrap();
        let mut config = json!({"apiServer": {}});
        edit.fold_into(&mut config);
        assert_eq!(config["apiServer"]["extraArgs"], json!(running.flags));
        assert_eq!(lines, json!({"merge": {"cluster": config}}));
    }

    #[test]
    fn an_edit_is_found_and_its_remedy_is_an_inventory_that_keeps_it() {
        let expected = pod(&["api", "--a=1", "--b=2", "--c=3"], &["/pki"]);
        assert_eq!(Edit::between(API_SERVER, &expected, &expected), None);
        let running = pod(
            &["api", "--new", "say \"x\"", "--a=1", "--b=9"],
            &["/pki", "/keys"],
        );
        let edit = Edit::between(API_SERVER, &expected, &running).unwrap();
        assert!(
            edit.describe()
                .ends_with("it has --new=say \"x\"\nit has --b=9\nit lacks --c\nit mounts /keys")
        );

        let lines: Value = toml::from_str(edit.remedy().split_once('\n').unwrap().1).unwrap();
        assert_eq!(
            lines["cluster"]["api-server"]["args"],
            json!({"b": "9", "new": "say \"x\""})
        );
        let mut config = json!({"apiServer": {"extraArgs": [{"name": "b", "value": "2"}]}});
        edit.fold_into(&mut config);
        assert_eq!(
            config["apiServer"]["extraVolumes"],
            lines["merge"]["cluster"]["apiServer"]["extraVolumes"]
        );
        assert_eq!(
            config["apiServer"]["extraArgs"],
            json!([{"name": "new", "value": "say \"x\""}, {"name": "b", "value": "9"}])
        );
    }

    #[test]
    fn a_probe_that_was_edited_or_removed_is_found() {
        let pod = |probes: Value| {
            let mut container = probes;
            container["image"] = "a".into();
            StaticPod::of(&json!({"spec": {"containers": [container]}})).unwrap()
        };
        let probe = |port: Value, failures: u32| json!({"httpGet": {"path": "/livez", "port": port}, "failureThreshold": failures});
        let usual = pod(
            json!({"livenessProbe": probe(6443.into(), 8), "startupProbe": probe(6443.into(), 24)}),
        );
        let tuned = |probes| Edit::between(API_SERVER, &usual, &pod(probes)).map(|it| it.tuned);
        // kubeadm's versions and timeouts vary these.
        let varied = json!({"livenessProbe": probe("probe-port".into(), 8), "startupProbe": probe(6443.into(), 60)});
        assert_eq!(tuned(varied), None);
        let edited = json!({"livenessProbe": probe(6443.into(), 80)});
        assert_eq!(tuned(edited).unwrap(), ["livenessProbe", "startupProbe"]);
    }

    #[test]
    fn a_secret_flags_value_is_not_shown() {
        let running = pod(&["api", "--oidc-client-secret=a hunter2"], &[]);
        let edit = Edit::between(API_SERVER, &pod(&["api"], &[]), &running).unwrap();
        let shown = edit.describe() + &edit.remedy();
        assert!(!shown.contains("hunter2"), "{shown}");
        let lines = edit.remedy().split_once('\n').unwrap().1.to_owned();
        assert!(toml::from_str::<Value>(&lines).is_err(), "{lines}");
    }
}
