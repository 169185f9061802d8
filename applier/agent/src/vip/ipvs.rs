//! The VIP as an IPVS virtual server. The keeper never reads or changes others, such as kube-proxy's.

use std::{fs, io, net::SocketAddr};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{DefaultNla, ParseableParametrized};
use netlink_packet_generic::{
    GenlHeader, GenlMessage,
    constants::{GENL_HDRLEN, GENL_ID_CTRL},
    ctrl::{GenlCtrl, GenlCtrlCmd, nlas::GenlCtrlAttrs},
};
use netlink_sys::protocols::NETLINK_GENERIC;
use rustix::io::Errno;

use super::{
    health::{Backend, BackendState},
    ipvs_messages::{self, Command, Destination},
    kernel,
};
use crate::net::netlink::{Netlink, encode};

/// Switches under `net.ipv4.vs`, which serve both families.
const SETTINGS: [&str; 3] = [
    // Forgets a removed backend's connections.
    "expire_nodest_conn",
    // Sends their next packet to a live backend, which resets them. The VIP is no local address, so nothing else would.
    "sloppy_tcp",
    // Lets a stateful firewall on this host know the replies.
    "conntrack",
];

pub struct Ipvs {
    netlink: Netlink,
    family_id: u16,
}

impl Ipvs {
    /// `None` when the kernel does not offer IPVS.
    pub fn open() -> Result<Option<Self>> {
        let netlink = Netlink::open(NETLINK_GENERIC).context("cannot open a netlink socket")?;
        let question = GenlMessage::from_payload(GenlCtrl {
            cmd: GenlCtrlCmd::GetFamily,
            nlas: vec![GenlCtrlAttrs::FamilyName("IPVS".to_owned())],
        });
        let replies = match netlink.request(GENL_ID_CTRL, 0, &encode(&question)) {
            Err(error) if is(&error, Errno::NOENT) => return Ok(None),
            replies => replies.context("cannot ask the kernel for IPVS")?,
        };
        for reply in replies {
            let reply = GenlMessage::<GenlCtrl>::parse_with_param(reply.as_slice(), GENL_ID_CTRL)
                .context("cannot read the kernel's description of IPVS")?;
            for attribute in reply.payload.nlas {
                if let GenlCtrlAttrs::FamilyId(family_id) = attribute {
                    return Ok(Some(Self { netlink, family_id }));
                }
            }
        }
        bail!("the kernel describes IPVS without a netlink family number")
    }

    /// Says whether the kernel had to change.
    pub fn program(&self, vip: SocketAddr, scheduler: &str, backends: &[Backend]) -> Result<bool> {
        let service = ipvs_messages::service(vip, scheduler);
        let service_changed = self.keep_service(&service, scheduler)?;
        let changes = changes(&self.destinations(&service)?, backends);
        let settings_changed = keep_settings();
        for (command, destination) in &changes {
            self.request(*command, &[service.clone(), destination.attribute()])
                .with_context(|| format!("cannot change the backend {}", destination.server))?;
        }
        Ok(settings_changed? || service_changed || !changes.is_empty())
    }

    /// The backends that get new connections. The kernel lists none for a VIP that it lacks.
    pub fn serving(&self, vip: SocketAddr) -> Vec<SocketAddr> {
        let destinations = self
            .destinations(&ipvs_messages::service(vip, ""))
            .unwrap_or_default();
        destinations
            .into_iter()
            .filter(|it| it.weight > 0)
            .map(|it| it.server)
            .collect()
    }

    pub fn remove(&self, vip: SocketAddr) -> Result<()> {
        match self.request(Command::DeleteService, &[ipvs_messages::service(vip, "")]) {
            Err(error) if !is(&error, Errno::SRCH) => {
                Err(error).with_context(|| format!("cannot remove {vip} from IPVS"))
            }
            _ => Ok(()),
        }
    }

