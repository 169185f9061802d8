//! The etcd versions that a lock takes in place of kubeadm's.

use semver::Version;

/// For each Kubernetes minor, the least etcd to lock. A change to a released row would make existing locks stale.
const LEAST: [(u64, Version); 3] = [
    // An earlier 3.5 can bring removed members back in 3.6.
    (33, Version::new(3, 5, 26)),
    // Earlier images of 3.6 were built with etcdctl alone, which no longer restores a snapshot.
    (34, Version::new(3, 6, 5)),
    (36, Version::new(3, 6, 11)),
];

/// The tag to take in place of kubeadm's, if that could not restore, or the next Kubernetes minor could not follow it.
pub fn raised(kubernetes_minor: u64, tag: &str) -> Option<String> {
    let asked = Version::parse(tag).ok()?;
    let (_, least) = LEAST
        .into_iter()
        .find(|(minor, _)| *minor == kubernetes_minor)?;
    // The tags of kubeadm's images end so.
    (asked.minor == least.minor && asked.patch < least.patch).then(|| format!("{least}-0"))
}
