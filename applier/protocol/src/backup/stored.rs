//! The backups that a control plane keeps. Their names say all that choosing and pruning them needs.

use std::{fmt, path::PathBuf, time::SystemTime};

use kbundle_bundles::Blob;
use serde::{Deserialize, Serialize};

const ENDING: &str = ".backup";

/// Why a backup was made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackupReason {
    Regular,
    /// To this version of Kubernetes.
    BeforeUpgrade(String),
    /// Before etcd's data is replaced.
    Recovery,
}

/// `CLUSTER_NODE_TIME_ID_REVISION[_OCCASION].backup`. Neither a cluster's name nor a node's has an underscore.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    pub cluster: String,
    pub node: String,
    pub time: SystemTime,
    /// The first digits of the cluster's ID. An earlier cluster of the same name may have used the directory.
    pub id: String,
    /// etcd's, which says without a clock which of two has the later data.
    pub revision: u64,
    pub reason: BackupReason,
}

/// A time as it stands in a file's name.
pub fn stamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time)
        .to_string()
        .replace(['-', ':'], "")
}

pub fn unstamp(text: &str) -> Option<SystemTime> {
    let mut text = Some(text.to_owned()).filter(|it| it.len() == 16 && it.is_ascii())?;
    for (place, separator) in [(13, ':'), (11, ':'), (6, '-'), (4, '-')] {
        text.insert(place, separator);
    }
    humantime::parse_rfc3339(&text).ok()
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}_{}_{}_{}_{}",
            self.cluster,
            self.node,
            stamp(self.time),
            self.id,
            self.revision
        )?;
        match &self.reason {
            BackupReason::Regular => f.write_str(ENDING),
            BackupReason::BeforeUpgrade(version) => write!(f, "_before-v{version}{ENDING}"),
            BackupReason::Recovery => write!(f, "_recovery{ENDING}"),
        }
    }
}

impl Name {
    /// `None` for any other file.
    pub fn parse(file: &str) -> Option<Self> {
        let mut words = file.strip_suffix(ENDING)?.splitn(6, '_');
        Some(Self {
            cluster: words.next()?.to_owned(),
            node: words.next()?.to_owned(),
            time: unstamp(words.next()?)?,
            id: words.next()?.to_owned(),
            revision: words.next()?.parse().ok()?,
            reason: match words.next() {
                None => BackupReason::Regular,
                Some("recovery") => BackupReason::Recovery,
                Some(word) => {
                    BackupReason::BeforeUpgrade(word.strip_prefix("before-v")?.to_owned())
                }
            },
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredBackup {
    pub path: PathBuf,
    pub name: Name,
}

/// A backup that has just been written, read back and checked.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewBackup {
    pub path: PathBuf,
    pub file: Blob,
    pub saved: super::Saved,
    pub snapshot: Blob,
    pub files: Vec<PathBuf>,
    /// etcd's, as the backup began. The member with the highest has the latest data.
    pub revision: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_back_and_a_sites_own_file_is_not_taken_for_one() {
        for name in [
            "a-b_cp.1_20270102T185051Z_3f9a61c0_812.backup",
            "a_b_20270102T185051Z_3f9a61c0_812_before-v1.34.3.backup",
            "a_b_20270102T185051Z_3f9a61c0_812_recovery.backup",
        ] {
            assert_eq!(Name::parse(name).unwrap().to_string(), name);
        }
        for name in [
            "a_20270102T185051Z.backup",
            "a_b_20270102T185051Z_3f9a61c0_812_keep.backup",
            "a_b_20270102T185051Z_3f9a61c0_812.backup.bak",
            "a_b_2027010éT18505Z_3f9a61c0_812.backup",
        ] {
            assert_eq!(Name::parse(name), None, "{name}");
        }
    }
}
