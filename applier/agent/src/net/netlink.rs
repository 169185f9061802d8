//! Synchronous requests to the kernel over netlink.
//!
//! Payloads are bytes here, so that the agent links only the parsers of the messages it uses.

use std::{convert::Infallible, io, net::IpAddr};

use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkDeserializable,
    NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_sys::{Socket, SocketAddr};

const DUMP_ATTEMPTS: usize = 10;

pub struct Netlink {
    socket: Socket,
}

struct Answer {
    payloads: Vec<Vec<u8>>,
    /// The table changed while the kernel listed it, so entries may be missing.
    interrupted: bool,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self { socket })
    }

    /// Sends one request, waits for its acknowledgement and returns the replies before it.
    pub fn request(&self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        Ok(self.exchange(kind, flags | NLM_F_ACK, payload)?.payloads)
    }

    /// Lists one of the kernel's tables.
    pub fn dump(&self, kind: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        for _ in 0..DUMP_ATTEMPTS {
            let answer = self.exchange(kind, NLM_F_DUMP, payload)?;
            if !answer.interrupted {
                return Ok(answer.payloads);
            }
        }
        Err(io::Error::other(
            "the list kept changing while the kernel gave it; try again",
        ))
    }

    fn exchange(&self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Answer> {
        let body = Body {
            kind,
            payload: payload.to_vec(),
        };
        let mut request =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(body));
        request.header.flags = flags | NLM_F_REQUEST;
        request.finalize();
        self.socket.send(&encode(&request), 0)?;

        let mut answer = Answer {
            payloads: Vec::new(),
            interrupted: false,
        };
        loop {
            let (datagram, _) = self.socket.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let reply = NetlinkMessage::<Body>::deserialize(rest).map_err(io::Error::other)?;
                let length = (reply.header.length as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
                answer.interrupted |= reply.header.flags & NLM_F_DUMP_INTR != 0;
                match reply.payload {
                    NetlinkPayload::InnerMessage(body) => answer.payloads.push(body.payload),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(answer),
                    _ => {}
                }
            }
        }
    }
}

pub fn encode(message: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

struct Body {
    kind: u16,
    payload: Vec<u8>,
}

impl NetlinkSerializable for Body {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

impl NetlinkDeserializable for Body {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self {
            kind: header.message_type,
            payload: payload.to_vec(),
        })
    }
}

/// An attribute of a message. Each value here is a whole number of words, so it needs no padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    [
        &(value.len() as u16 + 4).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat()
}

/// An address's family, and its bytes.
pub fn family_and_octets(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (2, ip.octets().into()),
        IpAddr::V6(ip) => (10, ip.octets().into()),
    }
}
