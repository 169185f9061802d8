//! Answers each request.

use std::{
    fs::File,
    net::TcpListener,
    path::Path,
    sync::{Mutex, OnceLock, PoisonError},
    time::SystemTime,
};

use anyhow::{Result, ensure};
use kbundle_bundles::Digest;
use kbundle_protocol::{
    Call, Findings, Request, Survey,
    paths::{self},
};
use serde_json::Value;

use super::reply::reply;
use crate::{
    backup,
    host::{boot, diagnosis, facts, files, lock, logs, script},
    install::{damage, images, packages, parts, programs, site_files},
    kube::{
        client, components, detour,
        etcd::Etcd,
        etcd_image, etcd_restore, http, kubeadm, moving,
        probe::{self, Probes},
        renewal, vitals,
    },
    net::reach,
    registry::misses,
    reset,
    state::{baseline, checkpoint, receipt, runs},
    store::{Store, collect, pieces, transfer::Transfers},
};

pub struct Session {
    store: Store,
    transfers: Transfers,
    probes: Probes,
    agent: Digest,
    lock: OnceLock<File>,
    listeners: Mutex<Vec<TcpListener>>,
    /// Those that the operator asked about, which are those that a node writes to.
    directories: OnceLock<Vec<std::path::PathBuf>>,
}

impl Session {
    pub fn new(store: Store, agent: Digest) -> Self {
        Self {
            store,
            agent,
            transfers: Transfers::default(),
            probes: Probes::default(),
            lock: OnceLock::new(),
            listeners: Mutex::default(),
            directories: OnceLock::new(),
        }
    }

