//! What each host got, by which way and how fast.

use kbundle_engine::Delivered;

pub fn table(deliveries: &[Delivered]) -> String {
    let Some(longest) = deliveries.iter().map(|row| row.host.len()).max() else {
        return String::new();
    };
    let width = longest.max("HOST".len());
    let megabytes = |bytes: u64| bytes as f64 / 1e6;
    let mut text = format!("{:width$}  SECONDS  MB BY SSH  MB BY RELAY  FROM\n", "HOST");
    for row in deliveries {
        let line = format!(
            "{:width$}  {:7.1}  {:9.1}  {:11.1}  {}",
            row.host,
            row.seconds,
            megabytes(row.ssh_bytes),
            megabytes(row.relay_bytes),
            row.sources.join(", ")
        );
        text += line.trim_end();
        text.push('\n');
    }
    text
}
