//! An HTTP server that a test can make misbehave, down to breaking off a body.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: HashMap<String, String>,
    pub body: String,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

pub struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    /// How much of the body is sent before the connection closes.
    pub sent: usize,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            headers: String::new(),
            body: body.into(),
            sent: usize::MAX,
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

/// Sees each request with the reply that it would get.
type Hook = Box<dyn FnMut(&Request, Reply) -> Reply + Send>;

#[derive(Default)]
struct State {
    files: HashMap<String, Vec<u8>>,
    hook: Option<Hook>,
    log: Vec<Request>,
}

#[derive(Clone)]
pub struct Server {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            address: listener.local_addr().unwrap(),
            state: Arc::default(),
        };
        let shared = server.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(&stream));
            }
        });
        server
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn put(&self, path: &str, content: impl Into<Vec<u8>>) {
        self.state
            .lock()
            .unwrap()
            .files
            .insert(path.to_owned(), content.into());
    }

    pub fn hook(&self, hook: impl FnMut(&Request, Reply) -> Reply + Send + 'static) {
        self.state.lock().unwrap().hook = Some(Box::new(hook));
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().log)
    }

    /// Another server with the same files.
    pub fn twin(&self) -> Self {
        let twin = Self::start();
        twin.state.lock().unwrap().files = self.state.lock().unwrap().files.clone();
        twin
    }

    fn serve(&self, mut stream: &TcpStream) -> Option<()> {
        let request = read_request(stream)?;
        let mut state = self.state.lock().unwrap();
        let from = request
            .header("range")
            .map(|it| it[6..it.len() - 1].parse().unwrap());
        let mut reply = match (state.files.get(request.path.split('?').next()?), from) {
            (None, _) => Reply::new(404, ""),
            (Some(file), None) => Reply::new(200, file.clone()),
            (Some(file), Some(from)) if from >= file.len() => Reply::new(416, ""),
            (Some(file), Some(from)) => Reply::new(206, &file[from..]),
        };
        if let Some(hook) = &mut state.hook {
            reply = hook(&request, reply);
        }
        state.log.push(request);
        drop(state);

        let Reply {
            status,
            headers,
            body,
            sent,
        } = reply;
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status} X\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
        );
        stream
            .write_all(&[head.as_bytes(), &body[..sent.min(length)]].concat())
            .ok()
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let mut lines = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let header = |line: String| {
        line.split_once(": ")
            .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    };
    let headers: HashMap<_, _> = lines.filter_map(header).collect();
    let length = headers
        .get("content-length")
        .map_or(0, |length| length.parse().unwrap());
    let body = std::io::read_to_string(reader.take(length)).ok()?;
    Some(Request {
        method: words.next()?,
        path: words.next()?,
        headers,
        body,
    })
}
