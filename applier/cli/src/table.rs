//! Columns of text for a terminal.

use console::{Alignment, measure_text_width, pad_str};

const WIDTH: usize = 80;

/// The gaps narrow if that makes it fit. No cell is ever cut.
pub fn draw<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [heading.map(str::to_owned)]
        .into_iter()
        .chain(rows)
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| measure_text_width(&row[column]))
            .max()
            .unwrap_or(0)
    });
    let gap = if widths.iter().sum::<usize>() + 2 * (N - 1) <= WIDTH {
        "  "
    } else {
        " "
    };
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        format!("{}\n", cells.collect::<Vec<_>>().join(gap).trim_end())
    };
    rows.iter().map(line).collect()
}

/// How long a certificate has left.
pub fn time_left(seconds: Option<i64>) -> String {
    match seconds {
        None => "invalid".to_owned(),
        Some(..0) => "expired".to_owned(),
        Some(seconds @ ..7200) => format!("{}m", seconds / 60),
        Some(seconds @ ..172_800) => format!("{}h", seconds / 3600),
        Some(seconds) => format!("{}d", seconds / 86_400),
    }
}
