//! Framing: two lengths, a JSON message, then raw bytes that belong to it.

use std::{io, time::Duration};

use serde::{Deserialize, Serialize};

/// How often each end shows that it lives.
pub const HEARTBEAT: Duration = Duration::from_secs(3);
/// After this much silence each end gives the other up.
pub const SILENCE: Duration = Duration::from_secs(45);

pub const HEADER_SIZE: usize = 8;
const MAX_SIZE: usize = 64 << 20;

/// A request, or the reply with the same `id`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<T> {
    pub id: u64,
    pub body: T,
}

/// A call's reply, or its failure as text for the operator.
pub type Outcome = Result<serde_json::Value, String>;

/// A frame without a message.
pub const HEARTBEAT_FRAME: [u8; HEADER_SIZE] = [0; HEADER_SIZE];

pub fn encode(message: &impl Serialize, attachment: &[u8]) -> io::Result<Vec<u8>> {
    let message = serde_json::to_vec(message)?;
    let mut frame = Vec::with_capacity(HEADER_SIZE + message.len() + attachment.len());
    for length in [message.len(), attachment.len()] {
        frame.extend((bounded(length)? as u32).to_be_bytes());
    }
    frame.extend(message);
    frame.extend(attachment);
    Ok(frame)
}

/// The lengths of the message and of the attachment.
pub fn lengths([a, b, c, d, e, f, g, h]: [u8; HEADER_SIZE]) -> io::Result<(usize, usize)> {
    let length = |bytes| bounded(u32::from_be_bytes(bytes) as usize);
    Ok((length([a, b, c, d])?, length([e, f, g, h])?))
}

fn bounded(length: usize) -> io::Result<usize> {
    if length > MAX_SIZE {
        let problem = format!("a message of {length} bytes is over the limit of {MAX_SIZE}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_gives_both_lengths() {
        let frame = encode(&"hi", b"abc").unwrap();
        assert_eq!(
            lengths(frame[..HEADER_SIZE].try_into().unwrap()).unwrap(),
            (4, 3)
        );
        assert_eq!(&frame[HEADER_SIZE..], b"\"hi\"abc");
    }

    #[test]
    fn stray_text_is_no_header() {
        assert!(lengths(*b"Welcome!").is_err());
    }
}
