//! Everything that the operator can ask of an agent.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use kbundle_bundles::{Blob, Digest, Pack};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    BackupPiece, Containerd, DataDirs, Drift, Facts, Generation, HostFile, ImageSet, Membership,
    NewMember, Packages, Part, PartKind, Printed, RunRecord, Secret, Share, StoredFile, Unfinished,
    backup::{BackupReason, NewBackup, StoredBackup},
};

pub trait Call: Into<Request> {
    type Reply: Serialize + DeserializeOwned;
}

macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty),* $(,)? } -> $reply:ty;)*) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub enum Request {
            $($name($name)),*
        }

        $(
            $(#[$doc])*
            #[derive(Debug, Clone, Serialize, Deserialize)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type),*
            }

            impl From<$name> for Request {
                fn from(call: $name) -> Self {
                    Self::$name(call)
                }
            }

            impl Call for $name {
                type Reply = $reply;
            }
        )*
    };
}

calls! {
// Looking at a host
Gather {
    commands: Vec<String>,
    units: Vec<String>,
    modules: Vec<String>,
    directories: Vec<PathBuf>,
} -> Facts;
    ReadClock {} -> SystemTime;
/// An ID that changes with each boot.
ReadBoot {} -> String;
/// Whether the OS asks for a reboot, as it does after a new kernel.
AskForReboot {} -> bool;
/// Begins an orderly reboot. The reply may be lost.
Reboot {} -> ();

/// Compares the host with what it should be.
Survey {
    bundle: Digest,
    blobs: Vec<Blob>,
    generation: Generation,
    images: Option<ImageSet>,
    parts: Vec<Part>,
    paths: Vec<PathBuf>,
    files: Vec<StoredFile>,
    packages: Option<Packages>,
} -> Findings;
/// Accepts connections on those of the addresses that are free, until called again.
Listen { addresses: Vec<SocketAddr> } -> ();
/// Tries a TCP connection to each `host:port`, and says why for each that fails.
TryConnect { targets: Vec<String> } -> BTreeMap<String, crate::ConnectError>;
/// Whether a machine on one of the host's segments has this address.
FindNeighbour { ip: IpAddr } -> bool;
/// Those of the `manifests`, each `REPOSITORY/manifests/REFERENCE`, of which the registry says that it has none.
AskRegistry { registry: crate::SiteRegistry, accept: String, manifests: Vec<String> } -> Vec<String>;
ReadFile { path: PathBuf } -> Option<Secret>;
Journal { unit: String } -> Secret;
/// The last lines of the failing containers of the system pods whose names start so.
PodLogs { prefixes: Vec<String> } -> Secret;
/// A request to this control plane's own API server or etcd, with the credentials that lie there.
Http {
    server: Server,
    address: SocketAddr,
    method: String,
    path: String,
    content_type: String,
    body: Option<Secret>,
} -> HttpReply;

/// Opens a watch on that API server, and says whether an event came before it ended.
Watch { address: SocketAddr, path: String } -> bool;

// Reading its store
/// The list of contents of a bundle that the store keeps.
ReadContents { bundle: Digest } -> Option<String>;
/// A blob of the store, checked and in hex.
ReadBlob { blob: Blob } -> Secret;
/// Those of the blobs that the store has whole.
FindBlobs { blobs: Vec<Blob> } -> Vec<Digest>;
/// Whether the store has all these layers, and none holds a file of this name.
LacksFile { layers: Vec<Digest>, name: String } -> bool;
/// Part of a blob, unchecked and in base64.
ReadPiece { blob: Blob, offset: u64, length: u64 } -> String;
/// The images that containerd has asked the node's registry for, and that neither has.
ReadMisses { socket: PathBuf } -> Vec<String>;
/// The latest runs that changed this host, oldest first.
ReadRuns {} -> Vec<RunRecord>;

// Its health
/// Hashes `blobs`, the agent and, if it is the installed one, the generation; with `plugins`, also kbundle's copies of them.
Rehash { generation: Generation, plugins: bool, blobs: Vec<Blob> } -> crate::Damage;
/// Certificates, components and the VIP. It needs no cluster.
ReadVitals {} -> crate::Vitals;
/// Recent logs and the state of the system, by file name. They may hold secrets.
Diagnose {} -> BTreeMap<String, Secret>;

// Rendering
/// The manifests that the installed kubeadm would write with this configuration, by component.
RenderManifests { config: Secret } -> BTreeMap<String, crate::StaticPod>;
/// Runs the installed Helm, with the frame's attachment as the chart. It must only render.
RenderChart { arguments: Vec<String>, values: Vec<Secret> } -> Printed;

// The probe
/// Has the kubelet run the probe's pod as a static one, until `EndProbe` or the agent's end.
StartStaticProbe { name: String, manifest: String } -> ();
/// The addresses of the probe's pod once its container runs. It then answers on [`PROBE_PORT`].
FindProbe { name: String } -> Option<Vec<IpAddr>>;
/// Tries TCP connections from inside the probe's pod. Unless one succeeds, says why not.
ConnectFromProbe { name: String, targets: Vec<SocketAddr> } -> Result<(), String>;
/// Asks the name servers of the probe's pod for a host's addresses, from inside it.
ResolveInProbe { name: String, host: String, ipv6: bool } -> Result<Vec<IpAddr>, String>;
EndProbe { name: String } -> ();
/// The first CNI configuration by name, which the runtime uses.
FirstCniConfig { directory: PathBuf } -> Option<PathBuf>;

/// Takes the host's lock for the life of the agent, or says who has it.
AcquireLock { holder: String } -> Option<String>;

// Delivery
/// Expects these packs, and says how many bytes of each are here.
OpenPacks { packs: Vec<Blob> } -> Vec<u64>;
/// Appends the frame's attachment.
WritePack { pack: Blob, offset: u64 } -> ();
/// Moves the wanted blobs into the store as the pack arrives, checking it and each of them. Packs take turns.
Unpack { pack: Pack, wanted: Vec<Digest>, pass_on: bool } -> ();
/// Listens at `address` if there are takers, and says why if it cannot. Keys and certificates are DER, in hex.
JoinRelay { address: SocketAddr, key: Secret, certificate: String, sources: Vec<String>, takers: Vec<String> } -> Option<String>;
/// Gets the rest of a pack from another host, as it arrives there.
FetchPack { pack: Blob, from: SocketAddr } -> ();
/// Stops expecting packs and passing them on. What has arrived of unfinished ones stays, unless it is suspect.
ClosePacks { suspect: bool } -> ();
/// Writes the frame's attachment into a blob, which is checked and enters the store with its last piece.
WritePiece { blob: Blob, offset: u64 } -> ();
/// Keeps a copy of the agent in the store, so that the next run need not send it.
KeepAgent {} -> ();
/// Keeps the frame's attachment as a bundle's list of contents, so that later runs need no media.
KeepContents { bundle: Digest, share: Share } -> ();

// Installing
/// Puts a generation's programs beside those in use.
StageBinaries { generation: Generation } -> ();
/// Starts each program of a laid generation once, and then installs the agent.
TryPrograms { generation: Generation } -> ();
/// Installs the agent and switches to a generation, once the store holds all of `blobs`.
Install { bundle: Digest, blobs: Vec<Blob>, generation: Generation } -> ();
Configure { part: Part } -> ();
Import { set: ImageSet } -> ();
/// Takes images' names out of containerd and the node's registry.
Untag { socket: PathBuf, names: Vec<String> } -> ();
/// Installs those that the host lacks, with its own package manager.
InstallPackages { packages: Packages } -> ();
/// Makes these the bundle's files on this host. Those of an earlier bundle give way to what stood there before.
PlaceFiles { files: Vec<StoredFile> } -> ();
SetHostname { name: String } -> ();
NoteHook { hook: Digest } -> ();
/// Runs Helm or kubectl of a laid generation, as the cluster's administrator.
Client {
    generation: Digest,
    program: String,
    arguments: Vec<String>,
    /// Its path follows the arguments.
    chart: Option<Blob>,
    /// Each flag is followed by a file with that text, which never touches a disk.
    inputs: Vec<(String, Secret)>,
    limit: Duration,
} -> Printed;

// kubeadm and scripts
/// Writes files that are kubeadm's input, and that no later run compares.
Place { files: Vec<HostFile> } -> ();
/// Keeps kubeadm's files to root, and gives etcd's data, if named, to a user `etcd`.
Restrict { etcd: Option<PathBuf> } -> ();
Kubeadm {
    /// Run the installed generation's, or else the one that the host came with.
    own: bool,
    arguments: Vec<String>,
    /// Passed as `--config`, unless it is empty. It never touches a disk.
    config: Secret,
    /// A kubeconfig, which `config` refers to as [`DISCOVERY_FILE`].
    discovery: Option<String>,
} -> Finished;
/// The same, with the kubeadm of a generation that is laid and may not be in use yet.
StagedKubeadm { generation: Digest, call: Kubeadm } -> Finished;
/// Runs an operator's script as root. It never touches a disk.
Script { text: Secret, environment: BTreeMap<String, String>, limit: Duration } -> Finished;

// Changing a member
/// Restarts the kubelet with this API server in place of its own, until the run ends; or with its own again. Says whether it restarted.
Detour { server: Option<SocketAddr> } -> bool;
/// Notes that a change begins, and keeps copies of these files. The copies of an earlier attempt stay.
Checkpoint { change: Unfinished, paths: Vec<PathBuf> } -> ();
NoteProven { proven: bool, cluster_id: Option<Digest> } -> ();
/// Puts a checkpoint's files back, and restarts these units.
Rollback { change: Unfinished, units: Vec<String> } -> ();
/// Notes that a change has ended, one way or the other.
Release { change: Unfinished } -> ();
/// Makes the next `Configure` of these parts restart their services.
Outdate { parts: Vec<PartKind> } -> ();
/// Removes a file that is not kbundle's, and keeps a copy.
Displace { path: PathBuf } -> ();
NoteSettings { settings: BTreeMap<String, Digest> } -> ();
/// Forgets all but `keep` earlier bundles, and deletes what only they needed, except images of these names.
/// If a kept bundle's share is damaged, it deletes nothing and names that bundle.
GarbageCollect { keep: usize, current: Share, spared: Vec<String> } -> Option<Digest>;
/// Ends these control-plane containers, and returns when the kubelet has started them again.
RestartComponents { names: Vec<String> } -> ();

// Repair and renewal
/// Replaces the files that `Rehash` found damaged, and restarts the services that it named.
Repair { generation: Generation, damage: crate::Damage } -> ();
/// Notes what a renewal of certificates has yet to do, so that a later run can resume it.
NoteRenewal { pending: Option<crate::Pending> } -> ();
/// Restarts the kubelet. It makes itself a new serving certificate if `serving`, and asks for a client certificate with `token`.
RestartKubelet { serving: bool, token: Option<Secret> } -> ();

// Runs and membership
/// Adds a run to the host's record, or replaces the entry with its start and operator.
NoteRun { run: RunRecord } -> ();
NoteSigners { signers: Option<(u32, String)> } -> ();
Record { membership: Membership } -> ();
/// Removes what an unfinished init or join left. The receipt must show that this is kbundle's own.
Discard { leftover: Leftover } -> ();

// Recovery
/// Returns the host to how kbundle found it, and says what could not be undone.
Erase { dirs: DataDirs } -> Vec<String>;
/// Ends a control plane's pods and membership, keeps its programs, and says where its etcd data and certificates now lie.
SetAside { dirs: DataDirs } -> PathBuf;
NoteLastSnapshot { snapshot: Option<Digest> } -> ();
/// Makes etcd's data from a snapshot that has arrived as a pack does, with the tool in etcd's image. Data that is there is replaced
/// only while the host changes its address.
RestoreEtcd { snapshot: Blob, member: NewMember, image: String, containerd: Containerd } -> ();
/// Stops the kubelet and the control plane's components. Other pods run on.
StopControlPlane {} -> ();
/// Restarts the upkeep service. On a control plane, also puts its new address in kubeadm's manifests and kubeconfigs.
MoveNode { to: IpAddr } -> ();

// Backups and etcd's upkeep
MakeBackup {
    /// `None` for one that is fetched and dropped. The next replaces it.
    reason: Option<BackupReason>,
    /// `None` is the store.
    directory: Option<PathBuf>,
    /// Those of all control planes. With `None`, the host finds its own.
    edits: Option<Vec<crate::Edit>>,
    patches: Option<String>,
    /// What only other control planes use.
    files: BTreeMap<String, Secret>,
    /// With this, it needs no quorum. A member that does not answer is read through a copy of its data.
    salvage: Option<Containerd>,
} -> NewBackup;
/// Those of this node, oldest first. A host that is in no cluster lists those of any cluster's ID.
ListBackups { directory: Option<PathBuf>, cluster: String, node: String } -> Vec<StoredBackup>;
ReadBackup { path: PathBuf, offset: u64, length: u64 } -> BackupPiece;
/// Removes the one that was made to be fetched.
DropBackup {} -> ();
/// Drops the history in an etcd member and defragments it. Returns the bytes that it has then.
ShrinkEtcd { address: SocketAddr } -> u64;}

