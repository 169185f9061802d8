//! Runs kubeadm, and tidies up after a run that was cut off.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kbundle_protocol::{
    DISCOVERY_FILE, Entry, Finished, Kubeadm, Leftover, Secret, Stage, StaticPod, Unfinished,
    paths,
    paths::{KUBELET, MANIFESTS, PKI},
};

use crate::{
    host::{
        command, facts,
        files::{self, in_memory, path_of},
        systemd,
    },
    reset::node,
    state::receipt,
};

const KUBELET_PKI: &str = "/var/lib/kubelet/pki";

pub fn run(generation: &Path, call: Kubeadm) -> Result<Finished> {
    let discovery = in_memory(call.discovery.as_deref().unwrap_or_default())?;
    let config = in_memory(
        call.config
            .expose()
            .replace(DISCOVERY_FILE, &path_of(&discovery)),
    )?;
    let program = match call.own {
        true => generation.join("bin/kubeadm"),
        false => command::find("kubeadm").context("this host has no kubeadm")?,
    };
    let mut kubeadm = command::new(program);
    kubeadm.args(&call.arguments);
    if !call.config.expose().is_empty() {
        kubeadm.arg("--config").arg(path_of(&config));
    }

    // kubeadm syncs nothing. A power cut that emptied a new voter's etcd manifest would end quorum.
    let (running, ended) = mpsc::channel::<()>();
    let mut synced = Ok(());
    let output = thread::scope(|scope| {
        let synced = &mut synced;
        scope.spawn(move || {
            while synced.is_ok()
                && ended.recv_timeout(Duration::from_millis(250)) == Err(RecvTimeoutError::Timeout)
            {
                *synced = sync_output();
            }
        });
        let _running = running;
        command::attempt(kubeadm)
    })?;
    synced.and(sync_output())?;
    Ok(Finished {
        success: output.success,
        output: output.text.into(),
    })
}

pub fn render_manifests(config: &Secret) -> Result<BTreeMap<String, StaticPod>> {
    let (config, directory) = (in_memory(config.expose())?, tempfile::tempdir_in("/run")?);
    for phase in [["control-plane", "all"], ["etcd", "local"]] {
        let mut kubeadm = command::new(Path::new(paths::CURRENT).join("bin/kubeadm"));
        kubeadm.env("KUBEADM_INIT_DRYRUN_DIR", directory.path());
        kubeadm.args(["init", "phase"]).args(phase);
        kubeadm.args(["--dry-run", "--config", &path_of(&config)]);
        command::attempt(kubeadm)?.checked("kubeadm init phase --dry-run")?;
    }
    Ok(facts::components(directory.path()))
}

/// What lies in the directories that kubeadm writes to.
pub fn output() -> impl Iterator<Item = PathBuf> {
    let directories = [
        paths::KUBERNETES,
        MANIFESTS,
        PKI,
        "/etc/kubernetes/pki/etcd",
        KUBELET,
        KUBELET_PKI,
    ];
    directories
        .into_iter()
        .flat_map(|directory| files::entries(Path::new(directory)))
}

fn sync_output() -> Result<()> {
    // An upgrade writes the manifests there, and then moves them.
    let mut drafts = files::entries(&Path::new(paths::KUBERNETES).join("tmp"));
    drafts.retain(|it| files::name_of(it).starts_with("kubeadm-upgraded-manifests"));
    for path in drafts
        .iter()
        .flat_map(|it| files::entries(it))
        .chain(output())
    {
        if path.is_file() || path.is_dir() {
            // Files come and go while kubeadm works.
            let synced = files::if_present(files::sync(&path));
            synced.with_context(|| format!("syncing {}", path.display()))?;
        }
    }
    Ok(())
}

pub fn discard(leftover: &Leftover) -> Result<()> {
    let membership = receipt::read()?.membership;
    let progress = membership.map(|membership| (membership.entry, membership.stage));
    let refusal =
        "the receipt does not show an unfinished join of kbundle's, so nothing was removed";
    match leftover {
        Leftover::Credentials => {
            ensure!(matches!(progress, Some((_, Stage::Started))), refusal);
            ensure!(
                !Path::new(MANIFESTS).join("etcd.yaml").exists(),
                "an etcd that kbundle did not start is set up here, so nothing was removed"
            );
            systemd::stop("kubelet.service")?;
            node::remove_certificates()?;
            let pods = [
                "kube-apiserver",
                "kube-controller-manager",
                "kube-scheduler",
            ];
            paths::kubeconfigs()
                .chain(pods.map(|name| format!("{MANIFESTS}/{name}.yaml")))
                .try_for_each(|path| files::remove(Path::new(&path)))
        }
        Leftover::Addressed => {
            ensure!(progress == Some((Entry::Init, Stage::Prepared)), refusal);
            // A container that started now would get a directory in place of its kubeconfig.
            systemd::stop("kubelet.service")?;
            let certificates = ["apiserver", "etcd/server", "etcd/peer"]
                .map(|stem| ["crt", "key"].map(|ending| format!("{PKI}/{stem}.{ending}")));
            paths::kubeconfigs()
                .chain(certificates.concat())
                .try_for_each(|path| files::remove(Path::new(&path)))
        }
        Leftover::Certificate(stem) => {
            ensure!(
                progress == Some((Entry::ControlPlaneJoin, Stage::Prepared))
                    || receipt::read()?
                        .unfinished
                        .iter()
                        .any(|it| matches!(it, Unfinished::Settings | Unfinished::Address)),
                "no copy of the certificate is kept, so it was not removed"
            );
            ["crt", "key"]
                .into_iter()
                .try_for_each(|ending| files::remove(&stem.with_extension(ending)))
        }
        Leftover::EtcdLearner { data } => {
            ensure!(
                progress == Some((Entry::ControlPlaneJoin, Stage::Prepared)),
                refusal
            );
            let manifest = Path::new(MANIFESTS).join("etcd.yaml");
            if manifest.exists() {
                // The kubelet would start the old member again, in the directory just emptied.
                systemd::stop("kubelet.service")?;
                files::remove(&manifest)?;
            }
            files::remove(&data.join("member"))
        }
    }
}
