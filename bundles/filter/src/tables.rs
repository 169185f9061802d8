//! A program's data. Relocations, type descriptors and line tables hold several rising runs of addresses, mixed.
//! Each address becomes a small step from the last one of its run.

use std::ops::Range;

use crate::block::{Lanes, take_word};

const PAGE: usize = 4096;
/// The words that are taken for addresses. Each is replaced by another in this range.
const ADDRESSES: Range<u32> = 1 << 16..1 << 28;
const LONGEST_STEP: u32 = 1023;
/// With the run's rank in the third byte, and the step in the first two.
const STEP: u32 = 1 << 24;
/// The address itself is in the last lane.
const FAR: u32 = 2 << 24;

/// The last address of each run, the most recent first.
#[derive(Default)]
struct Runs([u32; 8]);

impl Runs {
    const OLDEST: usize = 7;

    fn advance(&mut self, rank: usize, address: u32) {
        let before = self.0;
        // Without branches, which the processor could not predict.
        for place in 1..before.len() {
            self.0[place] = before[place - usize::from(place <= rank)];
        }
        self.0[0] = address;
    }

    /// The shortest step to `address`, and its run.
    fn nearest(&self, address: u32) -> Option<(u32, usize)> {
        let step = |(rank, last): (usize, &u32)| {
            address.wrapping_sub(*last).min(LONGEST_STEP + 1) << 3 | rank as u32
        };
        let best = self.0.iter().enumerate().map(step).min()?;
        (best >> 3 <= LONGEST_STEP).then_some((best >> 3, best as usize & 7))
    }
}

pub fn split(data: &[u8], [pages, text, tables, far]: &mut Lanes<Vec<u8>>) {
    let mut runs = Runs::default();
    for page in data.chunks(PAGE) {
        let zeros: u16 = page.iter().map(|&it| u16::from(it == 0)).sum();
        let is_table = page.len() == PAGE && usize::from(zeros) >= PAGE / 4;
        pages.push(is_table.into());
        if !is_table {
            text.extend_from_slice(page);
            continue;
        }
        let start = tables.len();
        tables.extend_from_slice(page);
        for word in tables[start..].as_chunks_mut().0 {
            let address = u32::from_le_bytes(*word);
            if ADDRESSES.contains(&address) {
                let (code, rank) = match runs.nearest(address) {
                    Some((step, rank)) => (STEP | (rank as u32) << 16 | step, rank),
                    None => {
                        far.extend_from_slice(word);
                        (FAR, Runs::OLDEST)
                    }
                };
                runs.advance(rank, address);
                *word = code.to_le_bytes();
            }
        }
    }
}

pub fn join([pages, text, tables, mut far]: Lanes<&[u8]>, data: &mut Vec<u8>) -> Option<()> {
    let (mut text, mut tables, mut runs) =
        (text.chunks(PAGE), tables.chunks(PAGE), Runs::default());
    for &is_table in pages {
        if is_table == 0 {
            data.extend_from_slice(text.next()?);
            continue;
        }
        let start = data.len();
        data.extend_from_slice(tables.next()?);
        for word in data[start..].as_chunks_mut().0 {
            let code = u32::from_le_bytes(*word);
            if ADDRESSES.contains(&code) {
                let (address, rank) = match code {
                    FAR => (take_word(&mut far)?, Runs::OLDEST),
                    _ => {
                        let rank = (code ^ STEP) as usize >> 16;
                        (runs.0.get(rank)?.wrapping_add(code & 0xffff), rank)
                    }
                };
                runs.advance(rank, address);
                *word = address.to_le_bytes();
            }
        }
    }
    Some(())
}
