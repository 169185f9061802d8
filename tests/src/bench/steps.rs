//! Where the time of an `apply --json` went.

use std::fmt;

use serde_json::Value;

use crate::Output;

/// In the plan's order.
pub struct Steps(Vec<Step>);

struct Step {
    name: String,
    label: String,
    start: f64,
    seconds: f64,
    waits_for: Vec<usize>,
}

impl Steps {
    pub fn of(applied: &Output) -> Self {
        let events = applied.json("step");
        let step = |outline: &Value| {
            let is_its_end =
                |event: &&Value| event["id"] == outline["id"] && event["state"] == "finished";
            let end = events
                .iter()
                .find(is_its_end)
                .expect("a step did not finish");
            let others = ["needs", "after"]
                .iter()
                .flat_map(|key| outline[key].as_array().unwrap());
            let host = outline["host"].as_str().unwrap_or("cluster");
            Step {
                name: outline["name"].as_str().unwrap().to_owned(),
                label: format!("{host:7}  {}", outline["title"].as_str().unwrap()),
                start: end["start"].as_f64().unwrap(),
                seconds: end["seconds"].as_f64().unwrap(),
                waits_for: others.map(|id| id.as_u64().unwrap() as usize).collect(),
            }
        };
        let report = &applied.json("applied")[0];
        let mut steps: Vec<_> = report["steps"]
            .as_array()
            .unwrap()
            .iter()
            .map(step)
            .collect();
        // These take turns, in whichever order they come.
        let mut joins: Vec<_> = (0..steps.len())
            .filter(|&id| steps[id].name == "join-etcd")
            .collect();
        joins.sort_by(|&a, &b| steps[a].start.total_cmp(&steps[b].start));
        for pair in joins.windows(2) {
            steps[pair[1]].waits_for.push(pair[0]);
        }
        Self(steps)
    }

    pub fn seconds_of(&self, name: &str) -> f64 {
        self.0
            .iter()
            .filter(|step| step.name == name)
            .map(|step| step.seconds)
            .sum()
    }

    /// From the first step's start to the last one's end.
    pub fn span(&self) -> f64 {
        self.0
            .iter()
            .map(|step| step.start + step.seconds)
            .fold(0.0, f64::max)
    }

    pub fn critical_seconds(&self) -> f64 {
        self.critical_path()
            .iter()
            .map(|&id| self.0[id].seconds)
            .sum()
    }

    /// The longest chain of steps that each wait for the one before, from its end.
    fn critical_path(&self) -> Vec<usize> {
        let mut ends = vec![0.0_f64; self.0.len()];
        let latest = |ends: &[f64], among: &[usize]| {
            among
                .iter()
                .copied()
                .max_by(|&a, &b| ends[a].total_cmp(&ends[b]))
        };
        let mut by_start = Vec::from_iter(0..ends.len());
        by_start.sort_by(|&a, &b| self.0[a].start.total_cmp(&self.0[b].start));
        for id in by_start {
            let step = &self.0[id];
            ends[id] = latest(&ends, &step.waits_for).map_or(0.0, |id| ends[id]) + step.seconds;
        }
        let last = latest(&ends, &Vec::from_iter(0..ends.len()));
        std::iter::successors(last, |&id| latest(&ends, &self.0[id].waits_for)).collect()
    }
}

/// The table of `apply --timings`, with a star on the critical path.
impl fmt::Display for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let critical = self.critical_path();
        let mut steps: Vec<_> = self.0.iter().enumerate().collect();
        steps.sort_by(|(_, a), (_, b)| a.start.total_cmp(&b.start));
        writeln!(f, "  START  SECONDS    HOST     STEP")?;
        for (
            id,
            Step {
                label,
                start,
                seconds,
                ..
            },
        ) in steps
        {
            let mark = if critical.contains(&id) { '*' } else { ' ' };
            writeln!(f, "{start:7.1}  {seconds:7.1} {mark}  {label}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_critical_path_is_the_longest_chain_and_not_the_longest_step() {
        let step = |seconds, waits_for: &[usize]| Step {
            name: String::new(),
            label: String::new(),
            start: 0.0,
            seconds,
            waits_for: waits_for.into(),
        };
        let steps = Steps(vec![
            step(2.0, &[]),
            step(3.0, &[]),
            step(2.0, &[0]),
            step(1.0, &[1, 2]),
            step(4.0, &[]),
        ]);
        assert_eq!(steps.critical_path(), [3, 2, 0]);
        assert_eq!(steps.critical_seconds(), 5.0);
    }
}
