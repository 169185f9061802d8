//! One request and its response on each connection.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::TcpStream,
    time::Duration,
};

use kbundle_bundles::Digest;
use serde_json::{Value, json};
use ureq::http::StatusCode;

const LONGEST_HEAD: usize = 16 << 10;
const READ_TIME: Duration = Duration::from_secs(5);
const WRITE_TIME: Duration = Duration::from_secs(120);

pub struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub query: &'a str,
}

pub struct Response {
    pub status: StatusCode,
    pub media_type: String,
    pub digest: Option<Digest>,
    pub body: Body,
}

pub enum Body {
    Bytes(Vec<u8>),
    File(File),
}

impl Response {
    pub fn json(status: StatusCode, body: Value) -> Self {
        Self {
            status,
            media_type: "application/json".to_owned(),
            digest: None,
            body: Body::Bytes(body.to_string().into_bytes()),
        }
    }

    /// `code` is one of the protocol's.
    pub fn error(status: StatusCode, code: &str, message: &str) -> Self {
        Self::json(
            status,
            json!({"errors": [{"code": code, "message": message}]}),
        )
    }
}

pub fn exchange(
    mut connection: TcpStream,
    answer: impl FnOnce(&Request) -> Response,
) -> io::Result<()> {
    connection.set_read_timeout(Some(READ_TIME))?;
    connection.set_write_timeout(Some(WRITE_TIME))?;
    connection.set_nodelay(true)?;
    let (mut head, mut length) = (vec![0; LONGEST_HEAD], 0);
    loop {
        match connection.read(&mut head[length..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            more => length += more,
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut headers);
        if parsed
            .parse(&head[..length])
            .map_err(io::Error::other)?
            .is_complete()
        {
            let (method, target) = parsed.method.zip(parsed.path).unwrap_or_default();
            let (path, query) = target.split_once('?').unwrap_or((target, ""));
            return send(
                connection,
                answer(&Request {
                    method,
                    path,
                    query,
                }),
                method != "HEAD",
            );
        }
    }
}

fn send(mut connection: TcpStream, response: Response, with_body: bool) -> io::Result<()> {
    let Response {
        status,
        media_type,
        digest,
        body,
    } = response;
    let length = match &body {
        Body::Bytes(bytes) => bytes.len() as u64,
        Body::File(file) => file.metadata()?.len(),
    };
    let digest = digest
        .map(|it| format!("Docker-Content-Digest: {it}\r\n"))
        .unwrap_or_default();
    let head = format!(
        "HTTP/1.1 {status}\r\nConnection: close\r\nDocker-Distribution-API-Version: registry/2.0\r\n\
 Content-Type: {media_type}\r\nContent-Length: {length}\r\n{digest}\r\n"
    );
    connection.write_all(head.as_bytes())?;
    match body {
        _ if !with_body => Ok(()),
        Body::Bytes(bytes) => connection.write_all(&bytes),
        Body::File(mut file) => io::copy(&mut file, &mut connection).map(drop),
    }
}
