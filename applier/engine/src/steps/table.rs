//! Each step of `apply`, `stage` and `adopt`: its name, its title, its effect and its remedy.

use std::time::Duration;

use anyhow::Result;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    diff::NodeDiff,
    model::JoinState,
    plan::{
        Step, StepId,
        apply::{Action, ClusterAction, CoreAddon, ProbeAfter, Task},
    },
    render::vip,
    text::{count, megabytes},
};
use kbundle_protocol::{Part, PartKind, Unfinished};

use super::{
    addon, backup,
    context::ApplyContext,
    credentials, deliver, dns, etcd, hooks, install, join, nodes, outdated, probe, renewal,
    rollout::{
        addons, collect, control_plane, drain, kube_proxy, lvscare, restart, settings, switch,
        take_over,
    },
    safeguards,
};
use crate::{
    kube,
    observe::floating_ip,
    runner::{Cause, Executor, Operation},
};

const RESUMES: &str = "put that right, then run the same command again: it resumes, so do not run `kubeadm reset`; -vv shows all of kubeadm's output";
const ROLLOUT_STOPPED: &str = "the rollout has stopped: put that right and run the same command again, or apply the former bundle";
const MEMBERS_SPARED: &str =
    "no further member was changed: put that right, then run the same command again";
const CORRECT_INVENTORY: &str = "correct the inventory, then run the same command again";
const CHECK_DNS: &str = "check `corefile` in the inventory and `kubectl -n kube-system logs -l k8s-app=kube-dns`, then run the same command again";
const ROUTES: &str = "route to the other nodes' pods";

impl<'a> Executor<Task<'a>> for ApplyContext<'a> {
    fn operation<'s>(&'s self, id: StepId, step: &'s Step<Task<'a>>) -> Operation<'s> {
        operation(self, id, &step.task, step.disruptive)
    }

    async fn clean_up(&self) -> Result<()> {
        if self.credentials.were_made() {
            credentials::revoke(self).await?;
        }
        if self.has_probed.get() {
            crate::probe::sweep(self.api).await?;
        }
        Ok(())
    }

    fn left_behind(&self) -> Option<Problem> {
        let cause = "the join token and the uploaded certificates could not be deleted";
        self.credentials
            .were_made()
            .then(|| Problem::new(Check::Revoke, cause, credentials::LEFT_BEHIND))
    }
}

pub fn operation<'a>(
    run: &'a ApplyContext<'a>,
    id: StepId,
    task: &'a Task<'a>,
    disruptive: bool,
) -> Operation<'a> {
    match *task {
        Task::OnCluster(action) => on_cluster(run, action),
        Task::OnHost(diff, action) => on_host(run, id, diff, action, disruptive)
            .preceded_by(probe::mark_unproven_before(run, diff, action))
            .preceded_by(install::settle_inherited_flags(run, diff.node, action)),
    }
}

