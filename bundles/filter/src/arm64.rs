//! arm64 code. The operands of `BL` and `ADRP` become absolute and go to lanes of their own, with the offset that follows an `ADRP`.

use crate::block::{Lanes, take_word};

/// The bits of an instruction that go to a lane. None of them decides which instruction it is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Operand {
    Call,
    Page,
    Offset,
}

impl Operand {
    fn of(word: u32, before: Option<Self>) -> Option<Self> {
        if word >> 26 == 0x25 {
            Some(Self::Call)
        } else if word & 0x9f00_0000 == 0x9000_0000 {
            Some(Self::Page)
        } else {
            (before == Some(Self::Page)).then_some(Self::Offset)
        }
    }

    /// Beside its page, an offset completes an address that recurs.
    fn lane(self) -> usize {
        match self {
            Self::Call => 1,
            Self::Page | Self::Offset => 2,
        }
    }

    fn read(self, word: u32) -> u32 {
        match self {
            Self::Call => word & 0x03ff_ffff,
            Self::Page => (word >> 3 & 0x001f_fffc) | (word >> 29 & 3),
            Self::Offset => word >> 10 & 0xfff,
        }
    }

    /// The inverse of [`Self::read`], which drops what does not fit.
    fn bits(self, value: u32) -> u32 {
        match self {
            Self::Call => value & 0x03ff_ffff,
            Self::Page => (value & 0x001f_fffc) << 3 | (value & 3) << 29,
            Self::Offset => (value & 0xfff) << 10,
        }
    }

    /// What it is relative to.
    fn origin(self, address: u32, index: usize) -> u32 {
        let own = address.wrapping_add(4 * index as u32);
        match self {
            Self::Call => own >> 2,
            Self::Page => own >> 12,
            Self::Offset => 0,
        }
    }
}

/// Linkers for arm64 put constants beside the code, and compressed ones would only grow.
pub fn is_code(bytes: &[u8]) -> bool {
    const RET: [u8; 4] = 0xd65f_03c0u32.to_le_bytes();
    let returns = bytes.as_chunks().0.iter().filter(|it| **it == RET).count();
    returns >= bytes.len() >> 14
}

pub fn split(code: &[u8], address: u32, lanes: &mut Lanes<Vec<u8>>) {
    let ((words, tail), mut operand) = (code.as_chunks(), None);
    for (index, word) in words.iter().enumerate() {
        let mut word = u32::from_le_bytes(*word);
        operand = Operand::of(word, operand);
        if let Some(operand) = operand {
            let sum = operand
                .read(word)
                .wrapping_add(operand.origin(address, index));
            let target = operand.read(operand.bits(sum));
            lanes[operand.lane()].extend_from_slice(&target.to_le_bytes());
            word &= !operand.bits(!0);
        }
        lanes[0].extend_from_slice(&word.to_le_bytes());
    }
    lanes[0].extend_from_slice(tail);
}

pub fn join(mut lanes: Lanes<&[u8]>, address: u32, code: &mut Vec<u8>) -> Option<()> {
    let ((words, tail), mut operand) = (lanes[0].as_chunks(), None);
    for (index, word) in words.iter().enumerate() {
        let mut word = u32::from_le_bytes(*word);
        operand = Operand::of(word, operand);
        if let Some(operand) = operand {
            let target = take_word(&mut lanes[operand.lane()])?;
            word |= operand.bits(target.wrapping_sub(operand.origin(address, index)));
        }
        code.extend_from_slice(&word.to_le_bytes());
    }
    code.extend_from_slice(tail);
    Some(())
}
