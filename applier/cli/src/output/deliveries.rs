//! What each host got, by which way and how fast.

use kbundle_engine::Delivered;

use super::table;

pub fn table(deliveries: &[Delivered]) -> String {
    if deliveries.is_empty() {
        return String::new();
    }
    let megabytes = |bytes: u64| bytes as f64 / 1e6;
    let row = |it: &Delivered| {
        [
            it.host.clone(),
            format!("{:7.1}", it.seconds),
            format!("{:9.1}", megabytes(it.ssh_bytes)),
            format!("{:11.1}", megabytes(it.relay_bytes)),
            it.sources.join(", "),
        ]
    };
    table::draw(
        ["HOST", "SECONDS", "MB BY SSH", "MB BY RELAY", "FROM"],
        deliveries.iter().map(row),
    )
}
