//! The choice between IPVS and nftables.

use std::{fmt, net::SocketAddr};

use anyhow::{Context, Result, bail, ensure};

use super::{
    flags::{Choice, Flags},
    health::Backend,
    ipvs::Ipvs,
    kernel,
    log::log,
    nftables,
};
use crate::net::tool::Tool;

pub enum Balancer {
    Ipvs { ipvs: Ipvs, scheduler: String },
    Nftables { nft: Tool },
}

impl Balancer {
    pub fn choose(flags: &Flags) -> Result<Self> {
        let ipvs = match flags.balancer {
            Choice::Nftables => None,
            Choice::Auto | Choice::Ipvs => open_or_load_ipvs()?,
        };
        let nft = Tool::find("nft");
        if let Some(ipvs) = ipvs {
            // An earlier keeper's table would take the connections before IPVS sees them.
            if let Some(nft) = nft {
                nftables::remove(&nft, flags.virtual_server)?;
            }
            return Ok(Self::Ipvs {
                ipvs,
                scheduler: flags.scheduler.clone(),
            });
        }
        if flags.balancer == Choice::Ipvs {
            bail!("this kernel has no IPVS; install its ip_vs module, or leave --balancer out");
        }
        ensure!(
            flags.scheduler == "rr",
            "--scheduler {} needs IPVS; use rr, which nftables has too",
            flags.scheduler
        );
        let nft = nft.context(
            "IPVS is not in use and nft is missing; install nftables, or load the ip_vs module",
        )?;
        Ok(Self::Nftables { nft })
    }

    /// Makes the kernel balance `vip` over exactly `backends`, and says whether that took a change.
    pub fn program(&self, vip: SocketAddr, backends: &[Backend]) -> Result<bool> {
        match self {
            Self::Ipvs { ipvs, scheduler } => ipvs.program(vip, scheduler, backends),
            Self::Nftables { nft } => nftables::program(nft, vip, backends),
        }
        .with_context(|| format!("cannot program {vip} in {self}"))
    }
}

/// Removes `vip` from both, whichever an earlier keeper chose.
pub fn remove_all(vip: SocketAddr) -> Result<()> {
    if kernel::ipvs_is_loaded()
        && let Some(ipvs) = Ipvs::open()?
    {
        ipvs.remove(vip)?;
    }
    Tool::find("nft").map_or(Ok(()), |nft| nftables::remove(&nft, vip))
}

fn open_or_load_ipvs() -> Result<Option<Ipvs>> {
    if let Some(ipvs) = Ipvs::open()? {
        return Ok(Some(ipvs));
    }
    // Not every kernel loads the module on being asked for its netlink family.
    if kernel::kernel_has_ipvs()
        && let Some(modprobe) = Tool::find("modprobe")
        && let Err(error) = modprobe.run(&["ip_vs"], "")
    {
        log(format_args!(
            "IPVS is installed but does not load: {error:#}"
        ));
    }
    Ipvs::open()
}

impl fmt::Display for Balancer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Ipvs { .. } => "IPVS",
            Self::Nftables { .. } => "nftables",
        })
    }
}
