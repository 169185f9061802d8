//! Answering a server's challenge, with the credentials that Docker keeps.

use std::{
    collections::HashMap,
    env,
    fs::File,
    io::{BufReader, ErrorKind},
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use http_auth::ChallengeRef;
use serde::Deserialize;
use ureq::http::Method;

use super::{
    message::{Body, Request, Response},
    url,
};
use crate::progress::Observer;

/// Makes the request for a token.
type Sender<'a> = &'a dyn Fn(&Request) -> Result<Response>;

/// The `Authorization` header that each scope last needed.
#[derive(Default)]
pub struct Authorizations(Mutex<HashMap<String, String>>);

impl Authorizations {
    pub fn known(&self, scope: &str) -> Option<String> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(scope)
            .cloned()
    }

    /// The header that answers a 401, if there can be one.
    pub fn answer(
        &self,
        send: Sender,
        observer: &dyn Observer,
        scope: &str,
        refusal: &Response,
    ) -> Result<Option<String>> {
        let credential = credential_for(url::authority(scope), observer)?;
        let Some(authorization) = authorization(send, scope, refusal, credential)? else {
            return Ok(None);
        };
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.insert(scope.to_owned(), authorization.clone());
        Ok(Some(authorization))
    }
}

/// The header that answers a 401 with this credential, or anonymously.
pub fn authorization(
    send: Sender,
    scope: &str,
    refusal: &Response,
    credential: Option<DockerCredential>,
) -> Result<Option<String>> {
    let headers = refusal.inner.headers().get_all("www-authenticate");
    let challenges: Vec<_> = (headers.iter())
        .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
        .flatten()
        .collect();
    let offered = |scheme| {
        challenges
            .iter()
            .find(|it| it.scheme.eq_ignore_ascii_case(scheme))
    };
    match (offered("bearer"), offered("basic"), &credential) {
        (Some(challenge), ..) => {
            let token = fetch_token(send, scope, challenge, credential);
            token
                .map(Some)
                .with_context(|| format!("logging in to {}", url::authority(scope)))
        }
        (_, Some(_), Some(DockerCredential::UsernamePassword(user, password))) => {
            Ok(Some(basic(user, password)))
        }
        _ => Ok(None),
    }
}

fn basic(user: &str, password: &str) -> String {
    format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("{user}:{password}"))
    )
}

fn fetch_token(
    send: Sender,
    registry: &str,
    challenge: &ChallengeRef,
    credential: Option<DockerCredential>,
) -> Result<String> {
    let parameter = |name: &str| {
        let found = challenge
            .params
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.to_unescaped())
    };
    let realm = parameter("realm").context("it names no token server")?;
    ensure!(
        realm.starts_with("https://") || registry.starts_with("http://"),
        "its token server {} does not use HTTPS",
        url::shown(&realm),
    );
    let (service, scopes) = (parameter("service"), parameter("scope").unwrap_or_default());
    let mut query = Vec::from_iter(service.as_deref().map(|service| ("service", service)));

    let form;
    let request = if let Some(DockerCredential::IdentityToken(token)) = &credential {
        query.extend([
            ("scope", scopes.as_str()),
            ("grant_type", "refresh_token"),
            ("client_id", "kbundle"),
            ("refresh_token", token),
        ]);
        form = url::form(&query);
        let post = Request {
            body: Body::Bytes(form.as_bytes()),
            ..Request::new(Method::POST, realm)
        };
        post.header("content-type", "application/x-www-form-urlencoded")
    } else {
        query.extend(scopes.split_whitespace().map(|scope| ("scope", scope)));
        let get = Request::new(Method::GET, url::with_query(&realm, &query));
        match &credential {
            Some(DockerCredential::UsernamePassword(user, password)) => {
                get.header("authorization", basic(user, password))
            }
            _ => get,
        }
    };

    #[derive(Deserialize)]
    struct Answer {
        token: Option<String>,
        access_token: Option<String>,
    }
    let response = send(&Request {
        scope: None,
        ..request
    })?;
    if matches!(response.status().as_u16(), 401 | 403) {
        let host = url::authority(registry);
        bail!(
            "its token server answered {}; check the name, and run `docker login {host}`",
            response.status()
        );
    }
    // The parser's own message could quote the token.
    let answer = serde_json::from_slice::<Answer>(&response.success()?.bytes(1 << 20)?).ok();
    let token = answer.and_then(|answer| answer.token.or(answer.access_token));
    Ok(format!(
        "Bearer {}",
        token.context("its token server gave no token")?
    ))
}

fn credential_for(host: &str, observer: &dyn Observer) -> Result<Option<DockerCredential>> {
    let directory = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    let Some(directory) = directory.or_else(|| Some(env::home_dir()?.join(".docker"))) else {
        return Ok(None);
    };
    let path = directory.join("config.json");
    let config = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened.with_context(|| format!("can't read {}", path.display()))?,
    };
    let server = match host {
        "registry-1.docker.io" => "https://index.docker.io/v1/",
        _ => host,
    };
    let problem =
        match docker_credential::get_credential_from_reader(BufReader::new(config), server) {
            Ok(credential) => return Ok(Some(credential)),
            Err(CredentialRetrievalError::NoCredentialConfigured) => return Ok(None),
            Err(CredentialRetrievalError::HelperFailure { stdout, .. })
                if stdout.contains("not found") =>
            {
                return Ok(None);
            }
            // What a helper prints may be secret.
            Err(CredentialRetrievalError::HelperFailure { helper, .. }) => {
                format!("{helper} failed")
            }
            Err(other) => other.to_string(),
        };
    // Public images need no credentials, so a broken set-up must not stop them.
    let path = path.display();
    observer.warn(&format!(
        "going on without credentials for {host} from {path}: {problem}"
    ));
    Ok(None)
}
