//! Carries ssh's questions to the running kbundle, and the answers back, over a private socket.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    path::Path,
};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::denial::Denial;

/// Holds the socket's path when ssh runs kbundle as its askpass program.
pub const ASKPASS_VARIABLE: &str = "KBUNDLE_ASKPASS_SOCKET";

/// What kbundle does as ssh's askpass program.
pub fn askpass(socket: &Path, prompt: &[u8]) -> io::Result<()> {
    // ssh only wants this shown, such as "touch your security key".
    if std::env::var_os("SSH_ASKPASS_PROMPT").is_some_and(|kind| kind == "none") {
        return Ok(());
    }
    let mut stream = std::os::unix::net::UnixStream::connect(socket)?;
    stream.write_all(prompt)?;
    stream.shutdown(Shutdown::Write)?;
    let mut answer = Vec::new();
    if stream.read_to_end(&mut answer)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    io::stdout().write_all(&answer)
}

pub async fn serve(
    mut stream: tokio::net::UnixStream,
    answer: impl AsyncFnOnce(&str) -> Result<String, Denial>,
) -> Result<(), Denial> {
    let broken = |error| Denial::Unreachable(format!("answering ssh: {error}"));
    let mut prompt = Vec::new();
    stream.read_to_end(&mut prompt).await.map_err(broken)?;
    let answer = answer(&String::from_utf8_lossy(&prompt)).await?;
    stream
        .write_all(format!("{answer}\n").as_bytes())
        .await
        .map_err(broken)
}
