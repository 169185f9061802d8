//! Finds out where a node's pods could go.

use std::collections::{BTreeMap, btree_map::Entry};

use anyhow::Result;
use k8s_openapi::api::{
    core::v1::{PersistentVolume, Pod},
    policy::v1::PodDisruptionBudget,
};
use kbundle_planner::kube::{
    NodePods, budgets,
    objects::{KubeNode, controller, has_ended, text},
    room::Room,
    scheduling::{self, are_siblings},
};
use serde_json::Value;

use super::{
    api::Api,
    path,
    requests::{nodes, pods_on},
};

/// What becomes of the pods that no other node can take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stranded {
    /// The node comes back, so they run on.
    Stay,
    Leave,
}

/// The nodes, volumes and budgets that decide whether pods can go, and where.
pub struct Placement {
    nodes: Vec<KubeNode>,
    volumes: Vec<Value>,
    budgets: Vec<Value>,
}

impl Placement {
    pub async fn read(api: &Api<'_>) -> Result<Self> {
        let volumes = path::all::<PersistentVolume>();
        let budgets = path::all::<PodDisruptionBudget>();
        let (nodes, volumes, budgets) =
            futures_util::try_join!(nodes(api), api.list(&volumes), api.list(&budgets))?;
        Ok(Self {
            nodes,
            volumes,
            budgets,
        })
    }

    /// Counts on those of these nodes that kbundle has cordoned, as they return before any other goes.
    pub fn expecting(mut self, names: &[&str]) -> Self {
        for node in self
            .nodes
            .iter_mut()
            .filter(|it| it.is_held() && names.contains(&&*it.name))
        {
            node.unschedulable = false;
            node.taints
                .retain(|taint| taint["key"] != "node.kubernetes.io/unschedulable");
        }
        self
    }

    pub async fn node_pods(
        &self,
        api: &Api<'_>,
        node: &str,
        stranded: Stranded,
    ) -> Result<NodePods> {
        let all = pods_on(api, node).await?;
        let is_movable = |pod: &&Value| {
            let belongs_here = controller(pod)
                .is_some_and(|owner| owner["kind"] == "DaemonSet" || owner["kind"] == "Node");
            !belongs_here
                && !has_ended(pod)
                && !text(&pod["metadata"]["name"]).starts_with(kbundle_protocol::PROBE_PREFIX)
        };
        let others = || self.nodes.iter().filter(|other| other.name != node);
        let (mut leaving, mut staying) = (Vec::new(), Vec::new());
        let mut rooms = BTreeMap::new();
        for pod in all.iter().filter(is_movable) {
            let neighbours = match pod["spec"]["affinity"]["podAntiAffinity"] {
                Value::Null => Vec::new(),
                _ => siblings(api, pod).await?,
            };
            let mut leaves = stranded == Stranded::Leave;
            for other in others()
                .filter(|other| scheduling::can_move(pod, other, &neighbours, &self.volumes))
            {
                if leaves {
                    break;
                }
                let room = match rooms.entry(&other.name) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(Room::of(other, &pods_on(api, &other.name).await?))
                    }
                };
                leaves = room.fits(pod);
                if leaves {
                    room.take(pod);
                }
            }
            match leaves {
                true => leaving.push(pod.clone()),
                false => staying.push(pod.clone()),
            }
        }
        let have_nowhere_to_go = !others()
            .any(|other| scheduling::can_move(&Value::Null, other, &[], &[]))
            && leaving.iter().all(|pod| {
                pod["metadata"]["namespace"] == "kube-system" || controller(pod).is_none()
            });
        let forbid = |pod| budgets::forbid(&self.budgets, pod);
        Ok(NodePods {
            pinned: leaving.iter().filter_map(forbid).collect(),
            leaving,
            staying,
            have_nowhere_to_go,
            all,
        })
    }

    /// The claimed volumes whose data lies on `node`, and on none of the nodes that stay.
    pub fn local_volumes(
        &self,
        node: &KubeNode,
        node_pods: &NodePods,
        stays: impl Fn(&KubeNode) -> bool,
    ) -> Vec<String> {
        let is_local = |volume: &&Value| match volume["spec"]["nodeAffinity"]["required"] {
            Value::Null => {
                volume["spec"]["hostPath"].is_object()
                    && node_pods
                        .all
                        .iter()
                        .any(|pod| scheduling::claims(pod, volume))
            }
            _ => {
                scheduling::can_mount(node, volume)
                    && !self
                        .nodes
                        .iter()
                        .any(|other| stays(other) && scheduling::can_mount(other, volume))
            }
        };
        let describe = |volume: &Value| {
            let claim = &volume["spec"]["claimRef"];
            let (namespace, name) = (claim["namespace"].as_str()?, claim["name"].as_str()?);
            Some(format!(
                "the volume {} of the claim {namespace}/{name}",
                text(&volume["metadata"]["name"])
            ))
        };
        self.volumes
            .iter()
            .filter(|volume| volume["status"]["phase"] != "Released")
            .filter(is_local)
            .filter_map(describe)
            .collect()
    }
}

/// The pods of its controller, itself among them.
pub async fn siblings(api: &Api<'_>, pod: &Value) -> Result<Vec<Value>> {
    let metadata = &pod["metadata"];
    let mut path = path::within::<Pod>(text(&metadata["namespace"]));
    if let Some(hash) = metadata["labels"]["pod-template-hash"].as_str() {
        path = path.labels(&format!("pod-template-hash={hash}"));
    }
    let mut pods = api.list(&path).await?;
    pods.retain(|other| are_siblings(pod, other));
    Ok(pods)
}
