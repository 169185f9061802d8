//! Passes packs between hosts. Each end of the TLS connection trusts only the certificates that the operator gave it.
//!
//! The taker sends a pack's digest and an offset. The source answers with the rest in chunks, each after its length.
//! An empty chunk says that the source itself is waiting.

use std::{
    io::{self, BufReader, IoSlice, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::Digest;
use kbundle_protocol::JoinRelay;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer},
    server::WebPkiClientVerifier,
    version::TLS13,
};

use super::arrival::{Arrival, Arrivals};
use crate::kube::http::cryptography;

const CHUNK: usize = 1 << 18;
const CONNECT_TIME: Duration = Duration::from_secs(4);
/// For a handshake or a chunk. A source that takes longer has stalled.
const STALL_TIME: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(1);
/// How long a source waits for a taker to read.
const WRITE_TIME: Duration = Duration::from_secs(120);
/// Strangers can connect too, until their handshake fails.
const MAX_CONNECTIONS: usize = 64;

/// This host's place in the relay.
pub struct Relay {
    client: Arc<ClientConfig>,
    listener: Option<Arc<TcpListener>>,
}

fn identity(call: &JoinRelay) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let key = hex::decode(call.key.expose())?;
    Ok((
        vec![hex::decode(&call.certificate)?.into()],
        PrivateKeyDer::Pkcs8(key.into()),
    ))
}

fn trusting(certificates: &[String]) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates {
        roots.add(hex::decode(certificate)?.into())?;
    }
    Ok(roots)
}

impl Relay {
    pub fn new(call: &JoinRelay) -> Result<Self> {
        let (certificate, key) = identity(call)?;
        let client = ClientConfig::builder_with_provider(cryptography())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(trusting(&call.sources)?)
            .with_client_auth_cert(certificate, key)?;
        Ok(Self {
            client: Arc::new(client),
            listener: None,
        })
    }

    pub fn client(&self) -> Arc<ClientConfig> {
        self.client.clone()
    }

    pub fn listen(&mut self, call: &JoinRelay, arrivals: Arrivals) -> Result<()> {
        let (certificate, key) = identity(call)?;
        let provider = cryptography();
        let takers = WebPkiClientVerifier::builder_with_provider(
            Arc::new(trusting(&call.takers)?),
            provider.clone(),
        );
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(takers.build()?)
            .with_single_cert(certificate, key)?;
        config.send_tls13_tickets = 0;
        let config = Arc::new(config);
        // Each pack that is passed on stays open.
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        )?;

        let listener = TcpListener::bind(call.address)
            .with_context(|| format!("cannot listen on {}", call.address))?;
        let listener = self.listener.insert(Arc::new(listener)).clone();
        thread::spawn(move || {
            let connections = Arc::new(());
            loop {
                let socket = match listener.accept() {
                    Ok((socket, _)) => socket,
                    // The port was closed.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Err(_) => {
                        thread::sleep(KEEPALIVE);
                        continue;
                    }
                };
                if Arc::strong_count(&connections) <= MAX_CONNECTIONS {
                    let (config, arrivals, counted) =
                        (config.clone(), arrivals.clone(), connections.clone());
                    thread::spawn(move || {
                        // A taker notices a failure itself, and turns to the operator.
                        serve(config, socket, &arrivals).ok();
                        drop(counted);
                    });
                }
            }
        });
        Ok(())
    }

    pub fn close(self) -> Result<()> {
        // This also ends the wait in `accept`.
        let stop = |listener: Arc<TcpListener>| {
            rustix::net::shutdown(&*listener, rustix::net::Shutdown::Read)
        };
        self.listener
            .map_or(Ok(()), stop)
            .context("closing the relay's port")
    }
}

fn serve(config: Arc<ServerConfig>, socket: TcpStream, arrivals: &Arrivals) -> Result<()> {
    let mut stream = StreamOwned::new(ServerConnection::new(config)?, DeadlineSocket::new(socket)?);
    let (mut digest, mut offset) = ([0; 64], [0; 8]);
    stream.read_exact(&mut digest)?;
    stream.read_exact(&mut offset)?;
    let arrival = arrivals.get(Digest::from_hex(str::from_utf8(&digest)?)?)?;
    let mut offset = u64::from_be_bytes(offset);
    let mut chunk = vec![0; 4 + CHUNK];
    while offset < arrival.pack.size {
        let length = arrival.read_at(offset, &mut chunk[4..], KEEPALIVE)?;
        chunk[..4].copy_from_slice(&(length as u32).to_be_bytes());
        stream.write_all(&chunk[..4 + length])?;
        stream.flush()?;
        offset += length as u64;
    }
    Ok(())
}

pub fn fetch(config: Arc<ClientConfig>, from: SocketAddr, arrival: &Arrival) -> Result<()> {
    let socket = TcpStream::connect_timeout(&from, CONNECT_TIME)
        .with_context(|| format!("cannot connect to {from}"))?;
    let mut stream = StreamOwned::new(
        ClientConnection::new(config, from.ip().into())?,
        DeadlineSocket::new(socket)?,
    );
    let mut offset = arrival.held();
    stream.write_all(&[arrival.pack.digest.hex().as_bytes(), &offset.to_be_bytes()].concat())?;
    stream.flush()?;
    let mut chunk = vec![0; CHUNK];
    while offset < arrival.pack.size {
        stream.sock.deadline = Instant::now() + STALL_TIME;
        let mut length = [0; 4];
        stream.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        ensure!(length <= CHUNK, "it sent a chunk of {length} bytes");
        stream.read_exact(&mut chunk[..length])?;
        arrival.append(offset, &chunk[..length])?;
        offset += length as u64;
    }
    Ok(())
}

/// A socket whose reads share a deadline, so that a trickle counts as a stall.
struct DeadlineSocket {
    /// rustls asks for only 4 KiB at a time.
    socket: BufReader<TcpStream>,
    deadline: Instant,
}

impl DeadlineSocket {
    fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(KEEPALIVE))?;
        socket.set_write_timeout(Some(WRITE_TIME))?;
        Ok(Self {
            socket: BufReader::with_capacity(CHUNK, socket),
            deadline: Instant::now() + STALL_TIME,
        })
    }
}

impl Read for DeadlineSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        while Instant::now() < self.deadline {
            match self.socket.read(buffer) {
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {}
                Ok(0) => return Err(io::Error::other("it closed the connection")),
                result => return result,
            }
        }
        Err(io::Error::other(format!(
            "it stalled for {} seconds",
            STALL_TIME.as_secs()
        )))
    }
}

impl Write for DeadlineSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.socket.get_mut().write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