    pub fn answer(&self, request: Request, attachment: &[u8]) -> Result<Value> {
        let store = &self.store;
        match request {
            Request::Gather(call) => {
                self.directories.get_or_init(|| call.directories.clone());
                reply(call, |call| facts::gather(store, call))
            }
            Request::ReadClock(call) => reply(call, |_| Ok(SystemTime::now())),
            Request::ReadBoot(call) => reply(call, |_| boot::id()),
            Request::AskForReboot(call) => reply(call, |_| boot::is_reboot_wanted()),
            Request::Reboot(call) => self.change(call, |_| boot::reboot()),
            Request::Survey(call) => reply(call, |call| self.survey(call)),
            Request::Listen(call) => reply(call, |call| {
                let mut listeners = self
                    .listeners
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                listeners.clear();
                listeners.extend(reach::listen(&call.addresses));
                Ok(())
            }),
            Request::TryConnect(call) => reply(call, |call| Ok(reach::probe(&call.targets))),
            Request::FindNeighbour(call) => {
                reply(call, |call| crate::net::neighbours::has(call.ip))
            }
            Request::AskRegistry(call) => reply(call, crate::net::registry::lacking),
            Request::ReadFile(call) => reply(call, |call| {
                Ok(files::read_if_present(&call.path)?.map(Into::into))
            }),
            Request::ReadBlob(call) => reply(call, |call| {
                let mut bytes = Vec::new();
                store.copy_out(call.blob, &mut bytes)?;
                Ok(hex::encode(bytes).into())
            }),
            Request::Journal(call) => reply(call, |call| logs::journal(&call.unit).map(Into::into)),
            Request::PodLogs(call) => reply(call, |call| Ok(logs::pods(&call.prefixes).into())),
            Request::Http(call) => reply(call, http::request),
            Request::Watch(call) => reply(call, http::watch),
            Request::ReadContents(call) => reply(call, |call| store.contents(call.bundle)),
            Request::FindBlobs(call) => reply(call, |call| {
                let whole = call.blobs.into_iter().filter(|&blob| store.has(blob));
                Ok(whole.map(|blob| blob.digest).collect())
            }),
            Request::LacksFile(call) => reply(call, |call| {
                Ok(call
                    .layers
                    .iter()
                    .all(|&it| etcd_image::holds(&store.blob(it), &call.name) == Some(false)))
            }),
            Request::ReadPiece(call) => reply(call, |call| pieces::read(store, call)),
            Request::ReadMisses(call) => reply(call, |call| misses::unfound(store, &call.socket)),
            Request::ReadRuns(call) => reply(call, |_| runs::read()),
            Request::Rehash(call) => reply(call, |call| damage::find(store, &call)),
            Request::ReadVitals(call) => reply(call, |_| vitals::read()),
            Request::Diagnose(call) => reply(call, |_| Ok(diagnosis::collect())),
            Request::RenderManifests(call) => {
                reply(call, |call| kubeadm::render_manifests(&call.config))
            }
            Request::RenderChart(call) => reply(call, |call| client::render(call, attachment)),
            // `status` probes too, and holds no lock.
            Request::StartStaticProbe(call) => reply(call, |call| {
                self.probes.start_static(&call.name, &call.manifest)
            }),
            Request::FindProbe(call) => reply(call, |call| self.probes.find(&call.name)),
            Request::ConnectFromProbe(call) => {
                reply(call, |call| self.probes.connect(&call.name, &call.targets))
            }
            Request::ResolveInProbe(call) => reply(call, |call| {
                self.probes.resolve(&call.name, &call.host, call.ipv6)
            }),
            Request::EndProbe(call) => reply(call, |call| self.probes.end(&call.name)),
            Request::FirstCniConfig(call) => {
                reply(call, |call| Ok(probe::first_cni_config(&call.directory)))
            }
            Request::AcquireLock(call) => reply(call, |call| self.hold(&call.holder)),
            // It also runs on hosts that kbundle does not manage, and so does not lock.
            Request::Kubeadm(call) => {
                reply(call, |call| kubeadm::run(Path::new(paths::CURRENT), call))
            }

            Request::OpenPacks(call) => {
                self.change(call, |call| self.transfers.open(store, &call.packs))
            }
            Request::WritePack(call) => {
                self.change(call, |call| self.transfers.write(&call, attachment))
            }
            Request::Unpack(call) => self.change(call, |call| self.transfers.unpack(store, &call)),
            Request::JoinRelay(call) => self.change(call, |call| self.transfers.join_relay(&call)),
            Request::FetchPack(call) => self.change(call, |call| self.transfers.fetch(&call)),
            Request::ClosePacks(call) => {
                self.change(call, |call| self.transfers.close(call.suspect))
            }
            Request::WritePiece(call) => {
                self.change(call, |call| pieces::write(store, call, attachment))
            }
            Request::KeepAgent(call) => self.change(call, |_| store.keep_agent()),
            Request::KeepContents(call) => self.change(call, |call| {
                store.keep_contents(call.bundle, &call.share, attachment)
            }),
            Request::InstallPackages(call) => {
                self.disturb(call, |call| packages::install(store, &call.packages))
            }
            Request::PlaceFiles(call) => self.disturb(call, |call| {
                self.note_baseline()?;
                site_files::place(store, &call.files)
            }),
            Request::SetHostname(call) => {
                self.change(call, |call| site_files::set_hostname(&call.name))
            }
            Request::NoteHook(call) => self.disturb(call, |call| {
                crate::host::files::sync_system()?;
                receipt::update(|receipt| {
                    receipt.hooks.insert(call.hook);
                    Ok(())
                })
            }),
            Request::Client(call) => self.change(call, |call| client::run(store, call)),
            Request::Install(call) => self.disturb(call, |call| {
                self.note_baseline()?;
                programs::install(store, self.agent, &call)
            }),
            Request::Configure(call) => {
                self.change(call, |call| parts::configure(self.agent, &call.part))
            }
            Request::Import(call) => self.change(call, |call| images::import(store, call.set)),
            Request::Untag(call) => {
                self.change(call, |call| images::untag(store, &call.socket, &call.names))
            }
            Request::Place(call) => self.change(call, |call| parts::place(&call.files)),
            Request::Restrict(call) => self.change(call, |call| {
                crate::kube::cis::restrict(call.etcd.as_deref())
            }),
            Request::RestartComponents(call) => {
                self.change(call, |call| components::restart(&call.names))
            }
            Request::Repair(call) => {
                self.disturb(call, |call| damage::repair(store, self.agent, &call))
            }
            Request::NoteRenewal(call) => self.change(call, |call| renewal::note(call.pending)),
            Request::RestartKubelet(call) => self.change(call, renewal::restart_kubelet),
            Request::NoteRun(call) => self.change(call, |call| runs::note(call.run)),
            Request::StageBinaries(call) => {
                self.change(call, |call| programs::stage(store, &call.generation))
            }
            Request::TryPrograms(call) => {
                self.change(call, |call| programs::try_out(self.agent, &call.generation))
            }
            Request::NoteProven(call) => self.change(call, |call| {
                receipt::note_proven(call.proven, call.cluster_id)
            }),
            Request::StagedKubeadm(call) => self.change(call, |call| {
                kubeadm::run(&programs::place_of(call.generation), call.call)
            }),
            Request::Detour(call) => self.change(call, |call| {
                call.server.map_or_else(detour::end, detour::begin)
            }),
            Request::Script(call) => self.change(call, script::run),
            Request::Checkpoint(call) => {
                self.change(call, |call| checkpoint::take(call.change, &call.paths))
            }
            Request::Rollback(call) => {
                self.disturb(call, |call| checkpoint::roll_back(call.change, &call.units))
            }
            Request::Release(call) => self.change(call, |call| checkpoint::release(call.change)),
            Request::Outdate(call) => self.change(call, |call| parts::outdate(&call.parts)),
            Request::Displace(call) => self.change(call, |call| receipt::displace(&call.path)),
            Request::NoteSettings(call) => {
                self.change(call, |call| receipt::note_settings(call.settings))
            }
            Request::NoteLastSnapshot(call) => self.change(call, |call| {
                receipt::update(|receipt| {
                    receipt.last_snapshot = call.snapshot;
                    Ok(())
                })
            }),
            Request::NoteSigners(call) => self.change(call, |call| {
                receipt::update(|receipt| {
                    receipt.signers = call.signers;
                    Ok(())
                })
            }),
            Request::GarbageCollect(call) => self.change(call, |call| collect::run(store, call)),
            Request::Record(call) => self.disturb(call, |call| receipt::record(call.membership)),
            Request::Discard(call) => self.change(call, |call| kubeadm::discard(&call.leftover)),

            Request::Erase(call) => self.change(call, |call| reset::erase(store, &call.dirs)),
            Request::SetAside(call) => {
                self.change(call, |call| etcd_restore::set_aside(store, &call.dirs))
            }
            Request::MakeBackup(call) => self.change(call, |call| backup::make(store, call)),
            Request::ListBackups(call) => reply(call, |call| backup::directory::list(store, &call)),
            Request::ReadBackup(call) => self.change(call, |call| backup::read(&call)),
            Request::DropBackup(call) => {
                self.change(call, |_| files::remove(&backup::in_transit(store)))
            }
            Request::ShrinkEtcd(call) => self.change(call, |call| Etcd::at(call.address)?.shrink()),
            Request::StopControlPlane(call) => self.disturb(call, |_| components::stop()),
            Request::MoveNode(call) => self.disturb(call, |call| {
                // An earlier release's agent would not know the upkeep service's new files.
                programs::install_agent(self.agent)?;
                moving::move_to(call.to)
            }),
            Request::RestoreEtcd(call) => {
                self.change(call, |call| etcd_restore::restore_etcd(store, &call))
            }
        }
    }

