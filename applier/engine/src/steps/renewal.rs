//! Performs the steps of a renewal.

use std::{cell::Cell, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1;
use kbundle_manifests::{Check, inventory::Inventory};
use kbundle_planner::{
    Problem,
    kube::{ApiEndpoint, ClusterState, objects::JOIN_TOKEN},
    model::{Certificate, KUBELET_PORT, Node},
    plan::{
        Step, StepId,
        renew::{Target, Task},
    },
    secrets::redact,
};
use kbundle_protocol::{
    API_COMPONENTS, CertificateUse, Kubeadm, NoteRenewal, Pending, ReadVitals, RestartComponents,
    RestartKubelet, Restrict, Secret, TryConnect, kubeadm_input,
};
use serde_json::{Value, json};

use super::{ApplyContext, credentials::issue_token, logs::with_logs, rollout::control_plane};
use crate::{
    fleet::Fleet,
    kube::{self, api::Api, path, quorum},
    observe::vitals,
    operator::{Event, Operator},
    runner::{Executor, Operation},
    transport::Agent,
    wait::until,
};

const TOKEN_LIFE: Duration = Duration::from_secs(15 * 60);
const EXPIRE: &str = "they expire in 15 minutes, and `kbundle apply` deletes them";
/// A kubelet starts its static pods only if it has credentials of some kind. No cluster accepts these.
const PLACEHOLDER_TOKEN: &str = "placeholder";

pub struct Renewal<'a> {
    pub fleet: &'a Fleet<'a>,
    pub api: &'a Api<'a>,
    pub inventory: &'a Inventory,
    pub operator: &'a Operator,
    pub targets: &'a [Target<'a>],
    /// Fields of kubeadm's ClusterConfiguration.
    pub settings: Value,
    /// No API server was ready at the start.
    pub is_down: bool,
    pub made_tokens: &'a Cell<bool>,
}

impl<'a> Executor<Task<'a>> for Renewal<'a> {
    fn operation<'s>(&'s self, _: StepId, step: &'s Step<Task<'a>>) -> Operation<'s> {
        let resumes = "see `kbundle status` and put that right, or leave the host out with --exclude; the same command resumes";
        match &step.task {
            Task::Note => Operation::new(
                "note-renewal",
                "note the renewal on each host",
                self.note(|it| Some(it.pending)),
            ),
            Task::Renew(target, gate) => Operation::new(
                "renew",
                "renew the control plane's certificates",
                self.renew(target, gate),
            )
            .remedy(resumes),
            Task::Restart(target) => Operation::new(
                "restart-components",
                "restart the API server, controller manager and scheduler",
                self.with_logs(target, self.restart(target)),
            )
            .remedy(if self.is_down {
                quorum::REGAIN
            } else {
                resumes
            }),
            Task::Kubelet(target) => {
                let title = if target.kubelet_has_lapsed() {
                    "get the kubelet a new client certificate, and restart it"
                } else if target.renews_serving() {
                    "restart the kubelet with a new serving certificate"
                } else {
                    "restart the kubelet"
                };
                Operation::new(
                    "renew-kubelet",
                    title,
                    self.with_logs(target, self.kubelet(target)),
                )
                .remedy(resumes)
            }
            Task::Revoke => Operation::new("revoke", "delete the kubelets' tokens", self.revoke())
                .remedy(EXPIRE),
            Task::Finish => Operation::new(
                "finish-renewal",
                "note that the renewal has ended",
                self.note(|_| None),
            ),
        }
    }

    async fn clean_up(&self) -> Result<()> {
        self.revoke().await
    }

    fn left_behind(&self) -> Option<Problem> {
        let cause = "the kubelets' tokens could not be deleted";
        self.made_tokens
            .get()
            .then(|| Problem::new(Check::Revoke, cause, EXPIRE))
    }
}

