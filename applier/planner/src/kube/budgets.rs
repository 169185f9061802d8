//! Finds the disruption budgets that no waiting would satisfy.

use serde_json::Value;

use super::{
    objects::{controller, full_name, is_ready, items},
    scheduling::is_selected,
};

/// Why the API will never evict this pod, if it will not.
pub fn forbid(budgets: &[Value], pod: &Value) -> Option<String> {
    let covers = |budget: &&Value| {
        let selector = &budget["spec"]["selector"];
        budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
            && selector.is_object()
            && is_selected(pod, selector)
    };
    let own = Vec::from_iter(budgets.iter().filter(covers));
    // Operators of databases and storage relax their budgets once the node is cordoned.
    let has_operator = controller(pod).is_some_and(|owner| owner["apiVersion"] != "apps/v1")
        || (own.iter()).any(|it| !items(&it["metadata"]["ownerReferences"]).is_empty());
    let pod_name = full_name(pod);
    match own[..] {
        _ if has_operator || !is_ready(pod) => None,
        [budget] => {
            let count = |field: &str| budget["status"][field].as_u64();
            let is_current =
                count("observedGeneration") == budget["metadata"]["generation"].as_u64();
            let is_whole = count("currentHealthy") >= count("expectedPods").max(Some(1));
            (is_current && is_whole && count("disruptionsAllowed") == Some(0)).then(|| {
                let name = full_name(budget);
                format!("the disruption budget {name} lets no pod go, so {pod_name} cannot leave")
            })
        }
        [one, other, ..] => Some(format!(
            "the disruption budgets {} and {} both cover {pod_name}, and the API evicts no such pod",
            full_name(one),
            full_name(other)
        )),
        [] => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn budget(app: &str, healthy: u32, allowed: u32) -> Value {
        json!({
            "metadata": {"namespace": "shop", "name": app, "generation": 1},
            "spec": {"selector": {"matchLabels": {"app": app}}},
            "status": {"observedGeneration": 1, "expectedPods": 2, "currentHealthy": healthy, "disruptionsAllowed": allowed},
        })
    }

    #[test]
    fn only_a_budget_that_stays_closed_is_named() {
        let mut pod = json!({
            "metadata": {"namespace": "shop", "name": "db-0", "labels": {"app": "db"}},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        let forbids = |budgets: &[Value], pod: &Value| super::forbid(budgets, pod).is_some();
        assert!(forbids(&[budget("db", 2, 0)], &pod));
        assert!(forbids(&[budget("db", 2, 1), budget("db", 2, 1)], &pod));
        for passing in [budget("db", 2, 1), budget("db", 1, 0), budget("web", 2, 0)] {
            assert!(!forbids(&[passing], &pod));
        }
        pod["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "postgresql.cnpg.io/v1", "controller": true}]);
        assert!(!forbids(&[budget("db", 2, 0)], &pod));
    }
}
