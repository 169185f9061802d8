//! What taking a node apart, and saving and restoring etcd, need to say.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::Secret;

/// Where a node keeps its state.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DataDirs {
    pub cri_socket: PathBuf,
    pub containerd: PathBuf,
    pub kubelet: PathBuf,
    pub etcd: PathBuf,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BackupPiece {
    /// Of the whole file.
    pub size: u64,
    pub base64: Secret,
}

/// What runs the programs in etcd's image.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Containerd {
    pub socket: PathBuf,
    pub snapshotter: Option<String>,
}

/// A member of an etcd that starts from a snapshot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewMember {
    pub name: String,
    /// Each member's address for its peers, by name.
    pub peers: BTreeMap<String, SocketAddr>,
    /// Decides the cluster's ID, by which it turns away the members of its former life.
    pub token: String,
    pub data: PathBuf,
    /// Clients may have seen later data than the snapshot has.
    pub goes_back: bool,
}
