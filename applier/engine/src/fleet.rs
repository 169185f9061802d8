//! Connects to the hosts that a run needs, locks them, and gathers their facts.

use std::{
    cell::OnceCell,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use futures_util::future::join_all;
use kbundle_manifests::{
    Check,
    inventory::{Host, Inventory, Role},
};
use kbundle_planner::{
    Problem,
    model::{HostId, ObservedHost, facts_request::facts_request, identity},
    text,
};
use kbundle_protocol::{AcquireLock, MAINTAINER, ReadBoot, ReadClock, Secret};

use crate::{
    clock,
    operator::{Error, Event, Operator},
    selection::Selection,
    transport::{self, Agent, Connection, Denial, Passwords, Refusal, Transport},
};

/// How a run reaches hosts, and which.
pub struct Access<'a> {
    pub inventory: &'a Inventory,
    pub selection: Selection,
    pub transport: &'a dyn Transport,
    pub passwords: &'a Passwords,
    pub operator: Operator,
}

pub struct Fleet<'a> {
    pub hosts: Vec<ObservedHost>,
    /// In the order of `hosts`.
    connections: Vec<HostConnection>,

    pub absent: Vec<Absent<'a>>,
    /// Hosts that answered and turned kbundle away, or are not what the inventory says.
    pub blockers: Vec<Problem>,
    /// Some of the blockers say that the inventory does not describe these hosts.
    pub is_misdescribed: bool,
    passwords: &'a Passwords,
}

/// A run reboots a host at most once.
struct HostConnection {
    first: Connection,
    after_reboot: OnceCell<Connection>,
}

/// A host that was wanted and gave no facts.
pub struct Absent<'a> {
    pub host: &'a Host,
    pub selected: bool,
    /// `None` if it is among the blockers.
    pub unreachable: Option<Problem>,
    /// It answered, and is another host than the inventory names.
    pub is_stranger: bool,
}

impl<'a> Fleet<'a> {
    /// Connects to the hosts and gathers their facts.
    /// With `lock`, no other run can change the managed hosts until this one ends.
    pub async fn connect(access: &Access<'a>, lock: bool) -> Result<Self, Error> {
        let Access {
            inventory,
            selection,
            operator,
            ..
        } = access;
        let by_hostname = selection.needs_hostnames(inventory);
        let wanted = |host: &&Host| {
            let maybe_selected =
                selection.includes(host, None) || (by_hostname && host.name.is_none());
            !selection.excludes(host, None)
                && (host.role == Role::ControlPlane || (maybe_selected && host.managed))
        };
        if inventory.hosts.iter().all(|host| host.name.is_some()) {
            selection.check(
                &inventory
                    .hosts
                    .iter()
                    .map(|host| (host, None))
                    .collect::<Vec<_>>(),
            )?;
        }
        let wanted: Vec<_> = inventory.hosts.iter().filter(wanted).collect();
        operator.show(Event::Note(&format!(
            "Connecting to {}",
            text::count(wanted.len(), "host")
        )));
        let results = dial(access.transport, &wanted, operator).await;

        // The same on every host, so that one which is listed twice is told from another run's.
        let holder = lock.then(lock_holder);
        let observe = async |(&host, result): (&&'a Host, Result<Connection, Denial>)| {
            let connection = result?;
            let observed = observe(host, &connection, access, holder.as_deref()).await?;
            Ok((observed, connection))
        };
        let results = join_all(wanted.iter().zip(results).map(observe)).await;
        let reported = |host: &Host| {
            let found = wanted
                .iter()
                .zip(&results)
                .find(|(wanted, _)| std::ptr::eq(**wanted, host));
            found.and_then(|(_, result)| result.as_ref().ok()?.0.node_name(inventory))
        };
        let names: Vec<_> = inventory.hosts.iter().map(reported).collect();
        let names = names
            .iter()
            .map(|name| name.as_ref().map(|name| name.as_str()));
        selection.check(&inventory.hosts.iter().zip(names).collect::<Vec<_>>())?;

        let mut fleet = Self {
            hosts: Vec::new(),
            connections: Vec::new(),
            absent: Vec::new(),
            blockers: Vec::new(),
            is_misdescribed: false,
            passwords: access.passwords,
        };
        let mut unknown_keys = Vec::new();
        let answered = Vec::from_iter(results.iter().flatten().map(|(observed, _)| observed));
        let mut strangers = identity::strangers(&answered, inventory).into_iter();
        for (host, result) in wanted.into_iter().zip(results) {
            let stranger = result
                .as_ref()
                .ok()
                .and_then(|_| strangers.next())
                .flatten();
            let denial = match result {
                Ok((observed, _)) if !observed.selected && host.role == Role::Worker => continue,
                // No command can touch a host that is not in the fleet.
                Ok((observed, _)) if stranger.is_some() => {
                    fleet.misdescribe(stranger);
                    fleet.absent.push(Absent {
                        host,
                        selected: observed.selected,
                        unreachable: None,
                        is_stranger: true,
                    });
                    continue;
                }
                Ok((mut observed, connection)) => {
                    observed.id = HostId(fleet.hosts.len());
                    if observed.selected {
                        fleet.misdescribe(identity::moved_directories(&observed));
                    }
                    fleet.hosts.push(observed);
                    fleet.connections.push(HostConnection {
                        first: connection,
                        after_reboot: OnceCell::new(),
                    });
                    continue;
                }
                Err(denial) => denial,
            };
            let selected = selection.includes(host, None) && host.managed;
            let mut unreachable = None;
            match denial {
                Denial::Unreachable(cause) => {
                    let remedy = format!(
                        "bring the host up and run this again, or leave it out with --exclude {}",
                        host.label()
                    );
                    unreachable =
                        Some(Problem::new(Check::Connect, cause, remedy).on(host.label()));
                }
                Denial::UnknownKey(key) => unknown_keys.push(key),
                Denial::Refused(Refusal { cause, remedy }) => fleet
                    .blockers
                    .push(Problem::new(Check::Access, cause, remedy).on(host.label())),
            }
            fleet.absent.push(Absent {
                host,
                selected,
                unreachable,
                is_stranger: false,
            });
        }
        if !unknown_keys.is_empty() {
            let cause = format!(
                "these hosts' keys are not known:{}",
                transport::describe_keys(&unknown_keys)
            );
            let remedy = "check the fingerprints, then run this on a terminal or with --accept-new-host-keys";
            fleet
                .blockers
                .push(Problem::new(Check::HostKey, cause, remedy));
        }
        Ok(fleet)
    }

