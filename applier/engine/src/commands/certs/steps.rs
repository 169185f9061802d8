//! Performs the steps of a renewal.

use std::{cell::Cell, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::try_join_all;
use kbundle_planner::{
    Problem,
    kube::{ApiEndpoint, objects::JOIN_TOKEN},
    model::{Certificate, KUBELET_PORT},
    plan::{
        Step, StepId,
        renew::{Target, Task},
    },
    secrets::redact,
    text,
};
use kbundle_protocol::{
    API_COMPONENTS, CertificateUse, Kubeadm, NoteRenewal, Pending, Probe, ReadVitals,
    RestartComponents, RestartKubelet, Restrict, Secret,
};
use serde_json::{Value, json};

use crate::{
    kube::{self, SYSTEM_SECRETS},
    operator::Event,
    runner::Executor,
    session::Session,
    steps::issue_token,
    transport::{Agent, Disconnected},
    wait::until,
};

const TOKEN_LIFE: Duration = Duration::from_secs(15 * 60);
const EXPIRE: &str = "they expire in 15 minutes, and `kbundle apply` deletes them";
/// A kubelet starts its static pods only if it has credentials of some kind. No cluster accepts these.
const PLACEHOLDER_TOKEN: &str = "placeholder";

pub struct Renewal<'a> {
    pub session: &'a Session<'a>,
    pub targets: &'a [Target<'a>],
    /// Fields of kubeadm's ClusterConfiguration.
    pub settings: Value,
    pub made_tokens: Cell<bool>,
}

impl<'a> Executor<Task<'a>> for Renewal<'a> {
    async fn perform(&self, _: StepId, step: &Step<Task<'a>>) -> Result<()> {
        match &step.task {
            Task::Note => {
                let note = async |target: &Target<'_>| {
                    let noted = self.agent(target).call(NoteRenewal {
                        pending: Some(target.pending),
                    });
                    noted
                        .await
                        .with_context(|| format!("on {}", target.host.name))
                };
                try_join_all(self.targets.iter().map(note)).await.map(drop)
            }
            Task::Renew(target, gate) => self.renew(target, gate).await,
            Task::Restart(target) => self.with_logs(target, self.restart(target).await).await,
            Task::Kubelet(target) => self.with_logs(target, self.kubelet(target).await).await,
            Task::Revoke => self.revoke().await,
        }
    }

    fn remedy(&self, task: &Task<'a>, _: &anyhow::Error) -> Option<&'static str> {
        match task {
            Task::Revoke => Some(EXPIRE),
            Task::Note => None,
            _ => Some(
                "see `kbundle status` and put that right, or leave the host out with --exclude; the same command resumes",
            ),
        }
    }

    async fn wind_up(&self) -> Result<()> {
        self.revoke().await
    }

    fn left_behind(&self) -> Option<Problem> {
        let cause = "the kubelets' tokens could not be deleted";
        self.made_tokens
            .get()
            .then(|| Problem::new("revoke", cause, EXPIRE))
    }
}

impl Renewal<'_> {
    fn agent(&self, target: &Target) -> &Agent {
        self.session.fleet.agent(target.host.index)
    }

    async fn certificates(
        &self,
        target: &Target<'_>,
        purpose: CertificateUse,
    ) -> Result<Vec<Certificate>> {
        let host = target.host;
        let vitals = self.agent(target).call(ReadVitals {}).await?;
        let wanted = vitals
            .certificates
            .iter()
            .filter(|it| it.purpose == purpose);
        Ok(wanted
            .map(|it| {
                Certificate::new(
                    &host.name,
                    it,
                    crate::clock::now_ahead_by(host.observed.clock.0),
                )
            })
            .collect())
    }

    async fn renew(&self, target: &Target<'_>, gate: &[ApiEndpoint]) -> Result<()> {
        let (agent, name) = (self.agent(target), &target.host.name);
        let passed = try_join_all(
            gate.iter()
                .map(|&endpoint| self.session.api.await_own(endpoint)),
        );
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
        self.session.access.operator.show(Event::Output {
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
        if lapsed || !target.serves || !target.host.kubelet_runs() {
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

    /// With its version and address given, kubeadm asks neither the API, the internet nor the default route.
    fn config(&self, target: &Target) -> Result<Secret> {
        let host = target.host;
        let (endpoint, version) = host
            .endpoint()
            .zip(host.vitals.api_version.as_ref())
            .context("its API server's manifest is missing or damaged")?;
        let init = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": endpoint.address.ip(), "bindPort": endpoint.address.port()},
            "nodeRegistration": {"name": host.name},
        });
        let mut cluster = self.settings.clone();
        cluster["apiVersion"] = init["apiVersion"].clone();
        cluster["kind"] = "ClusterConfiguration".into();
        cluster["kubernetesVersion"] = version.as_str().into();
        let leaves = host
            .certificates
            .iter()
            .filter(|it| it.purpose == CertificateUse::ControlPlane);
        let present = leaves.filter_map(|it| it.algorithm.as_deref()).next();
        if let (None, Some(algorithm)) = (cluster.get("encryptionAlgorithm"), present) {
            cluster["encryptionAlgorithm"] = algorithm.into();
        }
        Ok(format!("{}---\n{}", text::json(&init), text::json(&cluster)).into())
    }

    /// etcd reads its certificates for each new connection, so it runs on, and no quorum is at stake.
    async fn restart(&self, target: &Target<'_>) -> Result<()> {
        let agent = self.agent(target);
        let endpoint = target.host.endpoint().context("it has no API server")?;
        let kubelet = SocketAddr::new(endpoint.address.ip(), KUBELET_PORT).to_string();
        until(async || {
            let closed = agent
                .call(Probe {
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
        self.session.api.await_own(endpoint).await?;
        agent
            .call(NoteRenewal {
                pending: Some(Pending::Kubelet),
            })
            .await
    }

    async fn kubelet(&self, target: &Target<'_>) -> Result<()> {
        let (agent, api) = (self.agent(target), &self.session.api);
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

        let renewed = || kube::lease_renewal(api, &target.host.name);
        let before = renewed().await?;
        until(async || {
            let client = self
                .certificates(target, CertificateUse::KubeletClient)
                .await?;
            Ok(if client.iter().any(Certificate::has_lapsed) {
                Err("the kubelet has been given no certificate: see `kubectl get csr`".to_owned())
            } else if renewed().await? == before {
                Err("the kubelet has not come back".to_owned())
            } else {
                Ok(())
            })
        })
        .await?;
        if target.host.vitals.restricted {
            agent.call(Restrict { etcd: None }).await?;
        }
        agent.call(NoteRenewal { pending: None }).await
    }

    /// Also those of a run that was killed.
    async fn revoke(&self) -> Result<()> {
        if !self.made_tokens.get() {
            return Ok(());
        }
        let api = &self.session.api;
        for token in kube::tokens(api).await? {
            if token.description() == JOIN_TOKEN {
                api.delete(&format!("{SYSTEM_SECRETS}/{}", token.metadata.name))
                    .await?;
            }
        }
        Ok(())
    }

    async fn with_logs(&self, target: &Target<'_>, result: Result<()>) -> Result<()> {
        let error = match result {
            Err(error) if !error.is::<Disconnected>() => error,
            result => return result,
        };
        let agent = self.agent(target);
        let (kubelet, pods) = (
            agent.journal("kubelet.service").await,
            agent.pod_logs(&["etcd-", "kube-"]).await,
        );
        let logs = format!("{kubelet}\n{pods}");
        Err(anyhow!(
            "{error:#}\nthe last lines of the kubelet and of failed pods:\n{logs}"
        ))
    }
}
