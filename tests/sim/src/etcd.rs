//! etcd's membership and quorum, and its HTTP gateway.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::{
    Result, World,
    cluster::{Etcd, Member},
    host::EtcdData,
    store::Store,
};

impl World {
    /// Gives the host the data of a new etcd, of which it is the only member.
    pub(crate) fn found_etcd(&mut self, host: usize, store: Store) {
        self.clusters.push(Etcd {
            store,
            ..Etcd::default()
        });
        self.enrol(host, self.clusters.len() - 1);
    }

    pub(crate) fn enrol(&mut self, host: usize, cluster: usize) {
        let (id, host) = (self.unique(), &mut self.hosts[host]);
        self.clusters[cluster].members.push(Member {
            id,
            name: host.name.clone(),
            ip: host.ip,
        });
        host.etcd = Some(EtcdData {
            cluster,
            member: id,
        });
    }

    pub(crate) fn running_members(&self, cluster: usize) -> impl Iterator<Item = &Member> {
        self.clusters[cluster].members.iter().filter(move |member| {
            let data = Some(EtcdData {
                cluster,
                member: member.id,
            });
            self.hosts
                .iter()
                .any(|host| host.etcd == data && host.ip == member.ip && host.runs("etcd"))
        })
    }

    pub(crate) fn has_quorum(&self, cluster: usize) -> bool {
        self.running_members(cluster).count() > self.clusters[cluster].members.len() / 2
    }

    /// The cluster whose data this host's own etcd serves now.
    pub(crate) fn served_by_etcd(&self, host: usize) -> Option<usize> {
        let EtcdData { cluster, member } = self.hosts[host].etcd?;
        (self.running_members(cluster).any(|it| it.id == member) && self.has_quorum(cluster))
            .then_some(cluster)
    }

    pub(crate) fn ask_etcd(
        &mut self,
        ip: IpAddr,
        path: &str,
        body: &Value,
    ) -> Result<(u16, Value)> {
        let cluster = self
            .host_at(ip)
            .and_then(|host| self.served_by_etcd(host))
            .ok_or("etcd does not answer")?;
        let running = Vec::from_iter(self.running_members(cluster).map(|it| it.id));
        if path == "/v3/kv/range" {
            return Ok((200, self.stored_secrets(cluster)));
        }
        let Etcd {
            members, is_full, ..
        } = &mut self.clusters[cluster];
        let describe = |it: &Member| json!({"ID": it.id.to_string(), "name": it.name, "peerURLs": [format!("https://{}:2380", it.ip)]});
        let reply = match path.split('?').next().unwrap_or_default() {
            "/health" => json!({"health": "true"}),
            "/v3/cluster/member/list" => {
                json!({"members": Vec::from_iter(members.iter().map(describe))})
            }
            // The real one refuses a removal that costs quorum. This one leaves that to kbundle, so that it is tested.
            "/v3/cluster/member/remove" => {
                members.retain(|it| body["ID"] != *it.id.to_string());
                json!({})
            }
            "/v3/cluster/member/update" => {
                let peer = body["peerURLs"][0].as_str().and_then(|it| {
                    it.strip_prefix("https://")?
                        .parse::<std::net::SocketAddr>()
                        .ok()
                });
                members
                    .iter_mut()
                    .filter(|it| body["ID"] == *it.id.to_string())
                    .for_each(|it| it.ip = peer.unwrap().ip());
                json!({})
            }
            "/v3/maintenance/status" => {
                json!({"leader": running[0].to_string(), "dbSize": "4000000", "errors": is_full.then_some(["alarm:NOSPACE"])})
            }
            "/v3/maintenance/alarm" => {
                *is_full &= body["action"] != "DEACTIVATE";
                json!({"alarms": is_full.then(|| [json!({"memberID": running[0].to_string(), "alarm": "NOSPACE"})])})
            }
            "/v3/maintenance/transfer-leadership" => json!({}),
            other => panic!("the simulated etcd has no {other}"),
        };
        Ok((200, reply))
    }
}
