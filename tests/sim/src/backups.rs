//! The backups that a host makes and keeps, and the data that it starts again from.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use kbundle_bundles::{Blob, Digest};
use kbundle_protocol::{
    MakeBackup, RestoreEtcd, Stage, Unfinished,
    backup::{Name, NeededFiles, NewBackup, Saved, StoredBackup, Writer},
};
use serde_json::Value;

use crate::{
    Result, World,
    cluster::{Etcd, Member},
    host::EtcdData,
    store::{SYSTEM, Store, text},
};

pub const IN_TRANSIT: &str = "in-transit";

impl World {
    pub(crate) fn make_backup(&mut self, index: usize, call: MakeBackup) -> Result<NewBackup> {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(self.unique());
        let host = &self.hosts[index];
        let own = call.salvage.as_ref().and(host.etcd).map(|it| it.cluster);
        let store = &self.clusters[own
            .or(self.served_by_etcd(index))
            .ok_or("etcd does not answer")?]
        .store;
        let membership = host
            .receipt
            .membership
            .as_ref()
            .filter(|it| it.stage == Stage::Done)
            .ok_or("it has not joined")?;
        let document = |namespace, map, key: &str| {
            yaml_serde::from_str::<Value>(text(
                &store.get("configmaps", namespace, map)?["data"][key],
            ))
            .ok()
        };
        let mut config =
            document(SYSTEM, "kubeadm-config", "ClusterConfiguration").unwrap_or_default();
        call.edits
            .iter()
            .flatten()
            .for_each(|edit| edit.fold_into(&mut config));
        let info = document("kube-public", "cluster-info", "kubeconfig").unwrap_or_default();
        let saved = Saved {
            cluster: membership.cluster.clone(),
            cluster_id: membership.cluster_id,
            created: humantime::format_rfc3339(time).to_string(),
            bundle: host.receipt.bundle.ok_or("it has no bundle")?,
            server: text(&info["clusters"][0]["cluster"]["server"]).to_owned(),
            record: document(SYSTEM, "kbundle", "record").map(|it| it["content"].clone()),
            cluster_configuration: config,
            kubelet_configuration: document(SYSTEM, "kubelet-config", "kubelet")
                .unwrap_or_default(),
        };
        let (mut files, mut needed) = (
            call.files,
            NeededFiles::of(host.components().map(|(_, pod)| pod)),
        );
        while let Some(path) = needed.next_path() {
            let text = host
                .text(&path)
                .ok_or(format!("it has no {}", path.display()))?;
            files.insert(path.display().to_string(), text.to_owned().into());
        }
        let (mut snapshot, mut bytes) = (store.to_bytes(), Vec::new());
        snapshot.extend(*Digest::of(&snapshot).as_bytes());
        let mut writer = Writer::begin(&mut bytes, &saved, &files, snapshot.len() as u64).unwrap();
        writer.write(&snapshot).unwrap();
        writer.finish().unwrap();
        let name = |reason| {
            Name {
                cluster: saved.cluster.clone(),
                node: host.name.clone(),
                time,
                id: String::new(),
                revision: store.revision(),
                reason,
            }
            .to_string()
        };
        let made = NewBackup {
            path: call.reason.map_or(IN_TRANSIT.to_owned(), name).into(),
            file: Blob::of(&bytes),
            snapshot: Blob::of(&snapshot),
            files: files.keys().map(PathBuf::from).collect(),
            revision: store.revision(),
            saved,
        };
        self.hosts[index]
            .backups
            .insert(made.path.clone(), bytes.into());
        Ok(made)
    }

    pub(crate) fn list_backups(&self, index: usize) -> Vec<StoredBackup> {
        let kept = |path: &PathBuf| {
            Some(StoredBackup {
                // The service that would keep them fresh is not simulated.
                name: Name {
                    time: SystemTime::now(),
                    ..Name::parse(path.to_str()?)?
                },
                path: path.clone(),
            })
        };
        self.hosts[index].backups.keys().filter_map(kept).collect()
    }

    /// Hosts that restore with the same token are members of one etcd.
    pub(crate) fn restore_etcd(&mut self, index: usize, call: RestoreEtcd) -> Result<()> {
        let host = &mut self.hosts[index];
        let may = host.etcd.is_none() || host.receipt.unfinished.contains(&Unfinished::Address);
        let bytes = host.uploads.remove(&call.snapshot.digest).filter(|_| may);
        let bytes = bytes.ok_or("the snapshot is missing, or etcd's data is there already")?;
        let token = call.member.token;
        if !self.clusters.iter().any(|it| it.token == token) {
            let peers = call.member.peers.into_iter();
            let members = peers
                .map(|(name, peer)| Member {
                    id: self.unique(),
                    name,
                    ip: peer.ip(),
                })
                .collect();
            let store = Store::from_bytes(&bytes[..bytes.len() - 32]);
            self.clusters.push(Etcd {
                members,
                store,
                token: token.clone(),
                ..Etcd::default()
            });
        }
        let cluster = self
            .clusters
            .iter()
            .position(|it| it.token == token)
            .unwrap();
        let member = self.clusters[cluster]
            .members
            .iter()
            .find(|it| it.name == call.member.name)
            .unwrap()
            .id;
        self.hosts[index].etcd = Some(EtcdData { cluster, member });
        Ok(())
    }
}
