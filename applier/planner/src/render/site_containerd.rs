//! The one setting that kbundle makes in the configuration of a host's own containerd: where its registries' files are.

use kbundle_protocol::{HostFile, Part, PartKind, Run, Service, edits, paths};
use toml::{Table, Value};

use crate::model::{Node, cri_setting};

const KEY: &str = "config_path";

/// `None` where the site has set it, or it cannot be set.
pub fn part(node: &Node) -> Option<Part> {
    let (path, text) = &node
        .facts()
        .other_containerd
        .as_ref()
        .filter(|_| node.runtime.is_the_sites())?
        .file;
    let text = match node.runtime.registry_hosts.is_empty() {
        true => edited(node).ok()?,
        // It stays a part, so that a restart which was cut off is made up for.
        false => Some(text.expose().to_owned()).filter(|text| edits::undone(text) != *text)?,
    };
    Some(Part {
        kind: PartKind::RegistryPath,
        files: vec![HostFile::edited(path, text)],
        service: Some(Service {
            unit: "containerd.service".to_owned(),
            run: Run::Always,
        }),
    })
}

/// The configuration's file with that setting, or why it cannot have it.
pub fn edited(node: &Node) -> Result<String, &'static str> {
    let other = node
        .facts()
        .other_containerd
        .as_ref()
        .ok_or("it has no containerd")?;
    let effective: Table = other.config.expose().parse().unwrap_or_default();
    let table = |key| cri_setting(&effective, &["registry", key]).and_then(Value::as_table);
    let has_tls = table("configs").is_some_and(|it| it.values().any(|it| it.get("tls").is_some()));
    if has_tls || table("mirrors").is_some_and(|it| !it.is_empty()) {
        return Err(
            "its containerd has `mirrors` or `tls` under `registry`, which rule out `config_path`",
        );
    }
    let text = other.file.1.expose();
    // With kbundle's lines there already, something overrides them.
    with_setting(text).filter(|_| edits::undone(text) == text).ok_or("its containerd has no `config_path` under `registry`, and kbundle cannot add one to that file")
}

/// `None` unless the result differs in that setting alone.
pub fn with_setting(text: &str) -> Option<String> {
    let mut wanted: Table = text.parse().ok()?;
    let mut lines = Vec::from_iter(text.lines().map(|line| format!("{line}\n")));
    // An imported file's section would replace this one whole.
    let imports = wanted
        .get("imports")
        .and_then(Value::as_array)
        .is_some_and(|it| !it.is_empty());
    if !wanted.contains_key("version") && !wanted.contains_key("plugins") {
        lines.insert(0, edits::added("version = 2"));
        wanted.insert("version".to_owned(), 2.into());
    }
    let plugin = match wanted.get("version")?.as_integer()? {
        2 if !imports => "io.containerd.grpc.v1.cri",
        3.. => "io.containerd.cri.v1.images",
        _ => return None,
    };
    let registry =
        ["plugins", plugin, "registry"]
            .into_iter()
            .try_fold(&mut wanted, |table, key| {
                table
                    .entry(key)
                    .or_insert(Table::new().into())
                    .as_table_mut()
            })?;
    let former = registry.insert(KEY.to_owned(), paths::REGISTRY_HOSTS.into());
    if former.is_some_and(|it| it.as_str() != Some("")) {
        return None;
    }

    let (header, setting) = (
        format!("[plugins.\"{plugin}\".registry]"),
        format!("{KEY} = \"{}\"", paths::REGISTRY_HOSTS),
    );
    let is_header = |line: &String| line.replace('\'', "\"").trim().starts_with(&header);
    match lines.iter().position(is_header) {
        Some(start) => {
            let section = lines[start + 1..]
                .iter_mut()
                .take_while(|line| !line.trim_start().starts_with('['));
            section
                .filter(|line| line.trim_start().starts_with(KEY))
                .for_each(|line| *line = edits::disabled(line));
            lines.insert(start + 1, edits::added(&setting));
        }
        None => lines.push(edits::added(&format!("{header}\n{setting}"))),
    }
    Some(lines.concat()).filter(|text| text.parse().ok() == Some(wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_is_added_where_it_can_be_and_comes_out_again() {
        for text in [
            "",
            "# disabled_plugins = ['cri']\n",
            "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".cni]\nbin_dir = '/usr/lib/cni'\n",
            "version = 3\n[plugins]\n  [plugins.'io.containerd.cri.v1.images'.registry]\n    config_path = ''\n[other]\nconfig_path = ''\n",
        ] {
            let edited = with_setting(text).unwrap();
            let setting = cri_setting(&edited.parse().unwrap(), &["registry", KEY]).cloned();
            assert_eq!(setting, Some(paths::REGISTRY_HOSTS.into()));
            assert_eq!(edits::undone(&edited), text);
        }
        for text in [
            "[plugins.cri]\n",
            "version = 2\nimports = ['a.toml']\n",
            "version = 2\nplugins = {}\n",
        ] {
            assert_eq!(with_setting(text), None, "{text}");
        }
    }
}
