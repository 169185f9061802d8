//! A block: a header, and up to four lanes of bytes that are alike.

/// The most that a block decodes to.
pub const LIMIT: usize = 4 << 20;
pub const HEADER_SIZE: usize = 25;

pub type Lanes<Bytes> = [Bytes; 4];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain = 0,
    X86 = 1,
    Arm64 = 2,
    Tables = 3,
}

pub struct Header {
    pub kind: Kind,
    /// What it decodes to.
    pub length: usize,
    /// Where its first byte lies in the program's memory.
    pub address: u32,
    pub lanes: Lanes<usize>,
}

impl Header {
    pub fn to_bytes(&self) -> Vec<u8> {
        let numbers = [self.length, self.address as usize]
            .into_iter()
            .chain(self.lanes);
        let numbers = numbers.flat_map(|it| (it as u32).to_le_bytes());
        [self.kind as u8].into_iter().chain(numbers).collect()
    }

    /// Refuses sizes that would cost more than the bytes that they give.
    pub fn parse(bytes: &[u8; HEADER_SIZE]) -> Option<Self> {
        let kinds = [Kind::Plain, Kind::X86, Kind::Arm64, Kind::Tables];
        let (kind, mut rest) = (*kinds.get(usize::from(bytes[0]))?, &bytes[1..]);
        let (length, address) = (take_word(&mut rest)? as usize, take_word(&mut rest)?);
        let mut lanes = [0; 4];
        for lane in &mut lanes {
            *lane = take_word(&mut rest)? as usize;
        }
        let total: u64 = lanes.iter().map(|&it| it as u64).sum();
        let fits = match kind {
            Kind::Plain => lanes == [length, 0, 0, 0],
            _ => total <= 3 * length as u64,
        };
        (fits && (1..=LIMIT).contains(&length)).then_some(Self {
            kind,
            length,
            address,
            lanes,
        })
    }
}

pub fn take_word(bytes: &mut &[u8]) -> Option<u32> {
    let (word, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u32::from_le_bytes(*word))
}