    fn misdescribe(&mut self, problems: impl IntoIterator<Item = Problem>) {
        for problem in problems {
            self.is_misdescribed = true;
            self.blockers.push(problem);
        }
    }

    pub fn agent(&self, host: HostId) -> &Agent {
        let line = &self.connections[host.0];
        &line.after_reboot.get().unwrap_or(&line.first).agent
    }

    /// Connects to a host and locks it, if it has left the boot `former`. Otherwise it says what is amiss.
    pub async fn reconnect(
        &self,
        access: &Access<'_>,
        host: HostId,
        former: &str,
    ) -> Result<(), String> {
        let cause = |denial| match denial {
            Denial::Unreachable(cause) | Denial::Refused(Refusal { cause, .. }) => cause,
            Denial::UnknownKey(_) => "its host key is not known".to_owned(),
        };
        let failed = |error: anyhow::Error| format!("{error:#}");
        let connection = access
            .transport
            .connect(&self.hosts[host].config)
            .await
            .map_err(cause)?;
        if connection.agent.call(ReadBoot {}).await.map_err(failed)? == former {
            connection.close().await;
            return Err("it has not gone down".to_owned());
        }
        acquire_lock(&connection.agent, &lock_holder())
            .await
            .map_err(failed)?
            .map_err(cause)?;
        self.connections[host.0]
            .after_reboot
            .get_or_init(|| connection);
        Ok(())
    }

    pub async fn registry_password(&self, inventory: &Inventory) -> Result<Option<Secret>, Error> {
        let Some((_, source)) = inventory
            .registry
            .as_ref()
            .and_then(|registry| registry.login.as_ref())
        else {
            return Ok(None);
        };
        let password = self
            .passwords
            .get(
                "registry password",
                Some(source),
                "set `password` under [registry]",
            )
            .await;
        password.map(Some).map_err(|Refusal { cause, remedy }| {
            Problem::new(Check::Registry, cause, remedy).into()
        })
    }

