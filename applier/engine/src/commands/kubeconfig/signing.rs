//! Makes a key here, and has the cluster sign a certificate for it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kbundle_protocol::Secret;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::json;

use crate::{
    kube::{
        api::Api,
        path::{self, ApiPath},
        watch,
    },
    random::random_hex,
};

/// Enough for another controller manager to take the lead.
const SIGNING_TIME: Duration = Duration::from_secs(90);
const UNSIGNED: &str = "the cluster has not signed the certificate. That takes a controller manager that runs and has the CA's key: \
                        see `kbundle status`. Meanwhile, root on a control plane has a kubeconfig";

/// The key and the certificate, as PEM.
pub async fn certificate(
    api: &Api<'_>,
    user: &str,
    group: Option<&str>,
    life: Option<Duration>,
) -> Result<(Secret, Vec<u8>)> {
    let (key, mut subject) = (KeyPair::generate()?, DistinguishedName::new());
    if let Some(group) = group {
        subject.push(DnType::OrganizationName, group);
    }
    subject.push(DnType::CommonName, user);
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = subject;
    let name = format!("kbundle-{}", random_hex(8));
    let spec = json!({
        "request": BASE64_STANDARD.encode(parameters.serialize_request(&key)?.pem()?),
        "signerName": "kubernetes.io/kube-apiserver-client",
        "expirationSeconds": life.map(|it| it.as_secs().min(i32::MAX as u64)),
        "usages": ["digital signature", "client auth"],
    });
    let requests = path::all::<CertificateSigningRequest>();
    api.put(
        &requests,
        &json!({"metadata": {"name": name}, "spec": spec}),
    )
    .await?;
    // It holds no secret, shows who was given a certificate, and is collected after an hour.
    let certificate = approve(api, requests.named(name)).await?;
    Ok((key.serialize_pem().into(), certificate))
}

async fn approve(api: &Api<'_>, request: ApiPath) -> Result<Vec<u8>> {
    let approval = json!({"status": {"conditions": [{"type": "Approved", "status": "True", "reason": "Kbundle"}]}});
    api.patch(&request.clone().subresource("/approval"), &approval)
        .await?;
    let signed = watch::until(
        api,
        std::slice::from_ref(&request),
        SIGNING_TIME,
        async || {
            let status = api
                .get::<CertificateSigningRequest>(&request)
                .await?
                .status
                .unwrap_or_default();
            if let Some(refusal) = status
                .conditions
                .iter()
                .flatten()
                .find(|it| it.type_ != "Approved")
            {
                bail!(
                    "{}: {}",
                    refusal.type_,
                    refusal.message.as_deref().unwrap_or_default()
                );
            }
            Ok(status
                .certificate
                .map(|it| it.0)
                .ok_or("the request has no answer".to_owned()))
        },
    );
    signed.await.context(UNSIGNED)
}
