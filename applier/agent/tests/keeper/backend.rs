//! A small server in an API server's place: it answers probes over TLS, and tells plain clients its name.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicU64, AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned, pki_types::PrivateKeyDer};

const TLS_HANDSHAKE: u8 = 22;

pub struct Backend {
    pub address: SocketAddr,
    name: u8,
    status: AtomicU16,
    delay_millis: AtomicU64,
    probes: AtomicUsize,
    tls: Arc<ServerConfig>,
}

impl Backend {
    pub fn start(name: u8, address: SocketAddr) -> Arc<Self> {
        let identity = rcgen::generate_simple_self_signed(["backend".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but keeps the agent small"
        )]
        let tls =
            ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(vec![identity.cert.der().clone()], key)
                .unwrap();
        let backend = Arc::new(Self {
            address,
            name,
            status: 200.into(),
            delay_millis: 0.into(),
            probes: 0.into(),
            tls: tls.into(),
        });
        let listener = TcpListener::bind(address).unwrap();
        let server = backend.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let server = server.clone();
                thread::spawn(move || server.serve(stream?));
            }
        });
        backend
    }

    pub fn answer_probes_with(&self, status: u16) {
        self.status.store(status, Ordering::SeqCst);
    }

    pub fn delay_probes(&self, millis: u64) {
        self.delay_millis.store(millis, Ordering::SeqCst);
    }

    pub fn probes(&self) -> usize {
        self.probes.load(Ordering::SeqCst)
    }

    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        let mut byte = [0];
        stream.peek(&mut byte)?;
        if byte[0] == TLS_HANDSHAKE {
            return self.answer_probe(stream);
        }
        loop {
            stream.read_exact(&mut byte)?;
            stream.write_all(&[self.name])?;
        }
    }

    fn answer_probe(&self, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut stream = StreamOwned::new(ServerConnection::new(self.tls.clone()).unwrap(), stream);
        let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
        let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let status = match request.first() {
            Some(line) if line.starts_with("GET /readyz ") => self.status.load(Ordering::SeqCst),
            _ => 404,
        };
        self.probes.fetch_add(1, Ordering::SeqCst);
        thread::sleep(Duration::from_millis(
            self.delay_millis.load(Ordering::SeqCst),
        ));
        stream
            .write_all(format!("HTTP/1.1 {status} Status\r\nContent-Length: 0\r\n\r\n").as_bytes())
    }
}
