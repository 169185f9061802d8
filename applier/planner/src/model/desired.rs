//! The cluster as it should be: the inventory, the hosts' facts and the cluster's state, with every default worked out.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use kbundle_bundles::{Addon, Digest, Image, Lock};
use kbundle_manifests::inventory::{API_PORT, Inventory, KubeProxy, NetworkPolicy, Role};
use kbundle_protocol::{Entry, Peers, Secret, Stage};

use super::{
    addon::{LeavingAddon, PendingAddon},
    host::ObservedHost,
    identity,
    intent::{Adoption, Intent, Snapshot},
    minor::Minor,
    node::{JoinState, Node},
    runtime::Runtime,
    settings::{Settings, installs_a_network},
};
use crate::{
    diff::rebuilt::Superseded,
    kube::{ClusterState, Loaded, ObjectKey, etcd, objects},
    problem::Problem,
};

pub struct DesiredState<'a> {
    pub lock: &'a Lock,
    pub inventory: &'a Inventory,
    /// `None` until a first control plane is up.
    pub cluster: Option<&'a ClusterState>,
    /// The cluster's Nodes, as the pod network sees them.
    pub peers: Peers,
    pub registry_password: Option<&'a Secret>,
    /// The cluster's, or what the inventory says of it while there is none.
    pub kubeadm_config: serde_json::Value,
    pub settings: Settings,
    /// Hosts that cannot be worked out are left out, each with a problem.
    pub nodes: Vec<Node<'a>>,
    pub problems: Vec<Problem>,
    /// Those that the cluster lacks as they are now. Finding them takes I/O, so this starts empty.
    pub addons: Vec<PendingAddon<'a>>,
    /// Those that the cluster has and is not to keep. This starts empty too, as do the next two.
    pub leaving: Vec<LeavingAddon>,
    pub superseded: Superseded,
    /// The workloads whose pods run one of those, each with its name.
    pub outdated: BTreeMap<ObjectKey, String>,
    pub loaded: Loaded,
    /// `None` until the cluster has its keys.
    pub cluster_id: Option<Digest>,
    /// The allowed signers that the bundle was checked against.
    pub signers: Option<String>,
    /// The size of the snapshot that the first control plane starts from, in a restore.
    pub restored_bytes: Option<u64>,
}

fn network_addon<'a>(lock: &'a Lock, inventory: &Inventory) -> Option<&'a str> {
    let name = &lock.pod_network()?.name;
    inventory
        .addons
        .get(name)
        .is_none_or(|it| it.enabled)
        .then_some(name)
}

impl<'a> DesiredState<'a> {
    pub fn new(
        lock: &'a Lock,
        inventory: &'a Inventory,
        registry_password: Option<&'a Secret>,
        hosts: &'a [ObservedHost],
        cluster: Option<&'a ClusterState>,
        intent: Intent<'a>,
    ) -> Self {
        let mut problems = Vec::new();
        let record = match intent {
            Intent::Adopt(Adoption {
                record: Some(record),
                ..
            }) => Some(record),
            _ => cluster.and_then(|it| it.record.as_ref()),
        };
        let mut settings = Settings::new(inventory, hosts, cluster, record, &mut problems);
        if let Some(addon) = network_addon(lock, inventory) {
            problems.extend(settings.give_way_to(addon, inventory, record.is_some()));
        }
        let mut nodes = Vec::new();
        for host in hosts {
            let runtime = match Runtime::as_member(
                &host.config,
                &host.facts,
                intent.membership(host, cluster),
            ) {
                Ok(runtime) => runtime,
                Err(problem) if intent.selects(host) => {
                    problems.push(problem.on(host.config.label()));
                    Runtime::unusable(&host.config)
                }
                Err(_) => continue,
            };
            match Node::new(host, intent, inventory, &settings, cluster, runtime) {
                Ok(node) => nodes.push(node),
                Err(problem) if intent.selects(host) => {
                    problems.push(problem.on(host.config.label()))
                }
                Err(_) => {}
            }
        }
        Self {
            kubeadm_config: cluster.map_or_else(
                || serde_json::json!(inventory.cluster.merge.cluster),
                |cluster| cluster.config.clone(),
            ),
            lock,
            inventory,
            cluster,
            peers: objects::peers(cluster.map_or(&[], |it| &it.nodes)),
            registry_password,
            settings,
            nodes,
            problems,
            addons: Vec::new(),
            leaving: Vec::new(),
            superseded: Superseded::new(),
            outdated: BTreeMap::new(),
            loaded: cluster.map(|it| it.loaded.clone()).unwrap_or_default(),
            cluster_id: identity::cluster_id(hosts),
            signers: None,
            restored_bytes: None,
        }
    }

