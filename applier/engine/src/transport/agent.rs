//! The operator's end of the conversation with one agent.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use kbundle_protocol::{
    AgentError, Call, Journal, PodLogs, Request,
    frame::{self, Attachment, Envelope, Keys},
};
use serde_json::value::RawValue;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::timeout,
};

/// Only the caller knows the type of its reply.
type Outcome = Result<Box<RawValue>, AgentError>;

const USUAL_TIME_LIMIT: Duration = Duration::from_secs(180);

#[derive(Debug, Clone, thiserror::Error)]
#[error("the connection to the host was lost: {0}")]
pub struct Disconnected(String);

#[derive(Default)]
struct Calls {
    count: u64,
    waiting: HashMap<u64, oneshot::Sender<Outcome>>,
    ended: Option<Disconnected>,
}

#[derive(Clone, Default)]
struct SharedCalls(Arc<Mutex<Calls>>);

impl SharedCalls {
    fn lock(&self) -> MutexGuard<'_, Calls> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Agent {
    keys: Keys,
    frames: mpsc::UnboundedSender<Vec<u8>>,
    calls: SharedCalls,
    listener: JoinHandle<()>,
}

impl Agent {
    pub fn new(
        Streams {
            input,
            output,
            errors,
        }: Streams,
        keys: Keys,
    ) -> Self {
        let (frames, queue) = mpsc::unbounded_channel();
        let calls = SharedCalls::default();
        tokio::spawn(speak(input, queue));
        let listener = tokio::spawn(listen(output, errors, keys.clone(), calls.clone()));
        Self {
            keys,
            frames,
            calls,
            listener,
        }
    }

    pub async fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        self.send(call, &[], USUAL_TIME_LIMIT).await
    }

    /// Makes a call without a time limit. It is queued at once, and a lost connection still ends it.
    pub fn call_at_length<C: Call>(
        &self,
        call: C,
    ) -> impl Future<Output = Result<C::Reply>> + use<C> {
        self.send(call, &[], Duration::MAX)
    }

    /// Queues the request at once, so that calls reach the agent in the order they were made.
    pub fn send<C: Call>(
        &self,
        call: C,
        attachment: &[u8],
        limit: Duration,
    ) -> impl Future<Output = Result<C::Reply>> + use<C> {
        self.request(call, Attachment::Plain(attachment), limit)
    }

    /// Like [`Self::send`], for an attachment that holds secrets.
    pub fn send_sealed<C: Call>(
        &self,
        call: C,
        attachment: &[u8],
        limit: Duration,
    ) -> impl Future<Output = Result<C::Reply>> + use<C> {
        self.request(call, Attachment::Sealed(attachment), limit)
    }

    fn request<C: Call>(
        &self,
        call: C,
        attachment: Attachment,
        limit: Duration,
    ) -> impl Future<Output = Result<C::Reply>> + use<C> {
        let queued = self.queue(call.into(), attachment);
        let (keys, calls) = (self.keys.clone(), self.calls.clone());
        async move {
            let late = |_| anyhow!("it did not finish within {} seconds", limit.as_secs());
            match timeout(limit, queued?).await.map_err(late)? {
                Ok(Ok(reply)) => Ok(frame::decode_reply(&keys, reply.get())?),
                Ok(Err(failure)) => Err(failure.into()),
                Err(_) => Err(calls
                    .lock()
                    .ended
                    .clone()
                    .unwrap_or(Disconnected("closed".to_owned()))
                    .into()),
            }
        }
    }

    fn queue(&self, body: Request, attachment: Attachment) -> Result<oneshot::Receiver<Outcome>> {
        let mut calls = self.calls.lock();
        if let Some(ended) = &calls.ended {
            return Err(ended.clone().into());
        }
        calls.count += 1;
        let id = calls.count;
        let (reply, replied) = oneshot::channel();
        // If the speaker has ended, so does the listener, which fails every waiting call.
        self.frames
            .send(frame::encode(
                &self.keys,
                Envelope { id, body },
                attachment,
            )?)
            .ok();
        calls.waiting.insert(id, reply);
        Ok(replied)
    }

    /// A service's last lines, to explain a failure. A host that cannot say gives none.
    pub async fn journal(&self, unit: &str) -> String {
        let lines = self
            .call(Journal {
                unit: unit.to_owned(),
            })
            .await;
        lines.map(|it| it.expose().to_owned()).unwrap_or_default()
    }

    /// The same for the system pods whose names start so.
    pub async fn pod_logs(&self, prefixes: &[&str]) -> String {
        let prefixes = prefixes.iter().map(|&it| it.to_owned()).collect();
        let lines = self.call(PodLogs { prefixes }).await;
        lines.map(|it| it.expose().to_owned()).unwrap_or_default()
    }

    pub fn check_connected(&self) -> Result<(), Disconnected> {
        self.calls.lock().ended.clone().map_or(Ok(()), Err)
    }

    /// Ends the stream and waits briefly for the agent to go, so that its lock is free for the next run.
    pub async fn close(self) {
        drop(self.frames);
        timeout(Duration::from_secs(2), self.listener).await.ok();
    }
}

