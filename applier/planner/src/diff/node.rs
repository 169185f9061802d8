//! What a node should hold, and what its host found to differ.

use std::collections::{BTreeMap, BTreeSet};

use kbundle_bundles::{Blob, Digest, Pack};
use kbundle_protocol::{Damage, Drift, Findings, Part, PartKind};

use crate::{
    kube::NodePods,
    model::{DesiredState, HostId, JoinState, Node},
    render::{
        self,
        artifacts::{self, Artifacts},
        pod_network,
    },
};

pub struct NodeDiff<'a> {
    pub node: &'a Node<'a>,
    pub artifacts: Artifacts,
    pub parts: Vec<Part>,
    pub findings: Findings,
    /// Empty unless the host was asked to hash its files again.
    pub damage: Damage,
    /// The packs that hold what it lacks, in the bundle's order.
    pub packs: Vec<&'a Pack>,
    /// What it lacks and no pack holds, each with the hosts that have it.
    pub copies: Vec<(Blob, Vec<HostId>)>,
    /// What its patches need and it lacks, each with the hosts that have it.
    pub patch_bases: Vec<(Blob, Vec<HostId>)>,
    /// The documents of images that it lacks and that no pack holds. It can do without them.
    pub spare_blobs: Vec<Blob>,
    /// Its pods, if it is to be drained.
    pub node_pods: NodePods,
    /// Those that it will hold besides this one, the latest first.
    pub earlier_bundles: Vec<Digest>,
    /// It has had this bundle applied before, and none since.
    pub runs_bundle: bool,
}

impl<'a> NodeDiff<'a> {
    /// The budgets that would block its drain. Empty if a hook may relax them first.
    pub fn drain_blockers(&self, desired: &DesiredState) -> Vec<crate::Problem> {
        match self.node_pods.have_nowhere_to_go || desired.inventory.upgrade.before_drain.is_some()
        {
            true => Vec::new(),
            false => self.node_pods.blockers(self.node.config()),
        }
    }

    /// What to ask of a node, and no findings yet.
    pub fn wanted(desired: &DesiredState, node: &'a Node<'a>) -> Self {
        let mut parts = render::parts(desired, node);
        if let (Some(object), JoinState::Member, true) = (
            node.object,
            node.join_state,
            desired.settings.has_default_network(),
        ) {
            parts.extend(
                pod_network::bridge(node, object).filter(|_| node.adopted_config().is_none()),
            );
            parts.push(pod_network::routes(desired, node, &desired.peers));
        }
        Self {
            node,
            artifacts: Artifacts::of(desired, node),
            parts,
            findings: Findings::default(),
            damage: Damage::default(),
            packs: Vec::new(),
            copies: Vec::new(),
            patch_bases: Vec::new(),
            spare_blobs: Vec::new(),
            node_pods: NodePods::default(),
            earlier_bundles: Vec::new(),
            runs_bundle: false,
        }
    }

    pub fn with(self, mut findings: Findings, packs: &'a [Pack]) -> Self {
        findings
            .missing_blobs
            .extend(self.damage.blobs.iter().map(|&digest| (digest, 0)));
        let mut spare_blobs = Vec::new();
        if !findings.missing_blobs.is_empty() {
            let carried = packs
                .iter()
                .flat_map(|pack| &pack.segments)
                .map(|it| it.blob);
            let others = BTreeSet::from_iter(carried.chain(self.artifacts.required_blobs()));
            spare_blobs = self.artifacts.blobs();
            spare_blobs.retain(|it| {
                !others.contains(it) && findings.missing_blobs.remove(&it.digest).is_some()
            });
        }
        Self {
            packs: artifacts::packs_for(packs, &findings.missing_blobs),
            spare_blobs,
            findings,
            ..self
        }
    }

    /// Whether the site has yet to agree to a change in how its containerd pulls.
    pub fn awaits_consent(&self) -> bool {
        self.findings
            .drift
            .keys()
            .any(|&kind| render::mirrors::needs_consent(self.node, kind))
    }

    /// Whether it is blank, and so may install what has arrived while the rest is on its way.
    pub fn installs_early(&self) -> bool {
        self.node.join_state == JoinState::Fresh
            && self.node.facts().receipt.bundle.is_none()
            && self.damage.blobs.is_empty()
            // Its reload forgets rules that are not permanent, as the relay's may be.
            && self.drifted(PartKind::Firewalld).is_none()
    }

    pub fn needs_delivery(&self) -> bool {
        !self.packs.is_empty() || !self.copies.is_empty() || !self.findings.keeps_contents
    }

    /// Each blob that its packs patch, with the blob that they need.
    pub fn patched(&self) -> BTreeMap<Blob, Blob> {
        self.packs
            .iter()
            .filter_map(|pack| pack.patches())
            .collect()
    }

    /// Leaves out an image that the host cannot get.
    pub fn do_without(&mut self, image: &str) {
        self.artifacts
            .images
            .iter_mut()
            .for_each(|set| set.images.retain(|it| it.name() != image));
        self.findings.missing_images.retain(|it| it != image);
        let wanted = BTreeSet::from_iter(self.artifacts.blobs().into_iter().map(|it| it.digest));
        self.findings
            .missing_blobs
            .retain(|digest, _| wanted.contains(digest));
        self.copies
            .retain(|(blob, _)| wanted.contains(&blob.digest));
    }

    pub fn part(&self, kind: PartKind) -> Option<&Part> {
        self.parts.iter().find(|part| part.kind == kind)
    }

    /// Whether the switch to new programs restarts this part's service.
    /// After a switch that was cut off, there is no telling which containerd runs.
    pub fn restarts_on_switch(&self, part: PartKind) -> bool {
        let is_new = self
            .findings
            .new_programs
            .iter()
            .any(|path| path.starts_with("bin/containerd"));
        self.part(part).is_some()
            && (part == PartKind::Kubelet
                || is_new
                || self.node.is_midway(kbundle_protocol::Unfinished::Programs))
    }

    /// A part that differs, and how.
    pub fn drifted(&self, kind: PartKind) -> Option<(&Part, &Drift)> {
        self.part(kind).zip(self.findings.drift.get(&kind))
    }
}

/// What a control plane must have before it joins a cluster whose components kbundle did not configure.
pub fn mounted_by_others(desired: &DesiredState, node: &Node) -> Vec<std::path::PathBuf> {
    let joins = node.is_control_plane()
        && node.join_state != JoinState::Member
        && !desired.settings.is_created();
    let components = desired
        .cluster
        .filter(|_| joins)
        .into_iter()
        .flat_map(|cluster| {
            ["apiServer", "controllerManager", "scheduler"].map(|name| &cluster.config[name])
        });
    let volumes = components
        .filter_map(|component| component["extraVolumes"].as_array())
        .flatten();
    let must_exist = volumes.filter(|volume| {
        !volume["pathType"]
            .as_str()
            .is_some_and(|kind| kind.ends_with("OrCreate"))
    });
    let is_the_inventorys = |volume: &&serde_json::Value| {
        volume["name"]
            .as_str()
            .is_some_and(|name| name.starts_with("kbundle-"))
    };
    must_exist
        .filter(|volume| !is_the_inventorys(volume))
        .filter_map(|volume| Some(volume["hostPath"].as_str()?.into()))
        .collect()
}
