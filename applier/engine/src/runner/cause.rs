//! The causes of failure that have one remedy, whichever step meets them.

use anyhow::Error;
use kbundle_planner::kube::etcd::RELIEVE;
use kbundle_protocol::{AgentError, ErrorKind};

use crate::{
    kube::drain::Stuck,
    probe::{Failure, Hop},
    transport::Disconnected,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Disconnected,
    NoSpace,
    EtcdFull,
    Corrupt,
    ImagePull,
    DrainStuck,
    Probe(Hop),
}

/// A script of the site's has failed. What it printed says nothing of kbundle's own work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct HookFailed(pub String);

/// An error with other words, and the cause that it had before.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
struct Reworded {
    cause: Option<Cause>,
    text: String,
}

/// Puts `text` in place of an error's own. A lost connection stays as it is, since callers test for that.
pub fn reword(error: Error, text: impl FnOnce(&str) -> String) -> Error {
    if error.is::<Disconnected>() {
        return error;
    }
    Reworded {
        cause: Cause::of(&error),
        text: text(&format!("{error:#}")),
    }
    .into()
}

impl Cause {
    pub fn of(error: &Error) -> Option<Self> {
        let kind = error.downcast_ref().map(|it: &AgentError| it.kind);
        // kubeadm, ctr, the kubelet and the API have only words for some.
        let text = format!("{error:#}");
        if error.is::<Disconnected>() {
            Some(Self::Disconnected)
        } else if error.is::<HookFailed>() {
            None
        } else if kind == Some(ErrorKind::NoSpace) || text.to_lowercase().contains("no space left")
        {
            Some(Self::NoSpace)
        } else if text.contains("database space exceeded") {
            Some(Self::EtcdFull)
        } else if let Some(Reworded { cause, .. }) = error.downcast_ref() {
            // Logs may have been added, in which any pod may fail to pull.
            *cause
        } else if text.contains("ImagePull") {
            Some(Self::ImagePull)
        } else if let Some(Failure { hop, .. }) = error.downcast_ref() {
            Some(Self::Probe(*hop))
        } else if kind == Some(ErrorKind::Corrupt) {
            Some(Self::Corrupt)
        } else {
            error.is::<Stuck>().then_some(Self::DrainStuck)
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Disconnected => {
                "bring the host or the network back, then run the same command again: it resumes"
            }
            Self::NoSpace => "free some space on the host, then run the same command again",
            Self::EtcdFull => RELIEVE,
            Self::Corrupt => {
                "run the same command again; if this recurs, run `kbundle verify` and check the host's disk"
            }
            Self::ImagePull => {
                "copy the bundle's images to the site's registry with `kbundle push`, and check [registry] in the inventory"
            }
            Self::DrainStuck => {
                "make room for them or relax their disruption budgets, then run the same command again; `drain-timeout` under [upgrade] sets the time"
            }
            Self::Probe(hop) => hop.remedy(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_pods_failed_pull_in_the_logs_is_not_the_cause() {
        let with_logs = |text: &str| {
            let error = anyhow::anyhow!(text.to_owned());
            Cause::of(&reword(error, |text| {
                format!("{text}\nweb: ImagePullBackOff")
            }))
        };
        assert_eq!(with_logs("the kubelet has not come back"), None);
        assert_eq!(with_logs("[ERROR ImagePull]"), Some(Cause::ImagePull));
    }
}
