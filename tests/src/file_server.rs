//! Serves release files over HTTP on loopback.
//!
//! Each connection has a thread of its own: tiny_http's pool starves some of a burst of connections.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    sync::Arc,
    thread,
};

pub struct FileServer {
    address: SocketAddr,
    /// The server ends at the first connection after this is dropped.
    roots: Option<Arc<Vec<PathBuf>>>,
}

impl FileServer {
    /// Each path is served from the first of `roots` that has it.
    pub fn start(roots: Vec<PathBuf>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, roots) = (listener.local_addr().unwrap(), Arc::new(roots));
        let served = Arc::downgrade(&roots);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(roots) = served.upgrade() else {
                    return;
                };
                // A client that hangs up early is its own test's business.
                thread::spawn(move || respond(stream, &roots).ok());
            }
        });
        Self {
            address,
            roots: Some(roots),
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        self.roots = None;
        let _ = TcpStream::connect(self.address);
    }
}

fn find(roots: &[PathBuf], url: &str) -> Option<File> {
    if url.contains("..") {
        return None;
    }
    let mut candidates = roots.iter().map(|root| {
        root.join(
            url.trim_start_matches('/')
                .replace("%2b", "+")
                .replace("%7e", "~"),
        )
    });
    File::open(candidates.find(|path| path.is_file())?).ok()
}

fn respond(mut stream: TcpStream, roots: &[PathBuf]) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let url = head.first().and_then(|line| line.split(' ').nth(1));
    let Some(mut file) = url.and_then(|url| find(roots, url)) else {
        return stream.write_all(
            b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
        );
    };
    let length = file.metadata()?.len();
    write!(
        stream,
        "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    )?;
    io::copy(&mut file, &mut stream).map(drop)
}
