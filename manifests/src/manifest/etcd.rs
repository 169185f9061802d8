//! The etcd versions from which the next minor of etcd is a safe step.

use semver::Version;

/// Each with the last Kubernetes minor whose kubeadm asks for that minor of etcd. An earlier 3.5 can bring removed members back.
pub const STEPPING_STONES: [(u64, Version); 2] =
    [(33, Version::new(3, 5, 26)), (36, Version::new(3, 6, 11))];

/// Earlier images of 3.6 were built with etcdctl alone, which no longer restores a snapshot.
const FIRST_WITH_ETCDUTL: (u64, Version) = (34, Version::new(3, 6, 5));

/// The tag to take in place of kubeadm's, if that could not restore, or the next Kubernetes minor could not follow it.
pub fn raised(kubernetes_minor: u64, tag: &str) -> Option<String> {
    let asked = Version::parse(tag).ok()?;
    let (_, stone) = STEPPING_STONES
        .into_iter()
        .chain([FIRST_WITH_ETCDUTL])
        .find(|(minor, _)| *minor == kubernetes_minor)?;
    // The tags of kubeadm's images end so.
    (asked.minor == stone.minor && asked.patch < stone.patch).then(|| format!("{stone}-0"))
}
