//! Moves a large file a piece at a time, with a few pieces on their way.

use std::{collections::VecDeque, ops::Range, time::Duration};

use anyhow::Result;

pub const SIZE: u64 = 512 << 10;
/// Pieces on their way. That fills OpenSSH's own window, and bounds memory.
pub const WINDOW: usize = 6;
/// For each piece.
pub const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Has `start` queue a call for the piece at each offset, and gives the replies to `finish` in order.
pub async fn transfer<T, F: Future<Output = Result<T>>>(
    bytes: Range<u64>,
    start: impl Fn(u64) -> Result<F>,
    mut finish: impl FnMut(u64, T) -> Result<()>,
) -> Result<()> {
    let (mut offsets, mut pending) = (bytes.step_by(SIZE as usize), VecDeque::new());
    loop {
        for offset in offsets.by_ref().take(WINDOW - pending.len()) {
            pending.push_back((offset, start(offset)?));
        }
        match pending.pop_front() {
            Some((offset, reply)) => finish(offset, reply.await?)?,
            None => return Ok(()),
        }
    }
}