    /// The control planes, about to create a cluster that has a backup's settings and data.
    pub fn for_restore(
        lock: &'a Lock,
        inventory: &'a Inventory,
        registry_password: Option<&'a Secret>,
        hosts: &'a [ObservedHost],
        saved: &'a ClusterState,
        snapshot: Snapshot,
    ) -> Self {
        let mut whole = Self::new(
            lock,
            inventory,
            registry_password,
            hosts,
            Some(saved),
            Intent::Restore(snapshot),
        );
        whole.nodes.retain(Node::is_control_plane);
        let record = &mut whole.settings.record;
        let noted = hosts
            .iter()
            .filter_map(|it| it.facts.receipt.signers.clone());
        if let Some((serial, signers)) = noted
            .chain(record.noted_signers())
            .max_by_key(|(serial, _)| *serial)
        {
            (record.signers_serial, record.signers) = (serial, Some(signers));
        }
        Self {
            cluster: None,
            cluster_id: snapshot.cluster_id,
            restored_bytes: Some(snapshot.bytes),
            ..whole
        }
    }

    /// The loaded images, but for those whose name the bundle has taken since.
    pub fn loaded_images(&self) -> impl Iterator<Item = &Image> {
        let is_bundled = |image: &Image| {
            self.lock
                .images
                .iter()
                .any(|it| it.repository == image.repository && it.name() == image.name())
        };
        self.loaded.images.iter().filter(move |it| !is_bundled(it))
    }

    /// The bundle's minor version of Kubernetes.
    pub fn minor(&self) -> Minor {
        Minor::of(&self.lock.kubernetes)
    }

    pub fn has_network_addon(&self) -> bool {
        network_addon(self.lock, self.inventory).is_some()
    }

    /// Whether the site wants this add-on left as it is.
    pub fn holds_addon(&self, name: &str) -> bool {
        self.inventory.addons.get(name).is_some_and(|it| it.hold)
    }

    pub fn enabled_addons(&self) -> impl Iterator<Item = &'a Addon> + use<'a> {
        let listed = &self.inventory.addons;
        self.lock
            .addons
            .iter()
            .filter(|addon| listed.get(&addon.name).is_none_or(|it| it.enabled))
    }

    /// Whether the cluster has or gets a pod network.
    /// Without a pod network no node turns ready, and there is nothing to wait for.
    pub fn can_run_pods(&self) -> bool {
        self.settings.has_default_network()
            || self.has_network_addon()
            || self
                .cluster
                .is_some_and(|cluster| cluster.daemon_sets.iter().any(installs_a_network))
    }

    fn skips_addon(&self, name: &str) -> bool {
        let merges = self.inventory.hosts.iter().flat_map(|host| &host.merges);
        let mut skipped = merges
            .filter_map(|merge| merge.init.get("skipPhases")?.as_array())
            .flatten()
            .filter_map(toml::Value::as_str);
        skipped.any(|phase| phase == "addon" || phase.strip_prefix("addon/") == Some(name))
    }

    /// Whether the cluster should answer for its Services' names.
    pub fn has_dns(&self) -> bool {
        let is_there = self
            .cluster
            .is_some_and(|it| it.dns.is_some() || !it.dns_servers.is_empty());
        is_there
            || (self.settings.is_created()
                && self.kubeadm_config["dns"]["disabled"] != true
                && !self.skips_addon("coredns"))
    }

    /// Whether each node should run it. A network add-on may have taken over its work.
    pub fn has_kube_proxy(&self) -> bool {
        let is_wanted =
            self.settings.record.kube_proxy != KubeProxy::None && !self.skips_addon("kube-proxy");
        is_wanted
            && (self.settings.has_default_network()
                || self.cluster.is_none_or(|it| it.kube_proxy_set().is_some()))
    }

