//! The agent's parsers of what a host's files, programs and kernel say, for fuzzing.

use kbundle_protocol::ApiName;

use crate::{backup, host, install, kube, registry, reset, vip};

/// Gives the input to each of them.
pub fn parse(input: &[u8]) {
    kube::validity::end_of(input);
    backup::description::entry_in(input, "a");
    reset::mounts::listed_in(input).count();
    vip::ipvs_messages::listed_service(input);
    vip::ipvs_messages::scheduler(input).ok();
    vip::ipvs_messages::Destination::parse(input).ok();
    let (name, address) = ("api".to_owned(), [10, 0, 0, 1].into());
    host::hosts_file::with_entry(input, Some(&ApiName { name, address }));

    let text = &*String::from_utf8_lossy(input);
    reset::rules::removal(text);
    reset::rules::holds_only_ours(text);
    host::unit_file::command(text);
    host::facts::drop_ins::describe("a".into(), text);
    host::facts::resolver::usable_part(text);
    install::packages::rpm::split(text);
    kube::etcd::address_in(text);
    kube::moving::replaced(text, address, address);
    registry::misses::is_an_image(text);
}