    fn change<C: Call>(&self, call: C, work: impl FnOnce(C) -> Result<C::Reply>) -> Result<Value> {
        ensure!(
            self.lock.get().is_some(),
            "a change was asked for without the host's lock"
        );
        reply(call, work)
    }

    /// A change after which the node must pass the probe again, even if the run is cut off first.
    fn disturb<C: Call>(&self, call: C, work: impl FnOnce(C) -> Result<C::Reply>) -> Result<Value> {
        self.change(call, |call| {
            receipt::note_proven(false, None)?;
            work(call)
        })
    }

    fn note_baseline(&self) -> Result<()> {
        baseline::note(
            self.directories.get().map_or(&[], Vec::as_slice),
            reset::found::take,
        )
    }

    fn hold(&self, holder: &str) -> Result<Option<String>> {
        Ok(lock::take(holder)?
            .map(|file| self.lock.get_or_init(|| file))
            .err())
    }

    fn survey(&self, wanted: Survey) -> Result<Findings> {
        let receipt = receipt::read()?;
        let mut findings = Findings {
            missing_blobs: self.store.missing(&wanted.blobs),
            keeps_contents: self.store.contents(wanted.bundle)?.is_some()
                && self.store.share(wanted.bundle)?.is_some(),
            programs_installed: receipt.bundle == Some(wanted.bundle)
                && programs::installed(&receipt, self.agent, &wanted.generation),
            new_programs: programs::differing(&self.store, &receipt, &wanted.generation)?,
            programs_staged: programs::is_staged(&wanted.generation),
            missing_paths: wanted
                .paths
                .into_iter()
                .filter(|path| !path.exists())
                .collect(),
            missing_packages: wanted
                .packages
                .as_ref()
                .map_or(Ok(Vec::new()), packages::missing)?,
            ..Findings::default()
        };
        site_files::survey(&receipt, &wanted.files, &mut findings)?;
        if let Some(set) = wanted
            .packages
            .as_ref()
            .filter(|_| !findings.missing_packages.is_empty())
        {
            findings.writes.push((
                facts::directory("/usr".into())?,
                packages::installed_bytes(set),
            ));
        }
        if let Some(set) = &wanted.images {
            findings.missing_images = images::missing(&self.store, set)?;
            if !findings.missing_images.is_empty() {
                findings.held_images = images::held(set)?;
            }
        }
        findings.drift = parts::drift(&receipt, &wanted.parts)?;
        Ok(findings)
    }
}
