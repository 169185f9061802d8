//! The Kubernetes API: any kind of object, with selectors and merge patches.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{
    World, certificates, kubectl,
    store::{SYSTEM, Store, name, text, time},
};

/// Seconds after the epoch. The engine reads the real clock, by which a lease that is held must be fresh.
const FAR_AHEAD: u64 = 1 << 33;

struct Request<'a> {
    plural: &'a str,
    namespace: &'a str,
    name: Option<&'a str>,
    subresource: Option<&'a str>,
    query: Vec<(&'a str, String)>,
}

impl<'a> Request<'a> {
    fn parse(url: &'a str) -> Self {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let parts =
            Vec::from_iter(
                path.split('/')
                    .skip(if path.starts_with("/apis/") { 4 } else { 3 }),
            );
        let (namespace, rest) = match &parts[..] {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        let decoded = |(key, value)| {
            (
                key,
                percent_encoding::percent_decode_str(value)
                    .decode_utf8_lossy()
                    .into_owned(),
            )
        };
        Self {
            plural: rest[0],
            namespace,
            name: rest.get(1).copied(),
            subresource: rest.get(2).copied(),
            query: query
                .split('&')
                .filter_map(|pair| pair.split_once('='))
                .map(decoded)
                .collect(),
        }
    }

    fn selects(&self, object: &Value) -> bool {
        let holds = |(key, term): &(&str, String)| {
            let Some((field, wanted)) = term.split_once('=') else {
                return !object["metadata"]["labels"][term].is_null();
            };
            let (is_negated, field) = (field.ends_with('!'), field.trim_end_matches('!'));
            let found = match *key {
                "labelSelector" => &object["metadata"]["labels"][field],
                _ => field.split('.').fold(object, |value, key| &value[key]),
            };
            (found == wanted) != is_negated
        };
        let mut terms = self
            .query
            .iter()
            .filter(|(key, _)| key.ends_with("Selector"));
        (self.namespace.is_empty() || object["metadata"]["namespace"] == self.namespace)
            && terms.all(holds)
    }
}

fn refusal(status: u16, message: &str) -> (u16, Value) {
    (status, json!({"message": message}))
}

/// The message of the admission policy that refuses it. Only the two kinds of rule that kbundle writes for new objects are known.
pub fn admission<'a>(store: &'a Store, plural: &str, new_name: &str) -> Option<&'a str> {
    let bindings = store.all("validatingadmissionpolicybindings");
    let policies =
        bindings.filter_map(|binding| store.get("validatingadmissionpolicies", "", name(binding)));
    let refusing = policies.map(|policy| &policy["spec"]).find(|spec| {
        let allowed = text(&spec["validations"][0]["expression"]);
        spec["matchConstraints"]["resourceRules"][0]["resources"][0] == plural
            && (allowed == "false" || allowed == format!("object.metadata.name != \"{new_name}\""))
    });
    refusing.map(|spec| text(&spec["validations"][0]["message"]))
}

fn as_stored(mut object: Value) -> Value {
    if let Some(Value::Object(plain)) = object
        .as_object_mut()
        .and_then(|it| it.remove("stringData"))
    {
        for (key, value) in plain {
            object["data"][key] = BASE64_STANDARD.encode(text(&value)).into();
        }
    }
    object
}

impl World {
    /// A watch ends at once, and takes any change for one of its objects.
    pub(crate) fn has_changed_since(&self, watch: kbundle_protocol::Watch) -> crate::Result<bool> {
        let server = self.host_at(watch.address.ip());
        let cluster = server.and_then(|it| self.served_by(it));
        let store = &self.clusters[cluster.ok_or("the API server does not answer")?].store;
        let unchanged = ("resourceVersion", store.revision().to_string());
        Ok(!Request::parse(&watch.path).query.contains(&unchanged))
    }

