//! A section's results.

use std::fmt;

#[derive(Clone, Copy)]
pub enum Figure {
    Bytes(u64),
    Seconds(f64),
}

impl Figure {
    fn value(self) -> f64 {
        match self {
            Self::Bytes(bytes) => bytes as f64,
            Self::Seconds(seconds) => seconds,
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bytes(bytes) => write!(f, "{:.1} MB", bytes as f64 / 1e6),
            Self::Seconds(seconds @ ..10.0) => write!(f, "{seconds:.2} s"),
            Self::Seconds(seconds) => write!(f, "{seconds:.1} s"),
        }
    }
}

const HEADINGS: [&str; 6] = ["MEASURE", "KBUNDLE", "BASELINE", "RATIO", "TARGET", ""];

/// Every target is an upper limit.
#[derive(Default)]
pub struct Table(Vec<[String; 6]>);

impl Table {
    /// A figure over its baseline, with the target for that ratio if there is one.
    pub fn ratio(&mut self, measure: &str, kbundle: Figure, baseline: Figure, target: Option<f64>) {
        let ratio = kbundle.value() / baseline.value();
        let [target, verdict] = judge(target.map(|limit| (limit, ratio <= limit)));
        self.0.push([
            measure.into(),
            kbundle.to_string(),
            baseline.to_string(),
            format!("{ratio:.3}"),
            target,
            verdict,
        ]);
    }

    /// A figure that has no baseline, with its target if there is one.
    pub fn figure(&mut self, measure: &str, kbundle: Figure, target: Option<Figure>) {
        let [target, verdict] =
            judge(target.map(|limit| (limit, kbundle.value() <= limit.value())));
        self.0.push([
            measure.into(),
            kbundle.to_string(),
            String::new(),
            String::new(),
            target,
            verdict,
        ]);
    }
}

fn judge(target: Option<(impl fmt::Display, bool)>) -> [String; 2] {
    target.map_or_else(Default::default, |(limit, is_met)| {
        let verdict = if is_met { "met" } else { "MISSED" };
        [format!("≤ {limit}"), verdict.into()]
    })
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.0.iter().map(|row| row[0].len()).max().unwrap_or(0);
        let headings = HEADINGS.map(String::from);
        for [measure, kbundle, baseline, ratio, target, verdict] in
            [&headings].into_iter().chain(&self.0)
        {
            let line = format!(
                "{measure:width$}  {kbundle:>10}  {baseline:>10}  {ratio:>6}  {target:>11}  {verdict}"
            );
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{Figure::*, *};

    #[test]
    fn a_target_is_judged_before_rounding() {
        let mut table = Table::default();
        table.ratio("at", Bytes(500_000), Bytes(1_000_000), Some(0.5));
        table.ratio("above", Bytes(500_001), Bytes(1_000_000), Some(0.5));
        table.figure("slow", Seconds(2.001), Some(Seconds(2.0)));
        table.figure("free", Seconds(2.0), None);
        let verdicts: Vec<_> = table.0.iter().map(|row| &row[5]).collect();
        assert_eq!(verdicts, ["met", "MISSED", "MISSED", ""]);
    }
}