    /// Whether some controller managers and schedulers wait for the lead.
    pub fn has_standby_control_planes(&self) -> bool {
        self.cluster.is_some_and(|it| {
            it.nodes
                .iter()
                .filter(|node| node.is_control_plane())
                .count()
                > 1
        })
    }

    /// Whether every node is known to learn of new pod ranges by itself. The first release's agent does not.
    pub fn all_learn_routes(&self) -> bool {
        self.settings.record.revision >= 1 && self.inventory.hosts.iter().all(|host| host.managed)
    }

    pub fn refuses_network_policies(&self) -> bool {
        let is_asked = match self.inventory.cluster.network_policy {
            Some(wish) => wish == NetworkPolicy::Refuse,
            None => self.settings.record.revision >= 1,
        };
        is_asked
            && self.settings.ours
            && self.settings.has_default_network()
            && !self.enabled_addons().any(|addon| addon.network_policy)
    }

    /// Whether a backup is to take the place of any cluster that the hosts have.
    pub fn is_restore(&self) -> bool {
        self.restored_bytes.is_some()
    }

    /// The nodes that this run may change.
    pub fn selected(&self) -> impl Iterator<Item = &Node<'a>> {
        self.nodes.iter().filter(|node| node.selected)
    }

    /// The working nodes that a run for only some hosts does not give the bundle's images.
    pub fn nodes_left_out(&self) -> Vec<&'a str> {
        let managed = self
            .inventory
            .hosts
            .iter()
            .filter(|host| host.managed)
            .count();
        let is_partial = self.selected().count() < managed;
        let nodes = self
            .cluster
            .into_iter()
            .flat_map(|cluster| &cluster.nodes)
            .filter(|it| is_partial && it.is_ready());
        nodes
            .map(|it| &*it.name)
            .filter(|name| self.selected().all(|node| node.name.as_str() != *name))
            .collect()
    }

    /// The selected nodes that are not members yet.
    pub fn joining(&self) -> impl Iterator<Item = &Node<'a>> {
        self.selected()
            .filter(|node| node.join_state != JoinState::Member)
    }

    /// The control plane that creates the cluster, or finishes creating it.
    pub fn init_node(&self) -> Option<&Node<'a>> {
        let candidates = || {
            self.selected()
                .filter(|node| self.cluster.is_none() && node.is_control_plane())
        };
        let resumed = candidates()
            .find(|node| node.join_state == JoinState::Unfinished(Entry::Init, Stage::Prepared));
        resumed.or_else(|| candidates().next())
    }

    pub fn entry(&self, node: &Node) -> Entry {
        match node.config().role {
            Role::Worker => Entry::WorkerJoin,
            Role::ControlPlane
                if self
                    .init_node()
                    .is_some_and(|init_node| init_node.id() == node.id()) =>
            {
                Entry::Init
            }
            Role::ControlPlane => Entry::ControlPlaneJoin,
        }
    }

    /// Whether etcd has a member at this node's address, whatever its role is now.
    pub fn is_in_etcd(&self, node: &Node) -> bool {
        self.etcd_members().any(|member| member.is_at(node.ip()))
    }

    pub fn etcd_members(&self) -> impl Iterator<Item = &'a etcd::Member> + use<'a> {
        self.cluster
            .into_iter()
            .flat_map(|cluster| cluster.etcd.iter().flatten())
    }

    /// The API servers that exist or that this run adds. Health checks keep traffic from those not yet up.
    pub fn api_servers(&self) -> Vec<SocketAddr> {
        let existing = self
            .cluster
            .into_iter()
            .flat_map(|cluster| &cluster.nodes)
            .filter(|node| {
                node.is_control_plane()
                    && !self
                        .selected()
                        .any(|it| it.host.is_moving() && it.name.as_str() == node.name)
            });
        let existing = existing.filter_map(|node| node.internal_ips.first().copied());
        let planned = self
            .selected()
            .filter(|node| node.is_control_plane())
            .map(Node::ip);
        let ips: std::collections::BTreeSet<IpAddr> = existing.chain(planned).collect();
        ips.into_iter()
            .map(|ip| SocketAddr::new(ip, API_PORT))
            .collect()
    }
}