    fn keep_service(&self, service: &DefaultNla, scheduler: &str) -> Result<bool> {
        let service = std::slice::from_ref(service);
        let command = match self.request(Command::GetService, service) {
            Ok(replies) => {
                let reply = replies.first().context("IPVS gives no reply")?;
                if ipvs_messages::scheduler(attributes(reply))? == scheduler {
                    return Ok(false);
                }
                Command::SetService
            }
            Err(error) if is(&error, Errno::SRCH) => Command::NewService,
            Err(error) => {
                return Err(error).context(
                    "cannot read the virtual server, which needs root or a privileged pod",
                );
            }
        };
        match self.request(command, service) {
            Ok(_) => Ok(true),
            Err(error) if is(&error, Errno::NOENT) => {
                bail!(
                    "the kernel lacks the {scheduler} scheduler; load the ip_vs_{scheduler} module"
                )
            }
            Err(error) => Err(error).context("cannot create the virtual server"),
        }
    }

    fn destinations(&self, service: &DefaultNla) -> Result<Vec<Destination>> {
        let question = payload(Command::GetDestination, std::slice::from_ref(service));
        let replies = self
            .netlink
            .dump(self.family_id, &question)
            .context("cannot list the backends")?;
        replies
            .iter()
            .map(|reply| Destination::parse(attributes(reply)))
            .collect()
    }

    fn request(&self, command: Command, attributes: &[DefaultNla]) -> io::Result<Vec<Vec<u8>>> {
        self.netlink
            .request(self.family_id, 0, &payload(command, attributes))
    }
}

/// Removes the IPVS services of a node that is taken apart.
pub fn remove_virtual_servers(is_unwanted: impl Fn(SocketAddr) -> bool) -> Result<()> {
    // Asking for IPVS would load it.
    if !kernel::ipvs_is_loaded() {
        return Ok(());
    }
    let Some(ipvs) = Ipvs::open()? else {
        return Ok(());
    };
    let services = ipvs
        .netlink
        .dump(ipvs.family_id, &payload(Command::GetService, &[]));
    for reply in services.context("cannot list IPVS's virtual servers")? {
        if let Some((address, service)) = ipvs_messages::listed_service(attributes(&reply))
            && is_unwanted(address)
        {
            ipvs.request(Command::DeleteService, &[service])
                .with_context(|| format!("cannot remove {address} from IPVS"))?;
        }
    }
    Ok(())
}

/// Ordered so that backends enter service before others leave it.
fn changes(present: &[Destination], backends: &[Backend]) -> Vec<(Command, Destination)> {
    let mut wanted: Vec<_> = backends
        .iter()
        .filter(|backend| backend.standing != BackendState::Dropped)
        .map(|backend| {
            Destination::new(
                backend.server,
                (backend.standing == BackendState::Serving).into(),
            )
        })
        .collect();
    wanted.sort_by_key(|destination| destination.weight == 0);
    let lists = |list: &[Destination], server| list.iter().any(|listed| listed.server == server);
    let updates = wanted
        .iter()
        .filter(|destination| !present.contains(destination))
        .map(|&destination| {
            let command = if lists(present, destination.server) {
                Command::SetDestination
            } else {
                Command::NewDestination
            };
            (command, destination)
        });
    let removals = present
        .iter()
        .filter(|destination| !lists(&wanted, destination.server));
    updates
        .chain(removals.map(|&destination| (Command::DeleteDestination, destination)))
        .collect()
}

fn keep_settings() -> Result<bool> {
    let mut changed = false;
    for name in SETTINGS {
        let path = format!("/proc/sys/net/ipv4/vs/{name}");
        match fs::read_to_string(&path) {
            Ok(value) if value.trim() == "1" => {}
            // The kernel was built without that feature.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            value => {
                value.and_then(|_| fs::write(&path, "1")).with_context(|| {
                    format!("cannot set net.ipv4.vs.{name}=1; set it on the host, or run the keeper privileged")
                })?;
                changed = true;
            }
        }
    }
    Ok(changed)
}

fn payload(command: Command, attributes: &[DefaultNla]) -> Vec<u8> {
    [
        encode(&GenlHeader {
            cmd: command as u8,
            version: 1,
        }),
        encode(&attributes),
    ]
    .concat()
}

fn attributes(reply: &[u8]) -> &[u8] {
    reply.get(GENL_HDRLEN..).unwrap_or_default()
}

fn is(error: &io::Error, errno: Errno) -> bool {
    Errno::from_io_error(error) == Some(errno)
}
