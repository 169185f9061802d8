//! Bounds what ranges and inheritance make of an inventory, before any of it is made.

use std::{collections::HashMap, fmt::Debug};

use toml::Spanned;

use super::{
    Role,
    host::{Shared, Table},
    ranges,
};
use crate::{
    Error, Source,
    limits::{HOSTS, INHERITED},
};

pub(super) fn check(
    tables: &[Spanned<Table>],
    shared: &Shared,
    source: &Source,
) -> Result<(), Error> {
    let groups = shared.groups.iter();
    let groups = HashMap::<_, _>::from_iter(groups.map(|(name, it)| (&**name, size(it))));
    let of_group = |name: &str| groups.get(name).copied().unwrap_or(0);
    let common = size(&(&shared.ssh, &shared.merge, &shared.defaults))
        + of_group(Role::ControlPlane.as_str()).max(of_group(Role::Worker.as_str()));
    let (mut hosts, mut bytes) = (0, 0);
    for table in tables {
        let own = table.get_ref();
        let addresses = own.address.as_ref();
        let addresses = addresses.and_then(|it| ranges::expand(it.get_ref()).ok());
        let count = addresses.map_or(1, |it| it.len());
        let named = own.groups.iter().flat_map(Spanned::get_ref);
        hosts += count;
        bytes += count * (common + size(own) + named.map(|it| of_group(it)).sum::<usize>());
        let message = if hosts > HOSTS {
            format!(
                "with these, the inventory is over the limit of {HOSTS} hosts; check its ranges"
            )
        } else if bytes > INHERITED {
            format!(
                "with these, the hosts' settings are over the limit of {} MiB in all; give the large ones to fewer hosts",
                INHERITED >> 20
            )
        } else {
            continue;
        };
        let span = own.address.as_ref().map_or(table.span(), Spanned::span);
        return Err(source.error(span, message));
    }
    Ok(())
}

/// Roughly the bytes that a copy takes. Printing is the one measure that covers every kind of setting.
pub(crate) fn size(settings: &impl Debug) -> usize {
    const TABLE: usize = 700;
    let text = format!("{settings:?}");
    text.len() + TABLE * text.matches("Table({").count()
}