    pub(crate) fn ask_api(
        &mut self,
        cluster: usize,
        method: &str,
        url: &str,
        body: Value,
        seconds: u64,
    ) -> (u16, Value) {
        if url == "/readyz" {
            return (200, json!("ok"));
        }
        if let Some(found) = kubectl::discovery(url) {
            return (200, found);
        }
        let request @ Request {
            plural, namespace, ..
        } = &Request::parse(url);
        if let ("leases", Some(name)) = (*plural, request.name) {
            let holder = match *namespace {
                SYSTEM => self.leader(cluster, name),
                _ => (0..self.hosts.len())
                    .find(|&host| {
                        self.hosts[host].name == name && self.cluster_of(host) == Some(cluster)
                    })
                    .map(|host| &self.hosts[host]),
            };
            let spec = json!({"holderIdentity": holder.map(|it| format!("{}_{}-{:?}", it.name, it.pod(name).map_or(0, |pod| pod.flags.len()), it.restarts.get(name))), "renewTime": time(holder.map_or(0, |_| FAR_AHEAD + seconds / 10))});
            return (200, json!({"spec": spec}));
        }
        let store = &mut self.clusters[cluster].store;
        let not_found = || refusal(404, "not found");
        let found = |object: Option<Value>| object.map_or_else(not_found, |object| (200, object));
        match (method, request.name, request.subresource) {
            ("GET", None, _) => {
                let option = |name| {
                    request
                        .query
                        .iter()
                        .find(|it| it.0 == name)
                        .map(|it| &*it.1)
                };
                let number = |name| option(name).and_then(|it| it.parse::<usize>().ok());
                let (start, limit) = (
                    number("continue").unwrap_or(0),
                    number("limit").unwrap_or(1 << 30),
                );
                let stored = Vec::from_iter(store.all(plural).filter(|it| request.selects(it)));
                let node = option("fieldSelector").and_then(|it| it.strip_prefix("spec.nodeName="));
                let mut workload = self.fleet.pods(node);
                if *plural != "pods"
                    || workload.is_empty()
                    || !request.selects(&self.fleet.pod(workload.start))
                {
                    workload = 0..0;
                }
                let count = stored.len() + workload.len();
                let item = |at: usize| match stored.get(at) {
                    Some(&object) => object.clone(),
                    None => self.fleet.pod(workload.start + at - stored.len()),
                };
                let next = (start + limit < count).then(|| (start + limit).to_string());
                let items = Vec::from_iter((start..count).take(limit).map(item));
                let version = store.revision().to_string();
                (
                    200,
                    json!({"metadata": {"continue": next, "resourceVersion": version}, "items": items}),
                )
            }
            ("GET", Some(node), Some("proxy")) => (
                200,
                json!({"items": Vec::from_iter(store.all("pods").filter(|pod| pod["spec"]["nodeName"] == node))}),
            ),
            ("GET", Some(name), None) => found(store.get(plural, namespace, name).cloned()),
            ("DELETE", None, _) => {
                store.retain(plural, |object| !request.selects(object));
                (200, json!({}))
            }
            ("DELETE", Some(name), None) | ("POST", Some(name), Some("eviction")) => {
                found(store.delete(plural, namespace, name))
            }
            ("POST", None, _) => {
                let name = name(&body).to_owned();
                if let Some(message) = admission(store, plural, &name) {
                    refusal(422, message)
                } else if request.query.iter().any(|(key, _)| *key == "dryRun") {
                    (201, body)
                } else if store.get(plural, namespace, &name).is_some() {
                    refusal(409, "it exists")
                } else {
                    (
                        201,
                        store.put(plural, namespace, &name, as_stored(body)).clone(),
                    )
                }
            }
            ("PATCH", Some(name), Some("approval")) => {
                let status = json!({"certificate": BASE64_STANDARD.encode(certificates::signed())});
                (
                    200,
                    store
                        .put(plural, namespace, name, json!({"status": status}))
                        .clone(),
                )
            }
            ("PATCH", Some(name), None) => {
                let expected = &body["metadata"]["resourceVersion"];
                match store.get(plural, namespace, name) {
                    None => not_found(),
                    Some(live)
                        if expected.is_string()
                            && *expected != live["metadata"]["resourceVersion"] =>
                    {
                        refusal(409, "it has changed")
                    }
                    Some(_) => (
                        200,
                        store.put(plural, namespace, name, as_stored(body)).clone(),
                    ),
                }
            }
            _ => panic!("the simulated API has no {method} {url}"),
        }
    }
}
