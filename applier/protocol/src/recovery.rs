//! What taking a node apart, and saving and restoring etcd, need to say.

use std::{net::SocketAddr, path::PathBuf};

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
pub struct SnapshotPiece {
    /// Of the whole snapshot.
    pub size: u64,
    pub base64: Secret,
}

/// The only member of an etcd that starts from a snapshot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FirstMember {
    pub name: String,
    pub peer: SocketAddr,
    /// Decides the cluster's ID, by which it turns away the members of its former life.
    pub token: String,
    pub data: PathBuf,
}
