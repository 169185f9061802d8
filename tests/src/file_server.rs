//! Serves release files over HTTP on loopback.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use tiny_http::{Request, Response, Server};

pub struct FileServer(Arc<Server>);

impl FileServer {
    /// Each path is served from the first of `roots` that has it.
    pub fn start(roots: Vec<PathBuf>) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let requests = server.clone();
        thread::spawn(move || {
            for request in requests.incoming_requests() {
                let file = find(&roots, request.url());
                thread::spawn(move || respond(request, file));
            }
        });
        Self(server)
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.0.server_addr())
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        self.0.unblock();
    }
}

fn find(roots: &[PathBuf], url: &str) -> Option<File> {
    if url.contains("..") {
        return None;
    }
    let mut candidates = roots
        .iter()
        .map(|root| root.join(url.trim_start_matches('/')));
    File::open(candidates.find(|path| path.is_file())?).ok()
}

fn respond(request: Request, file: Option<File>) {
    // A client that hangs up early is its own test's business.
    let _ = match file {
        // Upstream sends a Content-Length, however large the file.
        Some(file) => request.respond(Response::from_file(file).with_chunked_threshold(usize::MAX)),
        None => request.respond(Response::empty(404)),
    };
}