fn on_cluster<'a>(run: &'a ApplyContext<'a>, action: ClusterAction) -> Operation<'a> {
    match action {
        ClusterAction::IssueToken => {
            Operation::new("issue-token", "issue a short-lived join token", async {
                credentials::token(run).await.map(drop)
            })
        }
        ClusterAction::UploadCertificates => Operation::new(
            "upload-certs",
            "upload the certificates, encrypted",
            async { credentials::certificate_key(run).await.map(drop) },
        ),
        ClusterAction::Revoke => Operation::new(
            "revoke",
            "delete tokens and uploaded certificates",
            credentials::revoke(run),
        )
        .remedy(credentials::LEFT_BEHIND),
        ClusterAction::SetCorefile => Operation::new(
            "corefile",
            "replace CoreDNS's configuration",
            dns::set_corefile(run),
        )
        .remedy(CHECK_DNS),
        ClusterAction::SpreadDns => Operation::new(
            "spread-dns",
            "spread CoreDNS over the nodes",
            dns::spread(run),
        ),
        ClusterAction::AwaitDns => {
            Operation::new("await-dns", "wait for CoreDNS", dns::await_ready(run)).remedy(CHECK_DNS)
        }
        ClusterAction::AwaitFloatingIp => Operation::new("await-floating-ip", "wait for the API at the floating IP", async {
            match run.desired.inventory.cluster.floating_ip {
                Some(ip) => floating_ip::await_api(run.fleet, run.api, ip, Duration::from_secs(30)).await,
                None => Ok(()),
            }
        }).remedy(floating_ip::SEE),
        ClusterAction::RelieveEtcd => Operation::new("relieve-etcd", "compact and defragment etcd, and clear its alarm", etcd::relieve(run))
            .remedy("delete objects, or raise quota-backend-bytes under [cluster.etcd.args]; then run the same command again"),
        ClusterAction::SetSafeguards => Operation::new(
            "safeguards",
            "set the cluster's safeguards",
            safeguards::set(run),
        ),
        ClusterAction::ConfigureKubeProxy => Operation::new(
            "kube-proxy",
            "give kube-proxy the new settings",
            kube_proxy::configure(run),
        ),
        ClusterAction::RecordLoaded => Operation::new(
            "record-images",
            "note the loaded images in the cluster",
            kube::write_loaded(run.api, &run.desired.loaded),
        ),
        ClusterAction::RestartOutdated => Operation::new(
            "restart-pods",
            "restart the pods whose image was rebuilt",
            outdated::restart(run),
        ),
        ClusterAction::Uninstall(place) => {
            let leaving = &run.desired.leaving[place];
            Operation::new(
                "uninstall-addon",
                format!("uninstall add-on {}", leaving.name),
                addon::uninstall(run, leaving),
            )
        }
        ClusterAction::RecordAdoption => Operation::new(
            "record",
            "note in the cluster that kbundle manages it",
            safeguards::write_record(run),
        ),
    }
}

