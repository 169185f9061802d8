//! The keys of one connection: X25519, HKDF and ChaCha20-Poly1305.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use ring::{aead, agreement, error::Unspecified, hkdf, rand::SystemRandom};

pub type PublicKey = [u8; 32];
/// A sealed value ends with the number of its nonce.
type Count = [u8; 8];

#[derive(Clone, Copy)]
pub enum End {
    Operator,
    Agent,
}

/// One end's half of the key exchange. It serves one connection.
pub struct Offer {
    private: agreement::EphemeralPrivateKey,
    pub public: PublicKey,
}

impl Offer {
    pub fn new() -> io::Result<Self> {
        let make = || -> Result<Self, Unspecified> {
            let private =
                agreement::EphemeralPrivateKey::generate(&agreement::X25519, &SystemRandom::new())?;
            let public = private.compute_public_key()?.as_ref().try_into()?;
            Ok(Self { private, public })
        };
        make().map_err(|_| io::Error::other("the system gives no random numbers for a key"))
    }

    /// `own` is the end that made this offer.
    pub fn agree(self, own: End, other: &PublicKey) -> io::Result<Keys> {
        let (publics, [sending, receiving]) = match own {
            End::Operator => ([self.public, *other], [TO_AGENT, TO_OPERATOR]),
            End::Agent => ([*other, self.public], [TO_OPERATOR, TO_AGENT]),
        };
        let derive = |shared: &[u8]| -> Result<Keys, Unspecified> {
            let root = hkdf::Salt::new(hkdf::HKDF_SHA256, publics.as_flattened()).extract(shared);
            let key = |direction: &[u8]| {
                root.expand(&[direction], &aead::CHACHA20_POLY1305)
                    .map(|bytes| aead::LessSafeKey::new(bytes.into()))
            };
            Ok(Keys(Arc::new(Directions {
                sending: key(sending)?,
                sent: AtomicU64::new(0),
                receiving: key(receiving)?,
            })))
        };
        let other = agreement::UnparsedPublicKey::new(&agreement::X25519, other);
        agreement::agree_ephemeral(self.private, &other, derive)
            .flatten()
            .map_err(|_| io::Error::other("the other end's key for the connection is not valid"))
    }
}

const TO_AGENT: &[u8] = b"kbundle: operator to agent";
const TO_OPERATOR: &[u8] = b"kbundle: agent to operator";

/// Clones share one count, so no nonce is used twice.
#[derive(Clone)]
pub struct Keys(Arc<Directions>);

struct Directions {
    sending: aead::LessSafeKey,
    sent: AtomicU64,
    receiving: aead::LessSafeKey,
}

impl Keys {
    /// Each value names its own nonce, because calls overlap and are opened in any order.
    pub(crate) fn seal(&self, plain: &[u8]) -> io::Result<Vec<u8>> {
        let count: Count = self.0.sent.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        let mut bytes = Vec::with_capacity(plain.len() + aead::MAX_TAG_LEN + count.len());
        bytes.extend(plain);
        self.0
            .sending
            .seal_in_place_append_tag(nonce(count), aead::Aad::empty(), &mut bytes)
            .map_err(|_| io::Error::other("a secret is too large to seal"))?;
        bytes.extend(count);
        Ok(bytes)
    }

    pub(crate) fn open(&self, mut bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        let (sealed, count) = bytes.split_last_chunk_mut().ok_or_else(damaged)?;
        let length = self
            .0
            .receiving
            .open_in_place(nonce(*count), aead::Aad::empty(), sealed)
            .map_err(|_| damaged())?
            .len();
        bytes.truncate(length);
        Ok(bytes)
    }
}

fn nonce(count: Count) -> aead::Nonce {
    let mut bytes = [0; aead::NONCE_LEN];
    bytes[..count.len()].copy_from_slice(&count);
    aead::Nonce::assume_unique_for_key(bytes)
}

pub(crate) fn damaged() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "a sealed secret was changed on its way between kbundle and its agent; run the same command again",
    )
}
