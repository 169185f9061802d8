//! Cuts a file or a tar into blocks, by the programs in it.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
};

use crate::{
    arm64,
    block::{Header, Kind, LIMIT, Lanes},
    elf::{self, Region},
    tables, x86,
};

/// A program starts its file, or a member of a tar.
const ALIGNMENT: usize = 512;

/// Filters `length` bytes of `input`. What it writes, call by call, depends only on those bytes. `progress` hears of them.
pub fn encode(
    mut input: impl Read,
    length: u64,
    output: &mut impl Write,
    progress: impl Fn(u64),
) -> io::Result<()> {
    let mut buffer = vec![0; length.min(LIMIT as u64) as usize];
    let (mut regions, mut lanes) = (VecDeque::<Region>::new(), Lanes::default());
    for start in (0..length).step_by(LIMIT) {
        let window = &mut buffer[..(length - start).min(LIMIT as u64) as usize];
        input.read_exact(window)?;
        for at in (0..window.len()).step_by(ALIGNMENT) {
            let place = start + at as u64;
            if regions.back().is_none_or(|last| last.end <= place) {
                regions.extend(elf::regions(&window[at..], place).into_iter().flatten());
            }
        }
        let (mut place, end) = (start, start + window.len() as u64);
        while place < end {
            let (region, until) = match regions.front() {
                Some(region) if region.start <= place => (Some(region), region.end.min(end)),
                next => (None, next.map_or(end, |it| it.start.min(end))),
            };
            let bytes = &window[(place - start) as usize..(until - start) as usize];
            write_block(bytes, place, region, &mut lanes, output)?;
            place = until;
            regions.pop_front_if(|it| it.end <= place);
        }
        progress(window.len() as u64);
    }
    Ok(())
}

fn write_block(
    bytes: &[u8],
    place: u64,
    region: Option<&Region>,
    lanes: &mut Lanes<Vec<u8>>,
    output: &mut impl Write,
) -> io::Result<()> {
    lanes.iter_mut().for_each(Vec::clear);
    let (mut kind, mut address) = (Kind::Plain, 0);
    if let Some(region) = region {
        kind = match region.kind {
            Kind::Arm64 if !arm64::is_code(bytes) => Kind::Tables,
            kind => kind,
        };
        address = region.address.wrapping_add((place - region.start) as u32);
        match kind {
            Kind::Plain => {}
            Kind::X86 => x86::split(bytes, address, region.bounds, lanes),
            Kind::Arm64 => arm64::split(bytes, address, lanes),
            Kind::Tables => tables::split(bytes, lanes),
        }
    }
    let mut lanes = lanes.each_ref().map(Vec::as_slice);
    if kind == Kind::Plain {
        (kind, address, lanes) = (Kind::Plain, 0, [bytes, &[], &[], &[]]);
    }
    let header = Header {
        kind,
        length: bytes.len(),
        address,
        lanes: lanes.map(<[u8]>::len),
    };
    output.write_all(&header.to_bytes())?;
    lanes.iter().try_for_each(|lane| output.write_all(lane))
}
