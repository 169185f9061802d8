//! The filter gives back any bytes, and its reader survives any input.

use std::io::{self, Read};

use kbundle_filter::{Decoder, encode};
use proptest::{collection::vec, prelude::*, sample::select};

fn encoded(bytes: &[u8]) -> Vec<u8> {
    let mut output = Vec::new();
    encode(bytes, bytes.len() as u64, &mut output, |_| {}).unwrap();
    output
}

fn decoded(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    Decoder::new(bytes).read_to_end(&mut output)?;
    Ok(output)
}

/// Whether it is code, its offset, its address and its size.
type Load = (bool, u32, u32, u32);

fn program(machine: u8, loads: &[Load], body: &[u8]) -> Vec<u8> {
    let mut bytes = b"\x7fELF\x02\x01".to_vec();
    bytes.resize(64, 0);
    (bytes[18], bytes[32], bytes[56]) = (machine, 64, loads.len() as u8);
    for &(is_code, offset, address, size) in loads {
        let flags = 1 | u64::from(is_code) << 32;
        let [offset, address, size] = [offset, address, size].map(u64::from);
        let fields = [flags, offset, address, address, size, size, 0];
        bytes.extend(fields.iter().flat_map(|it| it.to_le_bytes()));
    }
    bytes.resize(512, 0);
    [&bytes, body].concat()
}

/// Mostly the bytes that the filter looks for.
fn body() -> impl Strategy<Value = Vec<u8>> {
    let notable = select(vec![
        0, 0, 0, 0, 1, 2, 5, 0x8d, 0x90, 0x94, 0xd6, 0xe8, 0xff,
    ]);
    vec(prop_oneof![4 => notable, 1 => any::<u8>()], 0..12_000)
}

fn any_program() -> impl Strategy<Value = Vec<u8>> {
    let number = || prop_oneof![4 => 0..12_000u32, 1 => any::<u32>()];
    let loads = vec((any::<bool>(), 0..6000u32, number(), number()), 0..4);
    (select(vec![62, 183, 243]), loads, body())
        .prop_map(|(machine, loads, body)| program(machine, &loads, &body))
}

proptest! {
    #[test]
    fn any_bytes_come_back(programs in vec(any_program(), 0..3), cut in 0..600usize) {
        let mut bytes = Vec::new();
        for program in programs {
            bytes.extend(program);
            bytes.resize(bytes.len().next_multiple_of(512), 0xe8);
        }
        bytes.truncate(bytes.len().saturating_sub(cut));
        prop_assert!(decoded(&encoded(&bytes)).unwrap() == bytes);
    }

    #[test]
    fn damage_gives_an_error_or_other_bytes(program in any_program(), edits in vec(any::<(usize, u8)>(), 1..6)) {
        let mut bytes = encoded(&program);
        for (place, byte) in edits {
            // Headers are few, so half of the edits go to the first.
            let end = if place % 2 == 0 { 25 } else { bytes.len() };
            bytes[place / 2 % end] = byte;
        }
        prop_assert!(decoded(&bytes).map_or(0, |it| it.len()) <= 2 * bytes.len());
        prop_assert!(decoded(&encoded(&program)[..30]).is_err());
    }
}

#[test]
fn a_real_program_comes_back_across_blocks() {
    let own = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    let mut tar = vec![0; (4 << 20) - 65_536];
    tar.extend(own);
    let filtered = encoded(&tar);
    assert!(decoded(&filtered).unwrap() == tar);
}

/// All that the filter is for: what was moved has the same first lanes.
#[test]
fn the_same_code_and_tables_look_the_same_at_another_address() {
    let x86 = |at: u32| {
        [
            &[0xe8][..],
            &0x1000u32.wrapping_sub(at).to_le_bytes(),
            &[0x90; 3],
        ]
        .concat()
    };
    let arm64 = |at: u32| {
        [0x9400_0000 | (0x1000 - at) >> 2, 0xd503_201f]
            .map(u32::to_le_bytes)
            .concat()
    };
    let table = |at: u32| u64::from(0x40_0000 + at).to_le_bytes().to_vec();
    type Item<'a> = &'a dyn Fn(u32) -> Vec<u8>;
    let kinds: [(u8, bool, Item); 3] = [(62, true, &x86), (183, true, &arm64), (62, false, &table)];
    for (machine, is_code, item) in kinds {
        let [one, other] = [0, 4].map(|shift| {
            let body = Vec::from_iter((0..512).flat_map(|index| item(8 * index + shift)));
            let filtered = encoded(&program(machine, &[(is_code, 512, 0x1000, 1 << 20)], &body));
            (body, filtered[600..3600].to_vec())
        });
        assert!(one.0 != other.0 && one.1 == other.1, "{machine} {is_code}");
    }
}
