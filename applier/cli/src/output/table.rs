//! Columns of text for a terminal.

use console::{Alignment, measure_text_width, pad_str};

use super::wrap;

const WIDTH: usize = 80;
const REMARK_INDENT: &str = "      ";

/// The gaps narrow if that makes it fit. No cell is ever cut.
pub fn draw<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    lines(&with_heading(heading, rows)).concat()
}

/// As `draw`, but the last column is prose, which goes under its row if it has no room beside it.
pub fn draw_with_remarks<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut rows = with_heading(heading, rows);
    let taken: usize = widths(&rows)[..N - 1].iter().map(|width| width + 1).sum();
    let mut below = vec![String::new(); rows.len()];
    for (row, below) in rows.iter_mut().zip(&mut below).skip(1) {
        let remark = &mut row[N - 1];
        if measure_text_width(remark) > WIDTH.saturating_sub(taken) {
            let line = format!("{REMARK_INDENT}{}", std::mem::take(remark));
            *below = wrap::lines(&line, WIDTH, REMARK_INDENT.len()).join("\n") + "\n";
        }
    }
    let rows = lines(&rows).into_iter().zip(below);
    rows.map(|(line, below)| line + &below).collect()
}

fn with_heading<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<[String; N]> {
    Vec::from_iter([heading.map(str::to_owned)].into_iter().chain(rows))
}

fn widths<const N: usize>(rows: &[[String; N]]) -> [usize; N] {
    std::array::from_fn(|column| {
        rows.iter()
            .map(|row| measure_text_width(&row[column]))
            .max()
            .unwrap_or(0)
    })
}

fn lines<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let widths = widths(rows);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remark_without_room_goes_under_its_row() {
        let name = "n".repeat(70);
        let rows = [[&*name, "just fits"], ["b", "one longer"], ["c", ""]];
        assert_eq!(
            draw_with_remarks(["NAME", "WHY"], rows.map(|row| row.map(str::to_owned))),
            format!(
                "{:70} WHY\n{name} just fits\nb\n      one longer\nc\n",
                "NAME"
            )
        );
    }

    #[test]
    fn a_long_remark_is_broken_between_words() {
        let remark = ["lib-one"; 30].join(", ");
        let table = draw_with_remarks(["NAME", "WHY"], [["a".to_owned(), remark]]);
        assert!(table.lines().all(|line| line.len() <= WIDTH), "{table}");
        assert_eq!(table.matches("lib-one").count(), 30);
    }
}
