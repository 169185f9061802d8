//! kube-proxy's pods, and what its DaemonSet remembers while it is changed.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::objects::{text, trouble};

pub const NAME: &str = "kube-proxy";
/// For one that does not run steadily.
pub const REMEDY: &str = "likely its settings: check `merge.kube-proxy` in the inventory and `kubectl -n kube-system logs -l k8s-app=kube-proxy`; then run `kbundle apply`";
/// An annotation on the DaemonSet, from the start of a change to its end: the [`Setup`] to go back to.
pub const FORMER: &str = "kbundle/former";
/// How long a pod must run to count as up. Without a readiness probe, one that dies of its settings is ready for a moment.
const LEAST_LIFE: Duration = Duration::from_secs(3);
/// One that has run for this long did not die of starting.
const SETTLED_LIFE: Duration = Duration::from_secs(60);

/// All of kube-proxy that kbundle changes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub config: String,
    pub image: String,
    /// The annotation that tells its pods from those of another setup.
    pub mark: Option<String>,
    pub strategy: Value,
}

pub fn former(daemon_set: &Value) -> Option<Setup> {
    serde_json::from_str(text(&daemon_set["metadata"]["annotations"][FORMER])).ok()
}

pub fn has_never_ended(pod: &Value) -> bool {
    let status = &pod["status"]["containerStatuses"][0];
    status["restartCount"] == 0 && status["state"]["running"].is_object()
}

pub fn restarts(pod: &Value) -> u64 {
    let count = &pod["status"]["containerStatuses"][0]["restartCount"];
    count.as_u64().unwrap_or(0)
}

/// Whether it is down after at least this many restarts.
pub fn keeps_crashing(pod: &Value, least_restarts: u64) -> bool {
    let state = &pod["status"]["containerStatuses"][0]["state"];
    restarts(pod) >= least_restarts && state["running"].is_null()
}

/// Why a pod without a readiness probe cannot be said to stay up. `now` is by its node's clock.
pub fn instability(pod: Option<&Value>, now: SystemTime) -> Option<String> {
    let Some(pod) = pod else {
        return Some("it has no pod there".to_owned());
    };
    let status = &pod["status"]["containerStatuses"][0];
    let time = |value: &Value| humantime::parse_rfc3339(text(value)).ok();
    let Some(started) = time(&status["state"]["running"]["startedAt"]) else {
        return Some(trouble(pod));
    };
    let last = &status["lastState"]["terminated"];
    let has_crashed = ["Error", "OOMKilled"].contains(&text(&last["reason"]));
    let last_life = time(&last["finishedAt"])
        .zip(time(&last["startedAt"]))
        .and_then(|(end, start)| end.duration_since(start).ok());
    let to_outlive = last_life
        .filter(|&life| has_crashed && life < SETTLED_LIFE)
        .unwrap_or_default();
    // A start that lies ahead means that the clock has been set back since.
    let is_young = match now.duration_since(started) {
        Ok(age) => age < to_outlive + LEAST_LIFE,
        Err(ahead) => ahead.duration() < LEAST_LIFE,
    };
    is_young.then(|| match has_crashed {
        true => format!(
            "it has failed, and been started {} times",
            status["restartCount"]
        ),
        false => "it has only just started".to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_must_outlive_its_last_crash() {
        let at = |second: u32| format!("2027-01-01T00:00:{second:02}Z");
        let is_doubted = |last: Value, now| {
            let status = json!({"state": {"running": {"startedAt": at(30)}}, "lastState": {"terminated": last}});
            let pod = json!({"status": {"containerStatuses": [status]}});
            instability(Some(&pod), humantime::parse_rfc3339(&at(now)).unwrap()).is_some()
        };
        let ended = |reason| json!({"reason": reason, "startedAt": at(0), "finishedAt": at(10)});
        assert!(is_doubted(Value::Null, 31) && !is_doubted(Value::Null, 33));
        assert!(is_doubted(ended("Error"), 40) && !is_doubted(ended("Error"), 43));
        assert!(!is_doubted(ended("Unknown"), 33), "a reboot is no crash");
    }
}
