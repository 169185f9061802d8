//! `[[file]]` and `[[hook]]`: what hosts get and run.

use kbundle_bundles::{Audience, Mode, When, names};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{
    fields::{audience, check},
    location::url_or_file,
};
use crate::{Error, Source, schema::shapes};

/// What kbundle, kubeadm or the kubelet would fight over.
const RESERVED: [&str; 25] = [
    "/etc/containerd/config.toml",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/kbundle/*",
    "/etc/kubernetes/admin.conf",
    "/etc/kubernetes/controller-manager.conf",
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/scheduler.conf",
    "/etc/kubernetes/manifests/etcd.yaml",
    "/etc/kubernetes/manifests/kube-apiserver.yaml",
    "/etc/kubernetes/manifests/kube-controller-manager.yaml",
    "/etc/kubernetes/manifests/kube-scheduler.yaml",
    "/usr/local/bin/runc",
    "/etc/kubernetes/pki/*",
    "/etc/systemd/system/containerd.service",
    "/etc/systemd/system/kbundle-*",
    "/etc/systemd/system/kubelet.service",
    "/opt/kbundle/*",
    "/usr/local/bin/containerd*",
    "/usr/local/bin/kubeadm",
    "/usr/local/bin/kubectl",
    "/usr/local/bin/kubelet",
    "/var/lib/etcd/*",
    "/var/lib/kbundle/*",
    "/var/lib/kubelet/config.yaml",
];

#[derive(Debug, Clone)]
pub struct FileRequest {
    /// A URL or `file:PATH`.
    pub from: String,
    pub to: String,
    pub mode: Mode,
    pub only: Audience,
}

#[derive(Debug, Clone)]
pub struct HookRequest {
    pub name: String,
    /// A URL or `file:PATH`.
    pub script: String,
    pub when: When,
    pub only: Audience,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct FileTable {
    /// A path or a URL.
    #[schemars(with = "String")]
    from: Spanned<String>,
    /// An absolute path on the hosts.
    #[schemars(with = "String")]
    to: Spanned<String>,
    /// Such as "0644".
    #[schemars(with = "Option<String>")]
    #[schemars(pattern("^[0-7]{3,}$"))]
    mode: Option<Mode>,
    #[schemars(with = "Option<shapes::Only>")]
    only: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct HookTable {
    name: Option<String>,
    /// A path or a URL.
    #[schemars(with = "String")]
    script: Spanned<String>,
    #[schemars(with = "shapes::Moment")]
    when: When,
    #[schemars(with = "Option<shapes::Only>")]
    only: Option<Vec<String>>,
}

pub(super) fn files(
    tables: Vec<Spanned<FileTable>>,
    source: &Source,
) -> Result<Vec<FileRequest>, Error> {
    let mut files: Vec<FileRequest> = Vec::new();
    for FileTable {
        from,
        to,
        mode,
        only,
    } in tables.into_iter().map(Spanned::into_inner)
    {
        let from = check(source, from, |text| url_or_file(&text))?;
        files.push(check(source, to, |to| {
            names::HOST_PATH.check(&to)?;
            let only = audience(only)?;
            if RESERVED.iter().any(|it| *it == to || it.strip_suffix('*').is_some_and(|start| to.starts_with(start))) {
                return Err("kbundle or Kubernetes writes this path; use a drop-in, or `merge` in hosts.toml".to_owned());
            } else if files.iter().any(|other| other.to == to && other.only == only) {
                return Err("another file has this path, for the same hosts".to_owned());
            }
            Ok(FileRequest { from, to, mode: mode.unwrap_or(Mode(0o644)), only })
        })?);
    }
    Ok(files)
}

pub(super) fn hooks(
    tables: Vec<Spanned<HookTable>>,
    source: &Source,
) -> Result<Vec<HookRequest>, Error> {
    let mut hooks: Vec<HookRequest> = Vec::new();
    for HookTable {
        name,
        script,
        when,
        only,
    } in tables.into_iter().map(Spanned::into_inner)
    {
        hooks.push(check(source, script, |script| {
            let name = name.unwrap_or_else(|| {
                script
                    .rsplit('/')
                    .next()
                    .unwrap_or_default()
                    .replace(' ', "-")
            });
            names::WORD
                .check(&name)
                .map_err(|problem| format!("{problem}; give the hook a `name`"))?;
            if hooks.iter().any(|other| other.name == name) {
                return Err(format!(
                    "another hook is named {name}; give this one another `name`"
                ));
            }
            Ok(HookRequest {
                name,
                script: url_or_file(&script)?,
                when,
                only: audience(only)?,
            })
        })?);
    }
    Ok(hooks)
}
