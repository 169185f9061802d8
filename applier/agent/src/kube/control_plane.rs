//! This host as a control plane, going by its own files.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::{Context, Result};
use kbundle_protocol::{Membership, Receipt, Secret, Stage, StaticPod, kubeadm_input};
use serde_json::Value;

use crate::{host::facts, state::receipt};

pub struct ControlPlane {
    pub receipt: Receipt,
    pub membership: Membership,
    pub api: SocketAddr,
    /// Of its API server, such as `v1.34.3`.
    pub version: String,
    pub components: BTreeMap<String, StaticPod>,
}

impl ControlPlane {
    pub fn find() -> Result<Self> {
        let (receipt, files) = (receipt::read()?, facts::kubernetes_files()?);
        let membership = receipt
            .membership
            .clone()
            .filter(|it| it.stage == Stage::Done);
        let (api, version) = (files
            .api_server
            .zip(Self::tag_of(files.components.get("kube-apiserver"))))
        .context("its API server's manifest is missing or damaged")?;
        Ok(Self {
            membership: membership.context("it has not joined a cluster")?,
            receipt,
            api,
            version,
            components: files.components,
        })
    }

    pub fn tag_of(pod: Option<&StaticPod>) -> Option<String> {
        let (_, tag) = pod?.image.split('@').next()?.rsplit_once(':')?;
        // A tag cannot hold the plus of a version's build metadata.
        Some(tag.replace('_', "+"))
    }

    /// Its etcd's manifest. `None` where etcd is external.
    pub fn etcd(&self) -> Option<&StaticPod> {
        self.components.get("etcd")
    }

    pub fn kubeadm_input(&self, patches: Option<&str>, cluster: Value) -> Secret {
        kubeadm_input(
            &self.membership.node,
            self.api,
            &self.version,
            patches,
            cluster,
        )
    }
}
