//! Whether a node has the resources and host ports that a pod asks for.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::objects::{KubeNode, amount, has_ended, items, text};

/// What a node has left.
#[derive(Clone)]
pub struct Room {
    free: BTreeMap<String, f64>,
    ports_in_use: BTreeSet<(u64, String)>,
}

impl Room {
    pub fn of(node: &KubeNode, pods: &[Value]) -> Self {
        let allocatable = node.allocatable.iter();
        let mut room = Self {
            free: allocatable
                .filter_map(|(name, text)| Some((name.clone(), amount(text)?)))
                .collect(),
            ports_in_use: BTreeSet::new(),
        };
        pods.iter()
            .filter(|pod| !has_ended(pod))
            .for_each(|pod| room.take(pod));
        room
    }

    pub fn fits(&self, pod: &Value) -> bool {
        // A node lists no resource that it lacks.
        let has = |(name, needed): (&str, f64)| {
            needed == 0.0
                || self
                    .free
                    .get(name)
                    .is_some_and(|&free| needed <= free + 1e-6)
        };
        requests(pod).into_iter().all(has)
            && host_ports(pod).all(|port| !self.ports_in_use.contains(&port))
    }

    pub fn take(&mut self, pod: &Value) {
        for (name, needed) in requests(pod) {
            *self.free.entry(name.to_owned()).or_default() -= needed;
        }
        self.ports_in_use.extend(host_ports(pod));
    }
}

/// Containers and sidecars run together. The other init containers run one at a time.
fn requests<'a>(pod: &'a Value) -> BTreeMap<&'a str, f64> {
    let of = |container: &'a Value| {
        let all = container["resources"]["requests"]
            .as_object()
            .into_iter()
            .flatten();
        all.filter_map(|(name, value)| Some((name.as_str(), amount(text(value))?)))
    };
    let (sidecars, others): (Vec<_>, Vec<_>) = items(&pod["spec"]["initContainers"])
        .iter()
        .partition(|it| it["restartPolicy"] == "Always");
    let mut total = BTreeMap::from([("pods", 1.0)]);
    for (name, needed) in items(&pod["spec"]["containers"])
        .iter()
        .chain(sidecars)
        .flat_map(of)
    {
        *total.entry(name).or_default() += needed;
    }
    for (name, needed) in others.into_iter().flat_map(of) {
        let most = total.entry(name).or_default();
        *most = needed.max(*most);
    }
    total
}

fn host_ports(pod: &Value) -> impl Iterator<Item = (u64, String)> {
    let ports = items(&pod["spec"]["containers"])
        .iter()
        .flat_map(|it| items(&it["ports"]));
    ports.filter_map(|port| {
        Some((
            port["hostPort"].as_u64()?,
            text(&port["protocol"]).to_owned(),
        ))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn requests_and_host_ports_use_a_node_up() {
        let allocatable = json!({"cpu": "2", "memory": "1Gi", "pods": "3"});
        let node = serde_json::from_value(
            json!({"metadata": {"name": "w2"}, "status": {"allocatable": allocatable}}),
        )
        .unwrap();
        let pod = |requests: Value| json!({"spec": {"containers": [{"resources": {"requests": requests}}]}});
        let listening =
            json!({"spec": {"containers": [{"ports": [{"hostPort": 80, "protocol": "TCP"}]}]}});
        let mut room = Room::of(&node, &[pod(json!({"cpu": "1500m", "memory": "600M"}))]);
        assert!(
            room.fits(&pod(json!({"cpu": "500m", "memory": "400Mi"}))) && room.fits(&listening)
        );
        for lacking in [
            json!({"cpu": "501m"}),
            json!({"memory": "500Mi"}),
            json!({"gpu": "1"}),
        ] {
            assert!(!room.fits(&pod(lacking)));
        }
        room.take(&listening);
        assert!(!room.fits(&listening) && room.fits(&pod(json!({}))));
        room.take(&pod(json!({})));
        assert!(!room.fits(&pod(json!({}))));
    }
}