    pub async fn typed_secret(&self, what: &str, remedy: &str) -> Result<Secret, Problem> {
        let typed = self.passwords.get(what, None, remedy).await;
        typed.map_err(|Refusal { cause, remedy }| Problem::new(Check::Addon, cause, remedy))
    }

    /// The selected hosts that did not answer.
    pub fn unreachable(&self) -> Vec<Problem> {
        self.absent
            .iter()
            .filter(|absent| absent.selected)
            .filter_map(|absent| absent.unreachable.clone())
            .collect()
    }

    pub async fn close(self) {
        let latest =
            |line: HostConnection| line.after_reboot.into_inner().unwrap_or(line.first).close();
        join_all(self.connections.into_iter().map(latest)).await;
    }
}

/// Asks once about all unknown keys. It asks again only when a jump host hid more behind its own.
async fn dial(
    transport: &dyn Transport,
    hosts: &[&Host],
    operator: &Operator,
) -> Vec<Result<Connection, Denial>> {
    let mut results = join_all(hosts.iter().map(|host| transport.connect(host))).await;
    loop {
        let unknown = |result: &Result<_, _>| match result {
            Err(Denial::UnknownKey(key)) => Some(key.clone()),
            _ => None,
        };
        let keys: Vec<_> = results.iter().filter_map(unknown).collect();
        let question = format!(
            "These hosts' keys are not known yet:{}\nTrust them?",
            transport::describe_keys(&keys)
        );
        if keys.is_empty() || operator.confirm(question).await != Some(true) {
            return results;
        }
        transport.approve(keys);
        let again = async |(host, result)| {
            if unknown(&result).is_some() {
                transport.connect(host).await
            } else {
                result
            }
        };
        results = join_all(hosts.iter().copied().zip(results).map(again)).await;
    }
}

async fn observe(
    host: &Host,
    connection: &Connection,
    access: &Access<'_>,
    lock_holder: Option<&str>,
) -> Result<ObservedHost, Denial> {
    let agent = &connection.agent;
    let failed = |error: anyhow::Error| match error.is::<transport::Disconnected>() {
        true => Denial::Unreachable(error.to_string()),
        false => Denial::refused(format!("{error:#}"), "put that right on the host"),
    };
    if let Some(holder) = lock_holder.filter(|_| host.managed) {
        acquire_lock(agent, holder).await.map_err(failed)??;
    }
    let facts = agent
        .call(facts_request(host, access.inventory))
        .await
        .map_err(failed)?;
    let clock = clock(agent).await.map_err(failed)?;
    let Connection {
        platform, arrival, ..
    } = *connection;
    let mut observed = ObservedHost {
        id: HostId::default(),
        config: host.clone(),
        selected: false,
        platform,
        arrival,
        facts,
        clock,
    };
    let name = observed.node_name(access.inventory);
    observed.selected = host.managed
        && access
            .selection
            .includes(host, name.as_ref().map(|name| name.as_str()));
    Ok(observed)
}

/// How this run calls itself in a host's lock.
fn lock_holder() -> String {
    let (user, now) = (clock::whoami(), text::timestamp(SystemTime::now()));
    format!("{user} (process {}), since {now}", std::process::id())
}

async fn acquire_lock(agent: &Agent, holder: &str) -> Result<Result<(), Denial>> {
    let mut other = None;
    // The agent of a run that has just been killed takes a moment to notice, and the host's own service gets five minutes.
    for round in 0..1500 {
        other = agent
            .call(AcquireLock {
                holder: holder.to_owned(),
            })
            .await?;
        if other.is_none() {
            return Ok(Ok(()));
        } else if round >= 9 && other.as_deref() != Some(MAINTAINER) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let (cause, remedy) = match other.unwrap_or_default() {
        other if other == holder => (
            "two entries of the inventory lead to this host".to_owned(),
            "list it once",
        ),
        other => (
            format!("another run holds it: {other}"),
            "wait for that run to end; one that lost its connection lets go within a minute",
        ),
    };
    Ok(Err(Denial::refused(cause, remedy)))
}

async fn clock(agent: &Agent) -> Result<(f64, f64)> {
    let seconds = |time: SystemTime| {
        time.duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs_f64()
    };
    let before = seconds(SystemTime::now());
    let theirs = seconds(agent.call(ReadClock {}).await?);
    Ok((theirs - seconds(SystemTime::now()), theirs - before))
}
