//! Framing: two lengths, a JSON message, then raw bytes that belong to it.
//!
//! sudo may record all that passes through it, so each [`Secret`] in a frame is sealed with the connection's [`Keys`].

mod keys;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, io, time::Duration};

pub(crate) use keys::damaged;
pub use keys::{End, Keys, Offer, PublicKey};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{AgentError, secret::sealing::with_keys};

/// How often each end shows that it lives.
pub const HEARTBEAT: Duration = Duration::from_secs(3);
/// After this much silence each end gives the other up.
pub const SILENCE: Duration = Duration::from_secs(45);

pub const HEADER_SIZE: usize = 8;
const MAX_SIZE: usize = 64 << 20;

/// A request, or the reply with the same `id`.
#[derive(Debug)]
pub struct Envelope<T> {
    pub id: u64,
    pub body: T,
}

/// A call's reply, or its failure as text for the operator, which may quote whatever a program printed.
pub type Outcome = Result<Value, AgentError>;

/// A frame without a message.
pub const HEARTBEAT_FRAME: [u8; HEADER_SIZE] = [0; HEADER_SIZE];

/// The raw bytes that follow a message.
#[derive(Clone, Copy)]
pub enum Attachment<'a> {
    Plain(&'a [u8]),
    Sealed(&'a [u8]),
}

#[derive(Serialize, Deserialize)]
struct Message<T> {
    id: u64,
    body: T,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    attachment_sealed: bool,
}

pub fn encode(
    keys: &Keys,
    Envelope { id, body }: Envelope<impl Serialize>,
    attachment: Attachment,
) -> io::Result<Vec<u8>> {
    let (attachment, attachment_sealed) = match attachment {
        Attachment::Plain(bytes) => (Cow::from(bytes), false),
        Attachment::Sealed(bytes) => (keys.seal(bytes)?.into(), true),
    };
    let message = Message {
        id,
        body,
        attachment_sealed,
    };
    let message = with_keys(Some(keys), || serde_json::to_vec(&message))?;
    let mut frame = Vec::with_capacity(HEADER_SIZE + message.len() + attachment.len());
    for length in [message.len(), attachment.len()] {
        frame.extend((bounded(length)? as u32).to_be_bytes());
    }
    frame.extend(message);
    frame.extend(&*attachment);
    Ok(frame)
}

/// Gives the message and the attachment as they were before [`encode`].
pub fn decode<T: DeserializeOwned>(
    keys: &Keys,
    message: &[u8],
    attachment: Vec<u8>,
) -> io::Result<(Envelope<T>, Vec<u8>)> {
    let Message {
        id,
        body,
        attachment_sealed,
    } = with_keys(Some(keys), || {
        serde_json::from_slice(message).and_then(crate::json::from_value)
    })
    .map_err(io::Error::other)?;
    let attachment = match attachment_sealed {
        true => keys.open(attachment)?,
        false => attachment,
    };
    Ok((Envelope { id, body }, attachment))
}

/// A reply as an [`Outcome`] holds it. Its secrets are sealed here, while its type still tells them apart.
pub fn encode_reply(keys: &Keys, reply: impl Serialize) -> serde_json::Result<Value> {
    with_keys(Some(keys), || serde_json::to_value(reply))
}

/// Like [`decode`], for a reply. `T` may keep it as raw JSON, for [`decode_reply`].
pub fn decode_outcome<T: DeserializeOwned>(
    keys: &Keys,
    message: &[u8],
) -> io::Result<Envelope<Result<T, AgentError>>> {
    let Message { id, body, .. } = with_keys(Some(keys), || serde_json::from_slice(message))?;
    Ok(Envelope { id, body })
}

pub fn decode_reply<T: DeserializeOwned>(keys: &Keys, reply: &str) -> serde_json::Result<T> {
    with_keys(Some(keys), || serde_json::from_str(reply))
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
