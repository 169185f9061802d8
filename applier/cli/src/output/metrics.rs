//! A status in Prometheus's text format. What is unknown has no sample.

use std::{collections::BTreeMap, time::SystemTime};

use kbundle_engine::{Certificate, EtcdStatus, HostStatus, Status};

struct Page<'a> {
    text: String,
    cluster: &'a str,
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

impl Page<'_> {
    fn gauge<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, i64)>,
    ) {
        self.text += &format!("# HELP kbundle_{name} {help}\n# TYPE kbundle_{name} gauge\n");
        // A collector rejects the whole page for a series that comes twice.
        for (labels, value) in BTreeMap::from_iter(samples) {
            let pair = |(label, text): (&str, &str)| {
                let text = text
                    .replace('\\', r"\\")
                    .replace('"', r#"\""#)
                    .replace('\n', r"\n");
                format!("{label}=\"{text}\"")
            };
            let labels = Vec::from_iter(
                [("cluster", self.cluster)]
                    .into_iter()
                    .chain(labels)
                    .map(pair),
            );
            self.text += &format!("kbundle_{name}{{{}}} {value}\n", labels.join(","));
        }
    }
}

pub fn of(status: &Status, now: SystemTime) -> String {
    let now = now
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs() as i64;
    let mut page = Page {
        text: String::new(),
        cluster: status.cluster.as_deref().unwrap_or_default(),
    };
    let whole = |value: Option<i64>| value.map(|value| (Vec::new(), value));
    let count = |number: usize| whole(Some(number as i64));
    let hosts = |value: &dyn Fn(&HostStatus) -> Option<i64>| {
        Vec::from_iter(
            status
                .hosts
                .iter()
                .filter_map(|it| Some((vec![("host", &*it.name), ("role", it.role)], value(it)?))),
        )
    };
    let members = |value: &dyn Fn(&EtcdStatus) -> Option<u64>| {
        Vec::from_iter(
            status
                .etcd
                .iter()
                .filter_map(|it| Some((vec![("member", &*it.name)], value(it)? as i64))),
        )
    };
    let end = |certificate: &Option<Certificate>| Some(now + certificate.as_ref()?.seconds_left?);

    page.gauge(
        "status_timestamp_seconds",
        "When this was measured.",
        whole(Some(now)),
    );
    page.gauge(
        "problems",
        "How many problems `kbundle status` lists.",
        count(status.problems.len()),
    );
    page.gauge(
        "missing_images",
        "Images that were asked for and never found.",
        count(status.missing_images.len()),
    );
    page.gauge(
        "bundles",
        "How many different bundles the hosts run.",
        count(status.bundles.len()),
    );
    page.gauge(
        "host_reachable",
        "Whether SSH answers.",
        hosts(&|it| it.reachable.map(i64::from)),
    );
    page.gauge(
        "node_ready",
        "Whether the Node is ready.",
        hosts(&|it| it.ready.map(i64::from)),
    );
    page.gauge(
        "api_ready",
        "Whether the API server is ready.",
        hosts(&|it| it.api_ready.map(i64::from)),
    );
    page.gauge(
        "etcd_healthy",
        "Whether the host's etcd is healthy.",
        hosts(&|it| it.etcd_healthy.map(i64::from)),
    );
    page.gauge(
        "certificate_expiry_timestamp_seconds",
        "When the host's next certificate expires.",
        hosts(&|it| end(&it.nearest_expiry)),
    );
    page.gauge(
        "ca_expiry_timestamp_seconds",
        "When the next CA expires.",
        whole(end(&status.nearest_ca_expiry)),
    );
    page.gauge(
        "backup_timestamp_seconds",
        "When the host made its newest backup.",
        hosts(&|it| Some(now - it.newest_backup.as_ref()?.age_seconds as i64)),
    );
    page.gauge(
        "etcd_database_bytes",
        "The size of the member's database.",
        members(&|it| it.bytes),
    );
    page.gauge(
        "etcd_quota_bytes",
        "The most that it may have.",
        members(&|it| Some(it.quota_bytes)),
    );
    page.gauge(
        "etcd_alarms",
        "How many alarms the member has raised.",
        members(&|it| Some(it.alarms.len() as u64)),
    );
    page.text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_stay_text_and_no_series_comes_twice() {
        let mut page = Page {
            text: String::new(),
            cluster: "a\"} 1\n\\",
        };
        page.gauge(
            "up",
            "Up.",
            [(vec![("host", "w")], 1), (vec![("host", "w")], 1)],
        );
        let samples = Vec::from_iter(page.text.lines().filter(|line| !line.starts_with('#')));
        assert_eq!(samples, [r#"kbundle_up{cluster="a\"} 1\n\\",host="w"} 1"#]);
    }
}
