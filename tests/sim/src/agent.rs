//! Answers the engine's calls as a host's agent would.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    time::SystemTime,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_bundles::Digest;
use kbundle_protocol::{frame::Keys, *};
use serde_json::{Value, json};

use crate::{
    Host, Result, World, backups, bundles, controllers,
    findings::{facts, survey},
    host::{KUBELET, KUBELET_CONFIG},
    kubeadm,
    store::{SYSTEM, text},
};

/// Whether a call changes a host or a cluster.
pub fn is_a_change(request: &Request) -> bool {
    use Request::*;
    match request {
        Http(call) => {
            call.method != "GET"
                && (call.server == Server::Api
                    || call.path.ends_with("/remove")
                    || call.path.ends_with("/update"))
        }
        Gather(_) | ReadClock(_) | ReadBoot(_) | Survey(_) | Listen(_) | TryConnect(_)
        | AskRegistry(_) | ReadFile(_) | Journal(_) | PodLogs(_) | ReadContents(_)
        | ReadRuns(_) | Rehash(_) | ReadVitals(_) | RenderManifests(_) | FindProbe(_)
        | ConnectFromProbe(_) | ResolveInProbe(_) | EndProbe(_) | FirstCniConfig(_)
        | AcquireLock(_) | OpenPacks(_) | ClosePacks(_) | ReadBlob(_) | FindBlobs(_)
        | LacksFile(_) | ReadPiece(_) | ReadMisses(_) | Diagnose(_) | ReadBackup(_)
        | ListBackups(_) | Watch(_) | FindNeighbour(_) | NoteRun(_) => false,
        _ => true,
    }
}

/// One call to one host.
pub struct Exchange<'a> {
    pub host: usize,
    pub keys: &'a Keys,
    pub attachment: Vec<u8>,
    /// The paused clock's.
    pub seconds: u64,
    /// See [`World::kubeadm`].
    pub cut: Option<usize>,
}

