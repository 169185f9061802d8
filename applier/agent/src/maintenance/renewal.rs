//! Renews this control plane's certificates, and restarts what has read them.

use std::{
    net::{SocketAddr, TcpStream},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use kbundle_protocol::{
    API_COMPONENTS, KUBELET_PORT, Kubeadm, Maintenance, Pending, RestartKubelet, Server, paths,
};
use serde_json::json;

use super::{Outcome, host_lock, lease::Lease};
use crate::{
    host::files,
    kube::{
        certificates::{self, KUBELET_CLIENT, KUBELET_KUBECONFIG},
        components,
        control_plane::ControlPlane,
        http::Json,
        kubeadm, renewal, vitals,
    },
};

const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Until the VIPs and the Service `kubernetes` lead to a server that has just turned ready.
const SETTLING: Duration = Duration::from_secs(4);
/// In the last of so many parts of their life, it waits for nothing.
const URGENT: u32 = 20;
const CONTROL_PLANES: &str = "/api/v1/nodes?labelSelector=node-role.kubernetes.io/control-plane";

pub fn attempt(settings: &Maintenance, host: &ControlPlane, turn: &mut Lease) -> Result<Outcome> {
    let nearest = certificates::nearest_end();
    let was_cut_off = renewal::pending()? == Some(Pending::ControlPlane);
    if !was_cut_off
        && !nearest.is_some_and(|it| it.is_due())
        && !certificates::own_serving_is_due()
        && !kubelet_has_lapsed()
    {
        return Ok(Outcome::Settled);
    }
    let Some(_lock) = host_lock()? else {
        return Ok(Outcome::WaitsFor("a run of kbundle to end"));
    };
    let (api, node) = (
        || Json::new(Server::Api, host.api, TIME_LIMIT),
        &host.membership.node,
    );
    // An API server that does not serve has nothing to lose, and these certificates may be the cause.
    let serving = api().ok().filter(|api| api.get("/readyz").is_ok());
    let is_urgent = nearest.is_none_or(|it| it.is_in_last(URGENT)) || kubelet_has_lapsed();
    match serving {
        _ if is_urgent => {}
        _ if !host.receipt.unfinished.is_empty() => {
            return Ok(Outcome::WaitsFor("an unfinished change to end"));
        }
        None => return Ok(Outcome::WaitsFor("its API server")),
        Some(api) if !others_can_serve(&api, host) => {
            return Ok(Outcome::WaitsFor("another API server to be ready"));
        }
        Some(api) if !turn.claim(&api, node, &|| true).unwrap_or(false) => {
            return Ok(Outcome::WaitsFor("its turn"));
        }
        Some(_) => {}
    }
    let renewed = renew(settings, host).and_then(|()| {
        let api = api()?;
        wait(&|| api.get("/readyz").map(drop))
    });
    thread::sleep(SETTLING);
    // Otherwise it runs out.
    api().and_then(|api| turn.release(&api, node)).ok();
    renewed?;
    eprintln!("renewed the certificates");
    Ok(Outcome::Settled)
}

/// True also where there are no others.
fn others_can_serve(api: &Json, host: &ControlPlane) -> bool {
    let Ok(nodes) = api.get(CONTROL_PLANES) else {
        return false;
    };
    let others = || {
        nodes["items"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["metadata"]["name"] != host.membership.node)
    };
    let addresses = others()
        .filter_map(|it| it["status"]["addresses"].as_array())
        .flatten();
    let mut ips = addresses.filter_map(|it| it["address"].as_str()?.parse().ok());
    let is_ready = |ip| {
        Json::new(
            Server::Api,
            SocketAddr::new(ip, host.api.port()),
            TIME_LIMIT,
        )
        .is_ok_and(|it| it.get("/readyz").is_ok())
    };
    others().next().is_none() || ips.any(is_ready)
}

fn kubelet_has_lapsed() -> bool {
    certificates::validity(Path::new(KUBELET_KUBECONFIG), Duration::ZERO)
        .is_some_and(|it| it.left().is_zero())
}

fn wait(check: &dyn Fn() -> Result<()>) -> Result<()> {
    let began = Instant::now();
    while let Err(error) = check() {
        if began.elapsed() > Duration::from_secs(120) {
            return Err(error);
        }
        thread::sleep(Duration::from_millis(250));
    }
    Ok(())
}

fn renew(settings: &Maintenance, host: &ControlPlane) -> Result<()> {
    if let Some(key) = certificates::missing_keys().first() {
        bail!("{} is not here, so nothing can be signed", key.display());
    }
    ensure!(
        certificates::validity(Path::new(paths::CLUSTER_CA), Duration::ZERO)
            .is_some_and(|it| !it.left().is_zero()),
        "the CA has expired, by the host's clock"
    );
    let mut cluster = json!({"certificateValidityPeriod": format!("{}s", settings.certificate_life), "encryptionAlgorithm": settings.algorithm});
    if host.etcd().is_none() {
        // It only tells kubeadm to leave etcd's certificates alone.
        cluster["etcd"] = json!({"external": {"endpoints": ["http://localhost:2379"]}});
    }
    let config = host.kubeadm_input(None, cluster);
    let run = |arguments: &[&str]| {
        let arguments = arguments.iter().map(|&it| it.to_owned()).collect();
        let finished = kubeadm::run(
            Path::new(paths::CURRENT),
            Kubeadm {
                own: true,
                arguments,
                config: config.clone(),
                discovery: None,
            },
        )?;
        ensure!(
            finished.success,
            "kubeadm failed: {}",
            finished.output.expose().trim()
        );
        Ok(())
    };
    let was_restricted = vitals::is_restricted();

    renewal::note(Some(Pending::ControlPlane))?;
    run(&["certs", "renew", "all"])?;
    // kubeadm passes over what it cannot sign, and succeeds.
    ensure!(
        certificates::nearest_end().is_some_and(|it| !it.is_due()),
        "kubeadm has not renewed all: see `kbundle certs`"
    );
    if kubelet_has_lapsed() {
        let directory = tempfile::tempdir_in("/run")?;
        run(&[
            "init",
            "phase",
            "kubeconfig",
            "kubelet",
            &format!("--kubeconfig-dir={}", directory.path().display()),
        ])?;
        give_kubelet(&directory.path().join("kubelet.conf"))?;
    }
    // This also ends its back-off, which would delay each restart more than the one before.
    renewal::restart_kubelet(RestartKubelet {
        serving: certificates::own_serving_is_due(),
        token: None,
    })?;
    wait(&|| Ok(TcpStream::connect((host.api.ip(), KUBELET_PORT)).map(drop)?))?;
    // etcd reads its certificates for each new connection.
    components::restart(&API_COMPONENTS)?;
    if was_restricted {
        crate::kube::cis::restrict(None)?;
    }
    renewal::note(None)
}

/// Makes a kubeconfig's certificate the kubelet's, which renews it by itself from then on.
fn give_kubelet(kubeconfig: &Path) -> Result<()> {
    let pair = [
        certificates::user_pem(kubeconfig, "client-certificate")?,
        certificates::user_pem(kubeconfig, "client-key")?,
    ]
    .concat();
    // The kubelet replaces only a link.
    let (link, file) = (
        Path::new(KUBELET_CLIENT),
        Path::new(KUBELET_CLIENT).with_file_name("kubelet-client-kbundle.pem"),
    );
    files::write(&file, &pair, 0o600)?;
    files::link(link, &file)?;
    ensure!(
        !kubelet_has_lapsed(),
        "{KUBELET_KUBECONFIG} does not use {KUBELET_CLIENT}"
    );
    Ok(())
}
