//! The keeper's loop: probe the backends, then program the kernel.

use std::{
    hash::{BuildHasher, RandomState},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Instant,
};

use anyhow::{Result, bail};

use super::{
    balancer::{self, Balancer},
    flags::Flags,
    health::{Backend, Health},
    log::log,
    probe::{Prober, Report},
};
use crate::net::{
    self, Family,
    generation::Generation,
    routes::{self, Owner, Request},
};

/// Keeps the VIP until the process is killed. Its rules outlive it, so a restart drops no connection.
pub fn run(flags: Flags) -> Result<()> {
    flags.check()?;
    let vip = flags.virtual_server;
    if flags.clean {
        balancer::remove_all(vip)?;
        return routes::remove(Owner::KEEPER, vip.ip().into());
    }

    let balancer = Balancer::choose(&flags)?;
    log(format_args!("keeping {vip} with {balancer}"));
    let servers = in_random_order(&flags.real_servers);
    let prober = Prober::new(&flags);
    let mut keeper = Keeper {
        vip,
        node_ip: flags.ip,
        balancer,
        health: Health::new(&servers),
        programmed: Vec::new(),
        checked: None,
    };
    let first = prober.probe_all(&servers);
    for report in &first {
        keeper.record(report.clone());
    }
    keeper.program()?;
    warn_without_route(vip);
    if flags.run_once {
        return Ok(());
    }
    let reports = prober.watch(&first, flags.interval)?;
    net::notify_ready()?;
    keeper.follow(&reports, &flags)
}

struct Keeper {
    vip: SocketAddr,
    node_ip: Option<IpAddr>,
    balancer: Balancer,
    health: Health,
    programmed: Vec<Backend>,
    /// The ruleset in which nftables was last found right. To look again takes a process.
    checked: Option<Generation>,
}

impl Keeper {
    /// Programs the kernel as soon as a backend's standing changes, and once an interval to repair it.
    fn follow(&mut self, reports: &Receiver<Report>, flags: &Flags) -> Result<()> {
        let mut last_check = Instant::now();
        let mut last_failure = None;
        loop {
            match reports.recv_timeout(flags.interval.saturating_sub(last_check.elapsed())) {
                Ok(report) => self.record(report),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("the health probes have stopped"),
            }
            reports.try_iter().for_each(|report| self.record(report));
            if self.health.backends() == self.programmed && last_check.elapsed() < flags.interval {
                continue;
            }
            last_check = Instant::now();
            let failure = self.program().err().map(|error| format!("{error:#}"));
            if failure != last_failure {
                match &failure {
                    Some(failure) => log(format_args!("{failure}; trying again")),
                    None => log(format_args!("{} is programmed again", self.vip)),
                }
            }
            last_failure = failure;
        }
    }

    fn record(&mut self, report: Report) {
        for change in self.health.record(report) {
            log(format_args!("{change}"));
        }
    }

    fn program(&mut self) -> Result<()> {
        let backends = self.health.backends();
        let ruleset = matches!(self.balancer, Balancer::Nftables { .. })
            .then(Generation::read)
            .flatten();
        let is_as_checked =
            ruleset.is_some() && ruleset == self.checked.take() && backends == self.programmed;
        let changed = !is_as_checked && self.balancer.program(self.vip, &backends)?;
        self.checked = ruleset;
        if changed && backends == self.programmed {
            log(format_args!(
                "repaired the rules of {}, which something else had changed",
                self.vip
            ));
        }
        self.programmed = backends;

        if let Some(node_ip) = self.node_ip {
            let request = Request {
                range: self.vip.ip().into(),
                via: None,
            };
            for repair in routes::repairs(Owner::KEEPER, &[node_ip], &[request])? {
                let difference = repair.difference.clone();
                repair.make()?;
                log(format_args!("{difference}: corrected"));
            }
        }
        Ok(())
    }
}

/// A kubelet holds one connection, so with a fixed order every worker would use the same control plane.
fn in_random_order(servers: &[SocketAddr]) -> Vec<SocketAddr> {
    let random = RandomState::new();
    let mut servers = servers.to_vec();
    servers.sort_unstable_by_key(|server| (random.hash_one(server), *server));
    servers.dedup();
    servers
}

fn warn_without_route(vip: SocketAddr) {
    let any: IpAddr = match Family::of(vip.ip()) {
        Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
        Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
    };
    // Connecting a UDP socket looks the route up and sends nothing.
    if let Err(error) = UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(vip)) {
        log(format_args!(
            "warning: no route to {} yet ({error}); add one, or pass --ip with this node's address",
            vip.ip()
        ));
    }
}