impl World {
    pub(crate) fn answer(&mut self, request: Request, exchange: Exchange) -> Result<Value> {
        let Exchange {
            host: index,
            keys,
            attachment,
            seconds,
            cut,
        } = exchange;
        macro_rules! answer {
            ($($name:ident($call:pat) => $reply:expr,)*) => {
                match request {
                    $(Request::$name($call) => {
                        let reply: <$name as Call>::Reply = $reply;
                        frame::encode_reply(keys, reply).map_err(|error| error.to_string())
                    })*
                    other => panic!("the simulated agent has no {other:?}"),
                }
            };
        }
        let host = &mut self.hosts[index];
        if matches!(
            request,
            Request::Install(_) | Request::Rollback(_) | Request::Record(_)
        ) {
            host.receipt.proven = false;
        }
        answer! {
            AcquireLock(_) => None,
            Gather(call) => facts(host, call),
            ReadClock(_) => SystemTime::now(),
            ReadBoot(_) => host.boots.to_string(),
            Reboot(_) => self.reboot(index),
            Survey(call) => {
                if self.fleet.is_growing {
                    let whole = call.parts.iter().filter(|it| it.kind != PartKind::PodRoutes);
                    whole.for_each(|part| host.configure(part));
                }
                survey(host, call)
            },
            Listen(_) => (),
            TryConnect(call) => call.targets.into_iter().filter(|it| !self.connects(index, it)).map(|it| (it, ConnectError { refused: false, message: "no answer".into() })).collect(),
            AskRegistry(_) => Vec::new(),
            ReadFile(call) => read(host, &call.path).map(Into::into),
            Journal(_) => String::new().into(),
            PodLogs(_) => String::new().into(),
            Http(call) => self.http(call, seconds)?,
            Watch(call) => self.has_changed_since(call)?,
            ReadContents(call) => host.bundles.get(&call.bundle).map(|(contents, _)| contents.clone()),
            ReadBlob(call) => hex::encode(bundles::blob(*host.blobs.get(&call.blob.digest).ok_or("the store lacks it")?)).into(),
            Diagnose(_) => Default::default(),
            ReadRuns(_) => host.runs.clone(),
            NoteRun(call) => {
                host.runs.retain(|run| run.result != RunResult::Unfinished);
                host.runs.push(call.run)
            },
            Rehash(_) => Damage::default(),
            ReadVitals(_) => self.vitals(index),
            RenderManifests(call) => {
                let config = &kubeadm::documents(call.config.expose())["ClusterConfiguration"];
                paths::COMPONENTS.map(|name| (name.to_owned(), kubeadm::manifest(config, name))).into()
            },

            StartStaticProbe(_) => Err::<(), _>("static pods are not simulated")?,
            FindProbe(call) => self.running_pod(index, |pod| pod["metadata"]["name"] == *call.name).map(|ip| vec![ip]),
            ConnectFromProbe(call) => match call.targets.iter().any(|&target| self.pod_connects(index, target)) {
                true => Ok(()),
                false => Err("no answer".into()),
            },
            ResolveInProbe(_) => self.resolve(index),
            EndProbe(_) => (),
            FirstCniConfig(_) => None,

            OpenPacks(call) => call.packs.iter().map(|pack| host.uploads.get(&pack.digest).map_or(0, |it| it.len() as u64)).collect(),
            WritePack(call) => host.uploads.entry(call.pack.digest).or_default().extend(attachment),
            Unpack(call) => host.blobs.extend(call.wanted),
            ClosePacks(_) => (),
            KeepAgent(_) => (),
            LacksFile(call) => host.lacks_etcd_tools && call.name.starts_with("etcd"),
            FindBlobs(call) => call.blobs.iter().map(|it| it.digest).filter(|it| host.blobs.contains(it)).collect(),
            ReadPiece(call) => BASE64_STANDARD.encode(bundles::blob(*host.blobs.get(&call.blob.digest).ok_or("the store lacks it")?)),
            WritePiece(call) => _ = host.blobs.insert(Some(Digest::of(attachment)).filter(|it| *it == call.blob.digest).ok_or("it arrived damaged")?),
            ReadMisses(_) => Vec::new(),
            Untag(call) => host.images.retain(|image| !call.names.iter().any(|it| it == image.name())),
            KeepContents(call) => {
                host.uploads.clear();
                host.bundles.insert(call.bundle, (String::from_utf8(attachment).unwrap(), call.share));
            },
            StageBinaries(call) => stage(host, &call.generation)?,
            TryPrograms(_) => (),
            Install(call) => install(host, call)?,
            Import(call) => {
                host.images.retain(|image| !call.set.images.contains(image));
                host.images.extend(call.set.images)
            },
            GarbageCollect(call) => {
                for bundle in host.receipt.earlier.split_off(call.keep.min(host.receipt.earlier.len())) {
                    host.bundles.remove(&bundle);
                }
                None
            },
            Configure(call) => host.configure(&call.part),
            Place(call) => {
                host.place(&call.files);
                // One that does not run yet reads its keys when it starts.
                if !host.runs("kube-apiserver") {
                    host.read_keys();
                }
            },
            Outdate(call) => host.receipt.parts.retain(|name, _| !call.parts.contains(name)),
            RestartKubelet(call) => self.restart_kubelet(index, call),
            RestartComponents(call) => {
                host.expired.in_use = host.expired.files;
                host.read_keys();
                call.names.into_iter().for_each(|name| *host.restarts.entry(name).or_default() += 1)
            },
            NoteRenewal(call) => host.renewal = call.pending,
            Displace(call) => host.remove(call.path),
            Client(call) => self.kubectl(index, &call, cut),

            Kubeadm(call) => {
                let release = host.release().ok_or("this host has no kubeadm")?;
                finished(self.kubeadm(index, release, &call, cut))
            },
            StagedKubeadm(call) => {
                let release = *host.generations.get(&call.generation).ok_or("that kubeadm is not laid")?;
                finished(self.kubeadm(index, release, &call.call, cut))
            },
            Detour(_) => false,
            Record(call) => host.receipt.record(call.membership),
            Discard(call) => discard(host, call.leftover)?,
            NoteSigners(call) => host.receipt.signers = call.signers,
            NoteSettings(call) => host.receipt.settings = call.settings,
            NoteProven(call) => {
                host.receipt.proven = call.proven;
                host.receipt.membership.iter_mut().for_each(|it| it.cluster_id = call.cluster_id.or(it.cluster_id))
            },
            Checkpoint(call) => host.checkpoint(call.change, call.paths),
            Rollback(call) => host.roll_back(call.change, &call.units)?,
            Release(call) => host.end_change(call.change),

            MakeBackup(call) => self.make_backup(index, call)?,
            ListBackups(_) => self.list_backups(index),
            ReadBackup(call) => {
                let bytes = host.backups.get(&call.path).ok_or("there is no such backup")?;
                let piece = &bytes[call.offset as usize..bytes.len().min((call.offset + call.length) as usize)];
                BackupPiece { size: bytes.len() as u64, base64: BASE64_STANDARD.encode(piece).into() }
            },
            DropBackup(_) => drop(host.backups.remove(Path::new(backups::IN_TRANSIT))),
            RestoreEtcd(call) => self.restore_etcd(index, call)?,
            ShrinkEtcd(_) => self.served_by_etcd(index).map(|_| 4_000_000).ok_or("etcd does not answer")?,
            StopControlPlane(_) => {
                host.active.remove(KUBELET);
                host.expired.in_use = host.expired.files
            },
            MoveNode(call) => host.bound_ip = call.to,
            FindNeighbour(call) => self.host_at(call.ip).is_some(),
            NoteLastSnapshot(call) => host.receipt.last_snapshot = call.snapshot,
            SetAside(_) => {
                host.leave_cluster();
                host.forget_pod_range();
                host.etcd = None;
                host.receipt.set_aside();
                "before-restore".into()
            },
            Erase(_) => {
                host.wipe();
                Vec::new()
            },
        }
    }