fn on_host<'a>(
    run: &'a ApplyContext<'a>,
    id: StepId,
    diff: &'a NodeDiff<'a>,
    action: Action<'a>,
    disruptive: bool,
) -> Operation<'a> {
    let node = diff.node;
    match action {
        Action::Deliver => {
            let bytes = diff.packs.iter().map(|pack| pack.compressed.size).sum();
            let copies = diff.copies.iter().chain(&diff.patch_bases);
            let copied = megabytes(copies.clone().map(|(blob, _)| blob.size).sum());
            let title = match (diff.packs.len(), copies.count()) {
                (0, 0) => "deliver the list of contents".to_owned(),
                (0, _) => format!("copy and verify {copied} from other hosts"),
                (packs, 0) => format!("deliver and verify {} ({})", count(packs, "pack"), megabytes(bytes)),
                (packs, _) => format!("deliver and verify {} ({}), and {copied} from other hosts", count(packs, "pack"), megabytes(bytes)),
            };
            Operation::new("deliver", title, deliver::deliver(run, id, diff))
        }
        Action::SetAside => Operation::new("set-aside", "end the pods that it had before it was removed", join::set_aside(run, node)),
        Action::Repair => Operation::new("mend", "replace damaged programs", install::repair(run, diff, disruptive)),
        Action::SetHostname => Operation::new("hostname", "set its hostname", install::set_hostname(run, node)),
        Action::InstallPackages => Operation::new("packages", "install OS packages", install::packages(run, diff))
            .remedy("if the host's packages are newer than the bundle's, run `kbundle lock --update packages` and build again"),
        Action::PlaceFiles => Operation::new("files", "write the bundle's files", restart::place_files(run, diff)).remedy(MEMBERS_SPARED),
        Action::SiteHook(hook) => Operation::new(hook.when.name(), format!("run the hook {}", hook.name), hooks::once(run, node, hook))
            .remedy(MEMBERS_SPARED),
        Action::Install => Operation::new("install", install::title(run, diff), install::programs(run, diff)).once(install::programs_arrive(run, diff)),
        Action::Configure(part) => configure(run, diff, part, disruptive),
        Action::Import => {
            let images = count(diff.findings.missing_images.len(), "image");
            Operation::new("import", format!("import and pin {images}"), install::images(run, diff))
        }

        Action::Untag => Operation::new("untag", "remove the tags of outdated images", install::untag(run, diff)),
        Action::PrepareInit => Operation::new("prepare-init", "make the cluster's certificates", join::prepare_init(run, node)).remedy(RESUMES),
        Action::Init => Operation::new("init", "create the cluster (kubeadm init)", join::init(run, node)).remedy(RESUMES),
        Action::Forget => Operation::new("forget", "remove its old Node and etcd member", join::forget(run, node)),
        Action::PrepareControlPlane => Operation::new("prepare-control-plane", "fetch the cluster's certificates", join::prepare_control_plane(run, node)).remedy(RESUMES),
        Action::JoinEtcd => {
            let effect = async move {
                settings::catch_up(run, node).await?;
                join::join_etcd(run, node).await
            };
            Operation::new("join-etcd", "join etcd", effect).remedy(RESUMES)
        }
        Action::FinishControlPlane => Operation::new("join-control-plane", "join as a control plane", join::finish_control_plane(run, node)).remedy(RESUMES),
        Action::JoinWorker => Operation::new("join-worker", "join as a worker", join::join_worker(run, node)).remedy(RESUMES),
        Action::SetLabelsAndTaints => Operation::new("mark", "set labels and taints", nodes::mark(run, node)),
        Action::PodNetwork => Operation::new("pod-network", "set up the pod network", nodes::pod_network(run, node)),
        Action::PodRoutes => Operation::new("pod-routes", ROUTES, nodes::pod_routes(run, node)),
        Action::AwaitKubelet => Operation::new("await-kubelet", "wait until its kubelet is back", nodes::await_restart(run, node)),
        Action::AwaitReady => Operation::new("await-ready", "wait until it is ready", nodes::await_ready(run, node)),
        Action::AwaitWorkers => Operation::new("await-workers", "wait until the workers notice new pods again", probe::await_workers(run, diff))
            .remedy("see `journalctl -u kubelet` on those workers, and restart the kubelet there"),
        Action::Probe(after) => Operation::new("probe", "prove that it runs pods", async move {
            match after {
                ProbeAfter::Change => probe::prove(run, diff).await,
                ProbeAfter::Files => restart::verify_files(run, diff).await,
                ProbeAfter::Run => probe::final_probe(run, diff).await,
            }
        }),

        Action::StageBinaries => Operation::new("lay", "stage the new programs, and check that they start", install::stage_binaries(run, diff))
            .remedy("no node was drained or switched: build the bundle with a release of that program that suits the hosts' OS"),
        Action::Rollback => Operation::new("go-back", "go back to its former programs", switch::roll_back(run, diff, Unfinished::Programs)),
        Action::Backup { before_upgrade: true } => Operation::new("snapshot", "back the cluster up", backup::before_upgrade(run, node)),
        Action::Backup { .. } => Operation::new("backup", "make a first backup in the directory", backup::regular(run, node))
            .remedy("check `directory` under [backup], then run the same command again"),
        Action::RaiseQuota => Operation::new("raise-quota", "raise etcd's quota", etcd::raise_quota(run, node)),
        Action::Renew => Operation::new("renew", "renew the certificates that are due", renewal::renew_node(run, node)),
        Action::SetConfig { upgrades } => Operation::new("set-config", "update the cluster's configuration", settings::set_config(run, diff, upgrades)).remedy(CORRECT_INVENTORY),
        Action::UpgradeControlPlane { first } => Operation::new("upgrade-control-plane", "upgrade its control plane (kubeadm upgrade)", control_plane::upgrade(run, diff, first)).remedy(ROLLOUT_STOPPED),
        Action::Hook(hook) => Operation::new(hook.name(), format!("run the {} hook", hook.name()), drain::hook(run, node, hook)),
        Action::Drain => Operation::new("drain", "cordon and drain it", drain::drain(run, diff)),
        Action::Switch => Operation::new("switch", "switch to the new programs", switch::switch(run, diff)).remedy(ROLLOUT_STOPPED),
        Action::Uncordon => Operation::new("uncordon", "uncordon it", drain::uncordon(run, node)),
        Action::Reconfigure => Operation::new("reconfigure", "give its control plane the new settings", settings::reconfigure(run, diff)).remedy(CORRECT_INVENTORY),
        Action::UpgradeAddons => Operation::new("upgrade-addons", "upgrade kube-proxy and CoreDNS", addons::upgrade(run, diff)),
        Action::RestoreAddon(addon) => {
            let title = match addon {
                CoreAddon::CoreDns => "recreate CoreDNS",
                CoreAddon::KubeProxy => "recreate kube-proxy",
            };
            Operation::new("restore-addon", title, addons::restore(run, diff, addon))
        }
        Action::GarbageCollect => Operation::new("collect", "delete what only old bundles needed", collect::collect(run, diff)),
        Action::TakeOver => Operation::new("take-over", "put kbundle's units in place of its own", take_over::take_over(run, diff)),

        Action::RehearseAddons => Operation::new("check-addons", "check that the bundle has the add-ons' images", addon::rehearse(run, diff))
            .remedy("put that right, then run the same command again; no host was changed"),
        Action::Addon(pending) => {
            let verb = if pending.is_running { "upgrade" } else { "install" };
            let remedy = format!("put that right, or give it a longer `timeout` under [addon.{}], then run the same command again", pending.addon.name);
            Operation::new("addon", format!("{verb} add-on {}", pending.addon.name), addon::install(run, diff, pending))
                .remedy(&remedy).remedy_for(Cause::ImagePull, remedy)
        }
    }
}