impl<'a> Renewal<'a> {
    /// As part of another command's run.
    pub fn within(run: &'a ApplyContext<'_>, targets: &'a [Target<'a>]) -> Self {
        let inventory = run.desired.inventory;
        Self {
            fleet: run.fleet,
            api: run.api,
            inventory,
            operator: run.operator,
            targets,
            settings: settings(inventory, run.desired.cluster),
            is_down: false,
            made_tokens: &run.credentials.made,
        }
    }

    /// Gets the node's kubelet a certificate, if its own has expired.
    pub async fn revive(&self, node: &Node<'_>) -> Result<()> {
        let health = &vitals::host(
            self.fleet,
            &self.fleet.hosts[node.id()],
            node.name.to_string(),
        )
        .await?;
        let target = &Target {
            health,
            pending: Pending::Kubelet,
            serves: true,
        };
        if target.kubelet_has_lapsed() {
            self.with_logs(target, self.kubelet(target)).await?;
            self.agent(target)
                .call(NoteRenewal { pending: None })
                .await?;
        }
        Ok(())
    }

    fn agent(&self, target: &Target) -> &Agent {
        self.fleet.agent(target.health.host.id)
    }

    async fn note(&self, pending: fn(&Target) -> Option<Pending>) -> Result<()> {
        let note = async |target: &Target<'_>| {
            let noted = self.agent(target).call(NoteRenewal {
                pending: pending(target),
            });
            noted
                .await
                .with_context(|| format!("on {}", target.health.name))
        };
        try_join_all(self.targets.iter().map(note)).await.map(drop)
    }

    async fn certificates(
        &self,
        target: &Target<'_>,
        purpose: CertificateUse,
    ) -> Result<Vec<Certificate>> {
        let health = target.health;
        let vitals = self.agent(target).call(ReadVitals {}).await?;
        let wanted = vitals
            .certificates
            .iter()
            .filter(|it| it.purpose == purpose);
        Ok(wanted
            .map(|it| {
                Certificate::new(
                    &health.name,
                    it,
                    crate::clock::now_ahead_by(health.host.clock.0),
                )
            })
            .collect())
    }

    async fn renew(&self, target: &Target<'_>, gate: &[ApiEndpoint]) -> Result<()> {
        let (agent, name) = (self.agent(target), &target.health.name);
        let passed = try_join_all(gate.iter().map(|&endpoint| self.api.await_own(endpoint)));
        passed
            .await
            .context("a control plane that worked is not ready, so this one was left alone")?;

        let call = Kubeadm {
            own: true,
            arguments: ["certs", "renew", "all"].map(str::to_owned).into(),
            config: self.config(target)?,
            discovery: None,
        };
        let finished = agent.call(call).await?;
        let output = redact(finished.output.expose());
        self.operator.show(Event::Output {
            host: name,
            text: &output,
        });
        ensure!(
            finished.success,
            "kubeadm certs renew failed:\n{}",
            output.trim_end()
        );
        // kubeadm passes over what it cannot sign, and succeeds.
        for certificate in self
            .certificates(target, CertificateUse::ControlPlane)
            .await?
        {
            ensure!(
                !certificate.has_lapsed(),
                "kubeadm has not renewed {}:\n{}",
                certificate.name,
                output.trim_end()
            );
        }

        let lapsed = target.kubelet_has_lapsed();
        if lapsed || !target.serves || !target.health.host.kubelet_runs() {
            // This also ends the wait of up to five minutes before it starts a crashed etcd or API server again.
            let token = lapsed.then(|| PLACEHOLDER_TOKEN.to_owned().into());
            agent
                .call(RestartKubelet {
                    serving: false,
                    token,
                })
                .await?;
        }
        Ok(())
    }

    fn config(&self, target: &Target) -> Result<Secret> {
        let health = target.health;
        let (endpoint, version) = health
            .endpoint()
            .zip(health.vitals.api_version.as_ref())
            .context("its API server's manifest is missing or damaged")?;
        let mut cluster = self.settings.clone();
        let leaves = health
            .certificates
            .iter()
            .filter(|it| it.purpose == CertificateUse::ControlPlane);
        let present = leaves.filter_map(|it| it.algorithm.as_deref()).next();
        if let (None, Some(algorithm)) = (cluster.get("encryptionAlgorithm"), present) {
            cluster["encryptionAlgorithm"] = algorithm.into();
        }
        Ok(kubeadm_input(
            &health.name,
            endpoint.address,
            version,
            None,
            cluster,
        ))
    }

    /// etcd reads its certificates for each new connection, so it runs on, and no quorum is at stake.
    async fn restart(&self, target: &Target<'_>) -> Result<()> {
        let agent = self.agent(target);
        let endpoint = target.health.endpoint().context("it has no API server")?;
        let kubelet = SocketAddr::new(endpoint.address.ip(), KUBELET_PORT).to_string();
        until(async || {
            let closed = agent
                .call(TryConnect {
                    targets: vec![kubelet.clone()],
                })
                .await?;
            Ok(closed
                .is_empty()
                .then_some(())
                .ok_or("the kubelet does not run, so nothing would start them again".to_owned()))
        })
        .await?;
        agent
            .call(RestartComponents {
                names: API_COMPONENTS.map(str::to_owned).into(),
            })
            .await?;
        self.api.await_own(endpoint).await?;
        agent
            .call(NoteRenewal {
                pending: Some(Pending::Kubelet),
            })
            .await
    }

    async fn kubelet(&self, target: &Target<'_>) -> Result<()> {
        let (agent, api) = (self.agent(target), self.api);
        // Without the API there is no telling whether the kubelet comes back.
        api.healthy().await?;
        let mut token = None;
        if target.kubelet_has_lapsed() {
            self.made_tokens.set(true);
            token = Some(issue_token(api, JOIN_TOKEN, TOKEN_LIFE).await?);
        }
        agent
            .call(RestartKubelet {
                serving: target.renews_serving(),
                token,
            })
            .await?;

        let has_certificate = async || {
            let client = self
                .certificates(target, CertificateUse::KubeletClient)
                .await?;
            Ok(if client.iter().any(Certificate::has_lapsed) {
                Err("the kubelet has been given no certificate: see `kubectl get csr`".to_owned())
            } else {
                Ok(())
            })
        };
        until(has_certificate).await?;
        kube::await_reconnection(api, self.inventory, &target.health.name).await?;
        if target.health.vitals.restricted {
            agent.call(Restrict { etcd: None }).await?;
        }
        agent
            .call(NoteRenewal {
                pending: Some(Pending::Others),
            })
            .await
    }

    /// Deletes all of kbundle's join tokens, if this run has made one.
    async fn revoke(&self) -> Result<()> {
        if !self.made_tokens.get() {
            return Ok(());
        }
        let api = self.api;
        for token in kube::tokens(api).await? {
            if token.description == JOIN_TOKEN {
                api.delete(&path::system::<v1::Secret>().named(token.name))
                    .await?;
            }
        }
        Ok(())
    }

    async fn with_logs(
        &self,
        target: &Target<'_>,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        with_logs(self.agent(target), work.await).await
    }
}

