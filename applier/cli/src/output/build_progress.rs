//! The builder's progress: bars on a terminal, plain lines elsewhere.

use indicatif::ProgressBar;
use kbundle_builder::{Observer, Task};

use super::ui::Ui;

/// Smaller work is over before its line could be read.
const WORTH_A_LINE: u64 = 1 << 20;

impl Observer for Ui {
    fn task(&self, label: &str, total: Option<u64>) -> Box<dyn Task> {
        if total.is_some_and(|total| total < WORTH_A_LINE) {
            return Box::new(Bar(ProgressBar::hidden()));
        }
        let size = total
            .map(|total| format!(" ({})", size(total)))
            .unwrap_or_default();
        match self.is_live() {
            true => self.record(format!("{label}{size}")),
            false => self.note(format!("{label}{size}")),
        }
        Box::new(Bar(self.bar(label, total)))
    }

    fn warn(&self, message: &str) {
        Ui::warn(self, message);
    }

    fn detail(&self, message: &str) {
        Ui::detail(self, message);
    }
}

struct Bar(ProgressBar);

impl Task for Bar {
    fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
    }
}

/// A number of bytes, for people.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}
