//! Reads the one fact that an RPM's file name lacks.

use std::io::{self, BufReader, Read, Seek};

const LEAD: i64 = 96;
const HEADER_MAGIC: u32 = 0x8ead_e801;
const EPOCH_TAG: u32 = 1003;

/// The package's epoch, which is 0 unless it has one.
pub fn epoch(file: impl Read + Seek) -> io::Result<u32> {
    let mut file = BufReader::new(file);
    file.seek_relative(LEAD)?;
    let (_, signatures) = index(&mut file)?;
    file.seek_relative(i64::from(signatures) + i64::from(signatures.wrapping_neg() % 8))?;
    let (Some(offset), _) = index(&mut file)? else {
        return Ok(0);
    };
    file.seek_relative(offset.into())?;
    Ok(numbers::<1>(&mut file)?[0])
}

/// Reads a header up to its data. Returns the epoch's offset in that data, and the data's length.
fn index(file: &mut impl Read) -> io::Result<(Option<u32>, u32)> {
    let [HEADER_MAGIC, _, entries, length] = numbers(file)? else {
        return Err(io::Error::other("it has no header"));
    };
    let mut epoch = None;
    for _ in 0..entries {
        if let [EPOCH_TAG, _, offset, _] = numbers(file)? {
            epoch = Some(offset);
        }
    }
    Ok((epoch, length))
}

fn numbers<const N: usize>(file: &mut impl Read) -> io::Result<[u32; N]> {
    let mut bytes = [[0; 4]; N];
    file.read_exact(bytes.as_flattened_mut())?;
    Ok(bytes.map(u32::from_be_bytes))
}
