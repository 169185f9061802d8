//! How the builder tells what it is doing, without knowing how that is shown.

use std::io::{self, Read};

pub trait Observer: Sync {
    /// Starts work on some bytes. It ends when the task is dropped.
    fn task(&self, label: &str, total: Option<u64>) -> Box<dyn Task>;
    fn warn(&self, message: &str);
    fn detail(&self, message: &str);
}

pub trait Task: Sync {
    fn advance(&self, bytes: u64);
}

/// A reader that advances a task.
pub struct Tracked<'a, R>(pub R, pub &'a dyn Task);

impl<R: Read> Read for Tracked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0
            .read(buffer)
            .inspect(|read| self.1.advance(*read as u64))
    }
}