    fn http(&mut self, call: Http, seconds: u64) -> Result<HttpReply> {
        let body: Value = call
            .body
            .and_then(|it| serde_json::from_str(it.expose()).ok())
            .unwrap_or_default();
        let (status, body) = match call.server {
            Server::Etcd => self.ask_etcd(call.address.ip(), &call.path, &body)?,
            Server::Api
                if self
                    .host_at(call.address.ip())
                    .is_some_and(|it| self.hosts[it].expired.in_use) =>
            {
                (401, json!({"message": "Unauthorized"}))
            }
            Server::Api => {
                let server = self.host_at(call.address.ip());
                let (server, cluster) = server
                    .zip(server.and_then(|it| self.served_by(it)))
                    .ok_or("the API server does not answer")?;
                let (writes, mut body) = (matches!(&*call.method, "POST" | "PATCH"), body);
                if writes && self.clusters[cluster].is_full && !call.path.contains("dryRun") {
                    return Ok(HttpReply {
                        status: 500,
                        body: "database space exceeded".to_owned().into(),
                    });
                } else if writes && call.path.contains("/secrets") {
                    body["key"] = self.hosts[server].writing_key();
                }
                self.ask_api(cluster, &call.method, &call.path, body, seconds)
            }
        };
        Ok(HttpReply {
            status,
            body: body.to_string().into(),
        })
    }

    fn vitals(&self, index: usize) -> Vitals {
        let host = &self.hosts[index];
        let backend = |ip: IpAddr| {
            (
                (ip, 6443).into(),
                self.host_at(ip)
                    .is_some_and(|it| self.served_by(it).is_some()),
            )
        };
        Vitals {
            certificates: host.certificates(),

            api_version: host
                .pod("kube-apiserver")
                .and_then(|it| Some(it.image.rsplit_once(':')?.1.to_owned())),
            components: API_COMPONENTS
                .into_iter()
                .filter(|name| host.runs(name))
                .map(str::to_owned)
                .collect(),
            vip: host
                .pod("kube-apiserver")
                .is_none()
                .then(|| Ok(host.api_servers().into_iter().map(backend).collect())),
            ..Vitals::default()
        }
    }

    fn connects(&self, from: usize, target: &str) -> bool {
        target
            .parse::<SocketAddr>()
            .is_ok_and(|it| self.host_at(it.ip()).is_some() || self.route(from, it.ip()).is_some())
    }