/// The probe's container has its pod's name in this variable.
pub const PROBE_VARIABLE: &str = "KBUNDLE_PROBE";
/// How the names of the probe's pods start.
pub const PROBE_PREFIX: &str = "kbundle-probe-";
pub const PROBE_PORT: u16 = 7;

/// Stands for the discovery file's path, which only the agent knows.
pub const DISCOVERY_FILE: &str = "/kbundle-discovery-file";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Findings {
    /// The blobs that the store lacks, each with the bytes of it that have arrived.
    pub missing_blobs: BTreeMap<Digest, u64>,
    pub keeps_contents: bool,
    pub programs_installed: bool,
    /// The generation's files that differ from those in use.
    pub new_programs: Vec<String>,
    /// The generation lies ready beside the one in use.
    pub programs_staged: bool,
    pub missing_images: Vec<String>,
    /// If any is missing: those that containerd has, though perhaps not pinned or served.
    pub held_images: BTreeSet<String>,
    pub missing_paths: Vec<PathBuf>,
    pub missing_packages: Vec<String>,
    /// What placing the bundle's files would do.
    pub file_changes: Vec<String>,
    /// Some of those changes take back a file that the bundle has dropped.
    pub drops_files: bool,
    /// The paths that this writes or takes back.
    pub changed_files: Vec<PathBuf>,
    /// The bytes that placing the files and installing the packages write, and where.
    pub writes: Vec<(crate::Directory, u64)>,
    /// The parts that differ, by kind.
    pub drift: BTreeMap<PartKind, Drift>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Server {
    Api,
    Etcd,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HttpReply {
    pub status: u16,
    pub body: Secret,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Finished {
    pub success: bool,
    /// Standard output and error, interleaved. It may hold a token.
    pub output: Secret,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Leftover {
    /// Certificates, kubeconfigs and manifests, from before any etcd ran here.
    Credentials,
    /// The servers' certificates and the kubeconfigs of an unfinished init. The CAs stay, so they can be made again.
    Addressed,
    /// The data and manifest of an etcd that the cluster does not count as a member.
    EtcdLearner { data: PathBuf },
    /// A certificate and its key, by their path without the ending. On a member, a checkpoint must hold copies.
    Certificate(PathBuf),
}
