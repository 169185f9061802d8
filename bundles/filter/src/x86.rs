//! amd64 code. The operands of calls and of references to data become absolute, and go to lanes of their own.

use crate::{
    block::{Lanes, take_word},
    elf::Bounds,
};

/// No instruction starts with it. The number of a lane follows, or 0 for the byte itself.
const MARK: u8 = 0xd6;
const CALL: u8 = 0xe8;
/// The opcodes that compilers mostly use with an operand relative to RIP.
const WITH_DATA: [u8; 12] = [
    0x10, 0x11, 0x39, 0x3b, 0x80, 0x83, 0x89, 0x8b, 0x8d, 0xb6, 0xc6, 0xc7,
];

/// [`MARK`], [`CALL`], and the ModRM bytes that mean RIP.
const NOTABLE: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0);
    while byte < table.len() {
        table[byte] = byte == MARK as usize || byte == CALL as usize || byte & 0xc7 == 5;
        byte += 1;
    }
    table
};

pub fn split(code: &[u8], address: u32, bounds: Bounds, lanes: &mut Lanes<Vec<u8>>) {
    let (mut next, mut copied) = (0, 0);
    while let Some(skipped) = code[next..].iter().position(|&it| NOTABLE[usize::from(it)]) {
        next += skipped + 1;
        let (lane, end) = match code[..next] {
            [.., MARK] => {
                lanes[0].extend_from_slice(&code[copied..next]);
                lanes[0].push(0);
                copied = next;
                continue;
            }
            [.., CALL] => (1, bounds.code_end),
            [.., opcode, _] if WITH_DATA.contains(&opcode) => (2, bounds.end),
            _ => continue,
        };
        let origin = address.wrapping_add(next as u32 + 4);
        let target = take_word(&mut &code[next..]).map(|it| it.wrapping_add(origin));
        // One that leads out of the program is some other instruction's bytes.
        if let Some(target) = target.filter(|&it| it < end) {
            lanes[0].extend_from_slice(&code[copied..next]);
            lanes[0].extend_from_slice(&[MARK, lane]);
            lanes[usize::from(lane)].extend_from_slice(&target.to_le_bytes());
            next += 4;
            copied = next;
        }
    }
    lanes[0].extend_from_slice(&code[copied..]);
}

pub fn join(mut lanes: Lanes<&[u8]>, address: u32, code: &mut Vec<u8>) -> Option<()> {
    let mut rest = lanes[0];
    while let Some(at) = memchr::memchr(MARK, rest) {
        code.extend_from_slice(&rest[..at]);
        match *rest.get(at + 1)? {
            0 => code.push(MARK),
            lane @ (1 | 2) => {
                let target = take_word(&mut lanes[usize::from(lane)])?;
                let origin = address.wrapping_add(code.len() as u32 + 4);
                code.extend_from_slice(&target.wrapping_sub(origin).to_le_bytes());
            }
            _ => return None,
        }
        rest = &rest[at + 2..];
    }
    code.extend_from_slice(rest);
    Some(())
}
