//! What a restore must know of the cluster, read from etcd itself so that no API is needed.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use kbundle_bundles::Digest;
use kbundle_protocol::{Edit, MakeBackup, Server, backup::Saved, paths};
use serde_json::Value;

use crate::{
    host::files,
    kube::{control_plane::ControlPlane, etcd::Etcd, http::Json, kubeadm},
};

pub fn cluster_id(host: &ControlPlane) -> Result<Digest> {
    let key = || {
        Ok(Digest::of(
            files::read_if_present(Path::new(paths::SERVICE_ACCOUNT_KEY))?.unwrap_or_default(),
        ))
    };
    host.membership.cluster_id.map_or_else(key, Ok)
}

pub fn read(host: &ControlPlane, etcd: &Etcd, call: &MakeBackup, now: SystemTime) -> Result<Saved> {
    let document = |map: &str, key: &str| {
        let text =
            entry(host, etcd, map, key).with_context(|| format!("reading the ConfigMap {map}"))?;
        anyhow::Ok(
            text.map(|text| yaml_serde::from_slice::<Value>(&text))
                .transpose()?,
        )
    };
    let needed = |map, key| {
        document(map, key)?
            .with_context(|| format!("the cluster has no {key} in the ConfigMap {map}"))
    };
    let mut config = needed("kube-system/kubeadm-config", "ClusterConfiguration")?;
    let edits = match &call.edits {
        Some(edits) => edits.clone(),
        None => own_edits(host, call.patches.as_deref(), &config)?,
    };
    // A restore must start the components as they run, whoever has set them so.
    edits.iter().for_each(|edit| edit.fold_into(&mut config));
    let info = needed("kube-public/cluster-info", "kubeconfig")?;
    Ok(Saved {
        cluster: host
            .membership
            .cluster_name()
            .or(config["clusterName"].as_str())
            .unwrap_or(kbundle_protocol::DEFAULT_CLUSTER_NAME)
            .to_owned(),
        cluster_id: Some(cluster_id(host)?),
        created: humantime::format_rfc3339_seconds(now).to_string(),
        bundle: host
            .receipt
            .bundle
            .context("its receipt names no bundle: run `kbundle apply`")?,
        server: info["clusters"][0]["cluster"]["server"]
            .as_str()
            .context("cluster-info names no server")?
            .to_owned(),
        record: document("kube-system/kbundle", "record")?
            .and_then(|mut it| it.get_mut("content").map(Value::take)),
        cluster_configuration: config,
        kubelet_configuration: needed("kube-system/kubelet-config", "kubelet")?,
    })
}

/// The edits made by hand to this host's manifests. None are found while a change rewrites those.
fn own_edits(host: &ControlPlane, patches: Option<&str>, config: &Value) -> Result<Vec<Edit>> {
    let is_midway = host
        .receipt
        .unfinished
        .iter()
        .any(|it| it.rewrites_manifests());
    if is_midway || config["kubernetesVersion"] != host.version {
        return Ok(Vec::new());
    }
    let mut config = config.clone();
    // etcd's flags depend on its version.
    if let Some(local) = config
        .pointer_mut("/etcd/local")
        .filter(|it| it.is_object())
    {
        local["imageTag"] = ControlPlane::tag_of(host.etcd()).into();
    }
    let expected = kubeadm::render_manifests(&host.kubeadm_input(patches, config))?;
    let edit = |(name, pod): (&String, _)| Edit::between(name, expected.get(name)?, pod);
    Ok(host.components.iter().filter_map(edit).collect())
}

/// One entry of the ConfigMap `NAMESPACE/NAME`.
fn entry(host: &ControlPlane, etcd: &Etcd, map: &str, key: &str) -> Result<Option<Vec<u8>>> {
    let prefix = host
        .components
        .get("kube-apiserver")
        .and_then(|it| it.flag("etcd-prefix"));
    let prefix = prefix.unwrap_or("registry").trim_matches('/');
    let Some(stored) = etcd.get(&format!("/{prefix}/configmaps/{map}"))? else {
        return Ok(None);
    };
    if let Some(envelope) = stored.strip_prefix(b"k8s\0") {
        return Ok(entry_in(envelope, key).map(Vec::from));
    }
    // The site encrypts ConfigMaps too, and only an API server can read those.
    let api = Json::new(Server::Api, host.api, Duration::from_secs(10))?;
    let object = api.get(&format!(
        "/api/v1/namespaces/{}",
        map.replace('/', "/configmaps/")
    ))?;
    Ok(object["data"][key].as_str().map(Vec::from))
}

/// The envelope's field 2 is the ConfigMap, and each field 2 of that is a key and its value.
pub fn entry_in<'a>(envelope: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let mut pairs = fields(fields(envelope, 2).next()?, 2);
    fields(
        pairs.find(|pair| fields(pair, 1).next() == Some(key.as_bytes()))?,
        2,
    )
    .next()
}

/// A protobuf message's fields of this number, up to the first field that is not bytes.
fn fields(mut message: &[u8], number: usize) -> impl Iterator<Item = &[u8]> {
    let varint = |bytes: &mut &[u8]| {
        let (digits, rest) =
            bytes.split_at(bytes.iter().take(4).position(|&byte| byte < 0x80)? + 1);
        *bytes = rest;
        Some(
            digits
                .iter()
                .rfold(0, |sum, digit| sum << 7 | usize::from(digit & 0x7f)),
        )
    };
    let next = move || {
        let tag = varint(&mut message).filter(|tag| tag & 7 == 2)?;
        let length = varint(&mut message)?;
        let value = message.split_off(..length)?;
        Some((tag >> 3, value))
    };
    std::iter::from_fn(next)
        .filter(move |it| it.0 == number)
        .map(|it| it.1)
}

#[cfg(test)]
mod tests {
    use super::entry_in;

    #[test]
    fn an_entry_is_found_and_a_cut_message_gives_none() {
        let field = |number: u8, value: &[u8]| {
            [
                &[
                    number << 3 | 2,
                    value.len() as u8 | 0x80,
                    (value.len() >> 7) as u8,
                ],
                value,
            ]
            .concat()
        };
        let pair = |key: &str, value: &[u8]| {
            field(2, &[field(1, key.as_bytes()), field(2, value)].concat())
        };
        let map = [
            field(1, b"metadata"),
            pair("one", b"two"),
            pair("two", &[b'x'; 300]),
        ]
        .concat();
        let envelope = [field(1, b"v1"), field(2, &map)].concat();
        assert_eq!(entry_in(&envelope, "two"), Some(&[b'x'; 300][..]));
        assert_eq!(entry_in(&envelope, "three"), None);
        for end in 0..envelope.len() {
            assert_eq!(entry_in(&envelope[..end], "two"), None);
        }
    }
}