    fn running_pod(&self, host: usize, is_it: impl Fn(&Value) -> bool) -> Option<IpAddr> {
        let mut pods = self.clusters[self.cluster_of(host)?].store.all("pods");
        let pod = pods.find(|pod| {
            pod["spec"]["nodeName"] == *self.hosts[host].name
                && controllers::is_ready(pod)
                && is_it(pod)
        })?;
        text(&pod["status"]["podIP"]).parse().ok()
    }

    fn pod_connects(&self, from: usize, target: SocketAddr) -> bool {
        match target.port() {
            443 => self
                .running_pod(from, |pod| {
                    pod["metadata"]["labels"]["k8s-app"] == "kube-proxy"
                })
                .is_some(),
            _ => self.pod_reaches(from, target.ip()),
        }
    }

    fn resolve(&self, from: usize) -> Result<Vec<IpAddr>> {
        let slice = self.cluster_of(from).and_then(|it| {
            self.clusters[it]
                .store
                .get("endpointslices", SYSTEM, "kube-dns")
        });
        let endpoints = slice
            .and_then(|it| it["endpoints"].as_array())
            .into_iter()
            .flatten();
        let mut servers = endpoints.filter_map(|it| text(&it["addresses"][0]).parse().ok());
        match servers.any(|server| self.pod_reaches(from, server)) {
            true => Ok(vec![[10, 96, 0, 1].into()]),
            false => Err("no answer".into()),
        }
    }
}

fn finished(outcome: Result<()>) -> Finished {
    Finished {
        success: outcome.is_ok(),
        output: outcome
            .err()
            .map(|it| format!("error: {it}"))
            .unwrap_or_default()
            .into(),
    }
}

fn read(host: &Host, path: &Path) -> Option<String> {
    match host.files.get(path.as_os_str())? {
        crate::File::Text(text) => Some(text.clone()),
        crate::File::Link(target) => read(host, target),
        crate::File::Pod(pod) => {
            let flags = Vec::from_iter(
                pod.flags
                    .iter()
                    .map(|flag| format!("--{}={}", flag.name, flag.value)),
            );
            Some(
                json!({"spec": {"containers": [{"image": pod.image, "command": flags}]}})
                    .to_string(),
            )
        }
    }
}

fn stage(host: &mut Host, generation: &Generation) -> Result<()> {
    if generation
        .files
        .iter()
        .any(|file| !host.blobs.contains(&file.digest))
    {
        return Err("the host's store lacks a program".into());
    }
    let release = generation
        .files
        .iter()
        .find_map(|file| crate::Release::of_kubelet(file.digest));
    host.generations
        .insert(generation.id(), release.ok_or("it has no kubelet")?);
    Ok(())
}

fn install(host: &mut Host, call: Install) -> Result<()> {
    stage(host, &call.generation)?;
    let receipt = &mut host.receipt;
    receipt.generation = Some(call.generation.id());
    receipt
        .earlier
        .splice(..0, receipt.bundle.replace(call.bundle));
    receipt.earlier.retain(|&earlier| earlier != call.bundle);
    Ok(())
}

fn discard(host: &mut Host, leftover: Leftover) -> Result<()> {
    match (
        leftover,
        host.receipt
            .membership
            .as_ref()
            .map(|it| (it.entry, it.stage)),
    ) {
        (Leftover::Credentials, Some((_, Stage::Started))) if host.pod("etcd").is_none() => {
            let config = host.files.remove(Path::new(KUBELET_CONFIG).as_os_str());
            host.leave_cluster();
            host.files
                .extend(config.map(|it| (KUBELET_CONFIG.into(), it)));
        }
        (Leftover::Addressed, Some((Entry::Init, Stage::Prepared))) => {
            paths::kubeconfigs().for_each(|path| host.remove(path))
        }
        (Leftover::EtcdLearner { .. }, Some((Entry::ControlPlaneJoin, Stage::Prepared))) => {
            host.remove(paths::manifest("etcd"));
            host.etcd = None;
        }
        (Leftover::Certificate(_), _) => {}
        _ => return Err("the receipt does not show an unfinished join of kbundle's".into()),
    }
    Ok(())
}
