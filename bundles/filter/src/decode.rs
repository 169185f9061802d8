//! Turns blocks back into the bytes that they were made from.

use std::io::{self, Read};

use crate::{
    arm64,
    block::{HEADER_SIZE, Header, Kind},
    tables, x86,
};

/// Holds one block at a time: up to 12 MiB as it is stored, and what that decodes to.
pub struct Decoder<R> {
    input: R,
    stored: Vec<u8>,
    decoded: io::Cursor<Vec<u8>>,
    /// What is left of a plain block, which needs no buffer.
    plain: usize,
}

impl<R: Read> Decoder<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            stored: Vec::new(),
            decoded: io::Cursor::default(),
            plain: 0,
        }
    }

    /// Reads nothing more at the input's end.
    fn next_block(&mut self) -> io::Result<()> {
        let malformed =
            || io::Error::new(io::ErrorKind::InvalidData, "a filtered block is malformed");
        let mut header = [0; HEADER_SIZE];
        if self.input.read(&mut header[..1])? == 0 {
            return Ok(());
        }
        self.input.read_exact(&mut header[1..])?;
        let header = Header::parse(&header).ok_or_else(malformed)?;
        if header.kind == Kind::Plain {
            self.plain = header.length;
            return Ok(());
        }
        let total = header.lanes.iter().sum();
        self.stored.resize(self.stored.len().max(total), 0);
        self.input.read_exact(&mut self.stored[..total])?;
        let mut rest = &self.stored[..];
        let lanes = header
            .lanes
            .map(|size| rest.split_off(..size).unwrap_or_default());
        let mut bytes = std::mem::take(self.decoded.get_mut());
        bytes.clear();
        let joined = match header.kind {
            Kind::X86 => x86::join(lanes, header.address, &mut bytes),
            Kind::Arm64 => arm64::join(lanes, header.address, &mut bytes),
            Kind::Tables | Kind::Plain => tables::join(lanes, &mut bytes),
        };
        joined
            .filter(|()| bytes.len() == header.length)
            .ok_or_else(malformed)?;
        self.decoded = io::Cursor::new(bytes);
        Ok(())
    }
}

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        if self.plain == 0 && self.decoded.position() >= self.decoded.get_ref().len() as u64 {
            self.next_block()?;
        }
        if self.plain == 0 {
            return self.decoded.read(buffer);
        }
        let wanted = buffer.len().min(self.plain);
        match self.input.read(&mut buffer[..wanted])? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            count => {
                self.plain -= count;
                Ok(count)
            }
        }
    }
}
