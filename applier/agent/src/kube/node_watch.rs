//! Follows the cluster's Nodes, so that this one has routes to those that join while no `apply` reaches it.

use std::{
    collections::BTreeMap,
    io::{BufReader, Read},
    path::Path,
    sync::mpsc::Sender,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use kbundle_protocol::{ADDRESSES, Peer, Peers, paths};
use serde::Deserialize;
use serde_json::Value;

use super::{
    certificates::{KUBELET_KUBECONFIG, kubeconfig},
    http,
};
use crate::state::receipt;

/// The API ends each watch after this long, so one that outlasts [`TIME_LIMIT`] has lost its server.
const WATCH_SECONDS: u64 = 50;
const TIME_LIMIT: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_secs(5);

/// The cluster as the API shows it now.
pub struct Nodes {
    pub own_name: String,
    pub peers: Peers,
}

/// Only these parts are kept, so that a large cluster's list needs little memory.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Value,
    spec: Value,
    status: Status,
    items: Vec<Object>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<Value>,
}

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: String,
    object: Object,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Object {
    fn version(&self) -> String {
        text(&self.metadata["resourceVersion"]).to_owned()
    }

    fn peer(&self) -> Peer {
        let ranges = self.spec["podCIDRs"].as_array().into_iter().flatten();
        let internal = self
            .status
            .addresses
            .iter()
            .filter(|it| it["type"] == "InternalIP");
        Peer::new(
            text(&self.metadata["name"]).to_owned(),
            ranges.filter_map(|it| text(it).parse().ok()).collect(),
            internal
                .filter_map(|it| text(&it["address"]).parse().ok())
                .collect(),
            self.metadata["annotations"][ADDRESSES].as_str(),
        )
    }
}

/// Sends the Nodes whenever they change, and `None` when they can no longer be followed.
pub fn run(news: &Sender<Option<Nodes>>) {
    let mut reported = String::new();
    loop {
        let has_default_network = Path::new(paths::POD_ROUTES).exists();
        if has_default_network
            && Path::new(KUBELET_KUBECONFIG).exists()
            && let Err(error) = follow(news)
        {
            let error = format!("following the Nodes: {error:#}");
            if error != reported {
                eprintln!("{error}");
            }
            reported = error;
            if news.send(None).is_err() {
                return;
            }
        }
        thread::sleep(PAUSE);
    }
}

fn follow(news: &Sender<Option<Nodes>>) -> Result<()> {
    let own_name = receipt::read()?
        .membership
        .context("the host is in no cluster")?
        .node;
    let config = kubeconfig(KUBELET_KUBECONFIG.as_ref())?;
    let (client, server) = (
        http::kubelets_client(TIME_LIMIT)?,
        text(&config["clusters"][0]["cluster"]["server"]),
    );
    let get = |query: &str| -> Result<BufReader<Box<dyn Read>>> {
        let response = client.get(format!("{server}/api/v1/nodes{query}")).call()?;
        ensure!(
            response.status().is_success(),
            "the API answered {}",
            response.status()
        );
        Ok(BufReader::new(Box::new(response.into_body().into_reader())))
    };
    let tell = |peers: &BTreeMap<String, Peer>| {
        // A cluster without this node is not the one whose routes it needs.
        ensure!(
            peers.contains_key(&own_name),
            "the cluster has no Node {own_name}"
        );
        let nodes = Nodes {
            own_name: own_name.clone(),
            peers: Peers::new(peers.values().cloned().collect()),
        };
        news.send(Some(nodes))
            .ok()
            .context("nothing takes the routes")
    };

    let (mut peers, mut token) = (BTreeMap::new(), String::new());
    let mut version = loop {
        // The token is URL-safe base64.
        let page: Object = serde_json::from_reader(get(&format!("?limit=500&continue={token}"))?)?;
        for peer in page.items.iter().map(Object::peer) {
            peers.insert(peer.name.clone(), peer);
        }
        token = text(&page.metadata["continue"]).to_owned();
        if token.is_empty() {
            break page.version();
        }
    };
    tell(&peers)?;
    loop {
        let stream = get(&format!(
            "?watch=true&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={version}"
        ))?;
        for event in serde_json::Deserializer::from_reader(stream).into_iter() {
            let Event { kind, object } = event?;
            let peer = object.peer();
            let has_changed = match &*kind {
                "ADDED" | "MODIFIED" => peers.insert(peer.name.clone(), peer.clone()) != Some(peer),
                "DELETED" => peers.remove(&peer.name).is_some(),
                "BOOKMARK" => false,
                _ => bail!("the API has ended the watch"),
            };
            version = object.version();
            if has_changed {
                tell(&peers)?;
            }
        }
        // A server that is shutting down ends every watch at once.
        thread::sleep(Duration::from_millis(200));
    }
}