async fn speak(
    mut input: impl AsyncWrite + Unpin,
    mut queue: mpsc::UnboundedReceiver<Vec<u8>>,
) -> io::Result<()> {
    loop {
        match timeout(frame::HEARTBEAT, queue.recv()).await {
            Ok(Some(frame)) => input.write_all(&frame).await?,
            Ok(None) => return Ok(()),
            Err(_) => input.write_all(&frame::HEARTBEAT_FRAME).await?,
        }
    }
}

async fn listen(
    output: impl AsyncRead + Unpin,
    errors: impl AsyncRead + Unpin,
    keys: Keys,
    calls: SharedCalls,
) {
    let Err(error) = receive(output, &keys, &calls).await;
    let mut last_words = Vec::new();
    timeout(
        Duration::from_millis(100),
        errors.take(2000).read_to_end(&mut last_words),
    )
    .await
    .ok();
    let cause = match (String::from_utf8_lossy(&last_words).trim(), error.kind()) {
        ("", io::ErrorKind::UnexpectedEof) => "it was closed".to_owned(),
        ("", _) => error.to_string(),
        (words, _) => words.to_owned(),
    };
    let mut calls = calls.lock();
    calls.ended = Some(Disconnected(cause));
    calls.waiting.clear();
}

async fn receive(
    mut output: impl AsyncRead + Unpin,
    keys: &Keys,
    calls: &SharedCalls,
) -> io::Result<std::convert::Infallible> {
    loop {
        let mut header = [0; frame::HEADER_SIZE];
        fill(&mut output, &mut header).await?;
        let (message, attachment) = frame::lengths(header)?;
        let mut bytes = vec![0; message + attachment];
        fill(&mut output, &mut bytes).await?;
        if message > 0 {
            let Envelope { id, body } = frame::decode_outcome(keys, &bytes[..message])?;
            if let Some(reply) = calls.lock().waiting.remove(&id) {
                // The caller may have given up.
                reply.send(body).ok();
            }
        }
    }
}

async fn fill(output: &mut (impl AsyncRead + Unpin), mut buffer: &mut [u8]) -> io::Result<()> {
    while !buffer.is_empty() {
        let silent = |_| {
            io::Error::other(format!(
                "it was silent for {} seconds",
                frame::SILENCE.as_secs()
            ))
        };
        match timeout(frame::SILENCE, output.read(buffer))
            .await
            .map_err(silent)??
        {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => buffer = &mut buffer[count..],
        }
    }
    Ok(())
}

pub struct Streams {
    pub input: Box<dyn AsyncWrite + Send + Unpin>,
    pub output: BufReader<Box<dyn AsyncRead + Send + Unpin>>,
    pub errors: Box<dyn AsyncRead + Send + Unpin>,
}

impl Streams {
    pub fn new(
        input: Option<impl AsyncWrite + Send + Unpin + 'static>,
        output: Option<impl AsyncRead + Send + Unpin + 'static>,
        errors: Option<impl AsyncRead + Send + Unpin + 'static>,
    ) -> anyhow::Result<Self> {
        let ((input, output), errors) = input
            .zip(output)
            .zip(errors)
            .context("the shell has no streams")?;
        Ok(Self {
            input: Box::new(input),
            output: BufReader::new(Box::new(output)),
            errors: Box::new(errors),
        })
    }
}

#[cfg(test)]
mod tests {
    use kbundle_bundles::Blob;
    use kbundle_protocol::{
        WritePack,
        frame::{End, Offer},
    };

    use super::*;

    #[tokio::test]
    async fn an_attachment_is_sealed_only_on_request() {
        const PIECE: &str = "a piece of etcd";
        let (own, other) = (Offer::new().unwrap(), Offer::new().unwrap());
        let public = own.public;
        let keys = own.agree(End::Operator, &other.public).unwrap();
        let host_keys = other.agree(End::Agent, &public).unwrap();
        let (near, mut host) = tokio::io::duplex(4096);
        let (output, input) = tokio::io::split(near);
        let streams = Streams::new(Some(input), Some(output), Some(tokio::io::empty()));
        let agent = Agent::new(streams.unwrap(), keys);
        let pack = Blob::of_reader(PIECE.as_bytes()).unwrap();
        let call = WritePack { pack, offset: 0 };

        let _replies = (
            agent.send(call.clone(), PIECE.as_bytes(), USUAL_TIME_LIMIT),
            agent.send_sealed(call, PIECE.as_bytes(), USUAL_TIME_LIMIT),
        );

        for is_readable in [true, false] {
            let mut header = [0; frame::HEADER_SIZE];
            fill(&mut host, &mut header).await.unwrap();
            let (message, attachment) = frame::lengths(header).unwrap();
            let mut bytes = vec![0; message + attachment];
            fill(&mut host, &mut bytes).await.unwrap();
            let text = String::from_utf8_lossy(&bytes);
            assert!(text.contains("WritePack"), "{text}");
            assert_eq!(text.contains(PIECE), is_readable, "{text}");
            let attachment = bytes.split_off(message);
            let (_, arrived) = frame::decode::<Request>(&host_keys, &bytes, attachment).unwrap();
            assert_eq!(arrived, PIECE.as_bytes());
        }
    }
}
