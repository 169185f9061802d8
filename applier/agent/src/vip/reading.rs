//! Reads back from the kernel where the VIP leads, whichever keeper programmed it.

use std::{collections::BTreeMap, net::SocketAddr, path::Path};

use anyhow::Result;

use super::{ipvs::Ipvs, kernel, nftables};
use crate::{host::files, net::tool::Tool, trees::tree};

const UNIT: &str = "/etc/systemd/system/kbundle-vip.service";

/// Whether each API server gets connections. `None` on a host without a VIP.
pub fn backends() -> Result<Option<BTreeMap<SocketAddr, bool>>> {
    let unit = files::read_if_present(Path::new(UNIT))?.unwrap_or_default();
    let Some(vip) = addresses(&unit, "--vs=").next() else {
        return Ok(None);
    };
    let mut backends: BTreeMap<_, _> =
        tree(addresses(&unit, "--rs=").map(|server| (server, false)));
    if let Some(nft) = Tool::find("nft") {
        backends.extend(
            nftables::serving(&nft, vip)?
                .into_iter()
                .map(|server| (server, true)),
        );
    }
    if kernel::ipvs_is_loaded()
        && let Some(ipvs) = Ipvs::open()?
    {
        backends.extend(ipvs.serving(vip).into_iter().map(|server| (server, true)));
    }
    Ok(Some(backends))
}

fn addresses(unit: &str, flag: &str) -> impl Iterator<Item = SocketAddr> {
    unit.split_whitespace()
        .filter_map(move |word| word.trim_matches('"').strip_prefix(flag)?.parse().ok())
}
