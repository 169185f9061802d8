//! Finds a program's code and data by its program headers, which come first and so suit a stream.
//! Headers that lie only cost compression.

use crate::block::Kind;

/// A run of the program's file.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    pub kind: Kind,
    pub address: u32,
    pub bounds: Bounds,
}

/// The addresses at which a region, and the whole program, end.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub code_end: u32,
    pub end: u32,
}

fn number(bytes: &[u8], at: usize, size: usize) -> u64 {
    let digits = bytes[at..at + size].iter().rev();
    digits.fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The regions of the 64-bit, little-endian program that `bytes` start with, in order. `start` is its place in the stream.
pub fn regions(bytes: &[u8], start: u64) -> Option<Vec<Region>> {
    const LOAD: u64 = 1;
    let header = bytes
        .get(..64)
        .filter(|it| it.starts_with(b"\x7fELF\x02\x01"))?;
    let code = match number(header, 18, 2) {
        62 => Kind::X86,
        183 => Kind::Arm64,
        _ => Kind::Plain,
    };
    let count = number(header, 56, 2) as usize;
    let table = bytes[64..]
        .get(..56 * count)
        .filter(|_| number(header, 32, 8) == 64 && count <= 32)?;
    let loads = || table.chunks(56).filter(|it| number(it, 0, 4) == LOAD);
    // Only the low halves: addresses wrap at 4 GiB, and no program is as large.
    let address = |load| number(load, 16, 4) as u32;
    let end = loads()
        .map(|it| address(it).wrapping_add(number(it, 40, 4) as u32))
        .max()?;
    let mut regions = Vec::<Region>::new();
    for load in loads() {
        let (offset, size) = (number(load, 8, 4), number(load, 32, 4));
        let is_code = load[4] & 1 == 1;
        let region = Region {
            start: start + offset.next_multiple_of(4),
            end: start + offset + size,
            kind: if is_code { code } else { Kind::Tables },
            address: address(load).wrapping_add(offset.wrapping_neg() as u32 % 4),
            bounds: Bounds {
                code_end: address(load).wrapping_add(size as u32),
                end,
            },
        };
        if region.start < region.end && regions.last().is_none_or(|last| last.end <= region.start) {
            regions.push(region);
        }
    }
    Some(regions)
}