fn configure<'a>(
    run: &'a ApplyContext<'a>,
    diff: &'a NodeDiff<'a>,
    part: &'a Part,
    disruptive: bool,
) -> Operation<'a> {
    let title = match part.kind {
        PartKind::ApiName => "put the API's name in /etc/hosts",
        PartKind::Containerd => "set up containerd",
        PartKind::Fapolicyd => "have fapolicyd allow the cluster's programs",
        PartKind::Firewalld => "have firewalld allow the cluster's traffic",
        PartKind::ImageRestore => "restore lost images at boot",
        PartKind::Kubelet => "set up the kubelet",
        PartKind::Maintenance => "have it renew its certificates and back up by itself",
        PartKind::MountedFiles => "write the components' files",
        PartKind::Mounts => "make its services wait for their data directories",
        PartKind::PodNetwork => "set up the pod network",
        PartKind::PodRoutes => ROUTES,
        PartKind::Registry => "serve its images to containerd",
        PartKind::RegistryHosts => "put the node's registry first in the site's own files",
        PartKind::RegistryPath => "let its own containerd find the node's registry",
        PartKind::RootKubeconfig => "give root a kubeconfig",
        PartKind::System => "prepare the system",
        PartKind::Vip => "point the VIP at the control planes",
    };
    Operation::new(part.kind.into(), title, async move {
        let drifted = diff.drifted(part.kind).filter(|_| disruptive);
        if let Some((image, former)) =
            drifted.and_then(|(part, drift)| vip::lvscare_change(part, drift))
        {
            return lvscare::replace(run, diff, &image, former).await;
        }
        match part.kind.restart() {
            Some(change)
                if (disruptive && diff.node.join_state == JoinState::Member)
                    || diff.node.is_midway(change) =>
            {
                restart::service(run, diff, part, change).await
            }
            _ => run.configure(diff, part.kind).await,
        }
    })
}