/// What kubeadm's renewal reads of the ClusterConfiguration. The inventory serves when the API does not.
pub fn settings(inventory: &Inventory, cluster: Option<&ClusterState>) -> Value {
    let merged = json!(inventory.cluster.merge.cluster);
    let setting = |pointer| {
        merged
            .pointer(pointer)
            .or_else(|| cluster?.config.pointer(pointer))
    };
    let mut settings = json!({});
    for pointer in ["/certificateValidityPeriod", "/encryptionAlgorithm"] {
        if let Some(value) = setting(pointer) {
            settings[&pointer[1..]] = value.clone();
        }
    }
    if let Some(external) = setting("/etcd/external") {
        settings["etcd"] = json!({ "external": external });
    }
    settings
}

/// One node's whole renewal, as a step of `apply`.
pub async fn renew_node(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let health = &vitals::host(
        run.fleet,
        &run.fleet.hosts[node.id()],
        node.name.to_string(),
    )
    .await?;
    let signs = node.is_control_plane() && health.vitals.missing_keys.is_empty();
    let target = &Target {
        health,
        pending: if signs {
            Pending::ControlPlane
        } else {
            Pending::Kubelet
        },
        serves: true,
    };
    let renewal = Renewal::within(run, std::slice::from_ref(target));
    let work = async {
        if signs {
            control_plane::await_others(run, node, false).await?;
        }
        renewal.note(|it| Some(it.pending)).await?;
        if signs {
            renewal.renew(target, &[]).await?;
            renewal.restart(target).await?;
        }
        let renewed = renewal.kubelet(target).await;
        // Otherwise the only token may be one that a join is about to use.
        let revoked = match target.kubelet_has_lapsed() {
            true => renewal.revoke().await,
            false => Ok(()),
        };
        renewed.and(revoked)?;
        renewal.note(|_| None).await
    };
    renewal.with_logs(target, work).await
}
