//! The conversation with the operator: frames in, frames out, and an end when the operator is gone.

use std::{
    fs,
    io::{self, Read, Write},
    os::fd::AsFd,
    path::PathBuf,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::Digest;
use kbundle_protocol::{
    AgentError, ErrorKind, Request,
    frame::{self, Attachment, End, Envelope, Keys, Offer, Outcome, PublicKey},
};

use super::{reply::KEYS, session::Session};
use crate::{
    host::{command, own_program},
    store::Store,
};

#[derive(clap::Args)]
pub struct Flags {
    /// Printed once the agent listens, to set it apart from what shells print
    marker: String,
    /// The SHA-256 that this program must have
    digest: String,
    store: PathBuf,
    /// A directory that holds only this program, to be removed at once
    #[arg(long)]
    temporary: Option<PathBuf>,
}

pub fn run(flags: Flags) -> Result<()> {
    let own = own_program::digest();
    if let Some(directory) = &flags.temporary {
        fs::remove_dir_all(directory).context("removing the agent's temporary copy")?;
    }
    let digest = Digest::from_hex(&flags.digest)?;
    ensure!(own? == digest, "this copy of the agent is damaged");
    rustix::process::umask(0o022.into());
    std::env::set_current_dir("/")?;

    let session = Arc::new(Session::new(Store::at(flags.store), digest));
    // Rust's stdout is line-buffered, which would cut frames at every newline byte.
    let output = Arc::new(Mutex::new(fs::File::from(
        io::stdout().as_fd().try_clone_to_owned()?,
    )));
    let offer = Offer::new()?;
    let ready = format!("\n{} ready {}\n", flags.marker, hex::encode(offer.public));
    send(&output, ready.as_bytes());

    // With room for whole chunks, sshd moves packs in far fewer steps. Under sudo, this may be no pipe.
    rustix::pipe::fcntl_setpipe_size(io::stdin(), 1 << 20).ok();
    let heard = Arc::new(Mutex::new(Instant::now()));
    watch(heard.clone(), output.clone());
    let mut input = Heard {
        inner: io::stdin().lock(),
        at: heard,
    };
    let keys = agree(offer, &mut input).unwrap_or_else(|error| end(error));
    let keys = KEYS.get_or_init(|| keys);
    let (unpacks, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
    thread::spawn(move || queue.into_iter().for_each(|unpack| unpack()));
    loop {
        match read_request(keys, &mut input) {
            Ok(None) => {}
            Ok(Some((Envelope { id, body }, attachment))) => {
                // A pack's chunks must land in order, and packs are unpacked in order. All else may overlap.
                let is_write = matches!(body, Request::WritePack(_) | Request::WritePiece(_));
                let is_unpack = matches!(body, Request::Unpack(_));
                let (session, output) = (session.clone(), output.clone());
                let answer = move || reply(keys, &output, id, session.answer(body, &attachment));
                if is_write {
                    answer()
                } else if is_unpack {
                    unpacks
                        .send(Box::new(answer))
                        .unwrap_or_else(|_| command::exit(1))
                } else {
                    drop(thread::spawn(answer))
                }
            }
            Err(error) => end(error),
        }
    }
}

fn end(error: io::Error) -> ! {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        command::exit(0)
    }
    eprintln!("kbundle-agent: reading a request: {error}");
    command::exit(1)
}

/// The operator's key comes before the first frame.
fn agree(offer: Offer, input: &mut impl Read) -> io::Result<Keys> {
    let mut operator = PublicKey::default();
    input.read_exact(&mut operator)?;
    offer.agree(End::Agent, &operator)
}

/// `None` is a heartbeat.
fn read_request(
    keys: &Keys,
    input: &mut impl Read,
) -> io::Result<Option<(Envelope<Request>, Vec<u8>)>> {
    let mut header = [0; frame::HEADER_SIZE];
    input.read_exact(&mut header)?;
    let (message, attachment) = frame::lengths(header)?;
    let (mut message, mut attachment) = (vec![0; message], vec![0; attachment]);
    input.read_exact(&mut message)?;
    input.read_exact(&mut attachment)?;
    if message.is_empty() {
        return Ok(None);
    }
    frame::decode(keys, &message, attachment).map(Some)
}

fn reply(keys: &Keys, output: &Mutex<fs::File>, id: u64, result: Result<serde_json::Value>) {
    let encode = |body: Outcome| frame::encode(keys, Envelope { id, body }, Attachment::Plain(&[]));
    let frame = encode(result.map_err(for_the_wire))
        .or_else(|error| encode(Err(for_the_wire(error.into()))));
    match frame {
        Ok(frame) => send(output, &frame),
        Err(_) => command::exit(1),
    }
}

fn send(output: &Mutex<fs::File>, bytes: &[u8]) {
    if !output
        .lock()
        .is_ok_and(|mut output| output.write_all(bytes).is_ok())
    {
        command::exit(0);
    }
}

/// Two threads, because writing to a cut connection can block for good.
fn watch(heard: Arc<Mutex<Instant>>, output: Arc<Mutex<fs::File>>) {
    thread::spawn(move || {
        loop {
            thread::sleep(frame::HEARTBEAT);
            send(&output, &frame::HEARTBEAT_FRAME);
        }
    });
    thread::spawn(move || {
        while heard.lock().is_ok_and(|at| at.elapsed() < frame::SILENCE) {
            thread::sleep(frame::HEARTBEAT);
        }
        command::exit(1)
    });
}

/// Notes when bytes last came, so that a large frame on a slow link is not taken for silence.
struct Heard<R> {
    inner: R,
    at: Arc<Mutex<Instant>>,
}

impl<R: Read> Read for Heard<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        if let Ok(mut at) = self.at.lock() {
            *at = Instant::now();
        }
        Ok(count)
    }
}

fn for_the_wire(error: anyhow::Error) -> AgentError {
    let wrapped = || error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref();
    let typed = error.downcast_ref::<AgentError>().or_else(wrapped);
    let is_full = error
        .chain()
        .filter_map(|it| it.downcast_ref::<io::Error>())
        .any(|it| it.kind() == io::ErrorKind::StorageFull);
    let untyped = if is_full {
        ErrorKind::NoSpace
    } else {
        ErrorKind::Other
    };
    AgentError::new(typed.map_or(untyped, |it| it.kind), error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_its_kind_through_io_and_context() {
        let corrupt = || AgentError::new(ErrorKind::Corrupt, "it rotted");
        for error in [
            anyhow::Error::from(corrupt()),
            io::Error::other(corrupt()).into(),
        ] {
            let sent = for_the_wire(error.context("installing"));
            assert_eq!(
                (sent.kind, sent.message.expose()),
                (ErrorKind::Corrupt, "installing: it rotted")
            );
        }
    }
}
