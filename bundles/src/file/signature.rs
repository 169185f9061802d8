//! Detached OpenSSH signatures. `ssh-keygen` makes and checks them, so every key type, agent,
//! certificate and `allowed_signers` option means here what it means at the gate.

use std::{
    fs::File,
    io::{self, BufReader, Read, Write},
    path::{Path, PathBuf},
    process::{self, Command, Stdio},
    thread,
};

use super::{Bundle, Error, Output, Problem, framing, suffixed};
use crate::{Hasher, printable};

const NAMESPACE: &str = "kbundle";

impl Bundle {
    /// Opens a bundle only if one of `allowed_signers` signed it, and says who.
    pub fn open_signed(path: &Path, allowed_signers: &Path) -> Result<(Self, String), Error> {
        let bundle = Self::open(path)?;
        let signer = bundle.check_signature(allowed_signers)?;
        Ok((bundle, signer))
    }

    pub fn signature_path(&self) -> PathBuf {
        suffixed(self.path(), ".sig")
    }

    /// Signs with a private key's file, or with the agent's key for a public key's file.
    pub fn sign(&self, key: &Path) -> Result<PathBuf, Error> {
        File::open(key).map_err(|error| Problem::Io(error).at(key))?;
        let signed = self.feed(keygen("sign").args(["-q", "-n", NAMESPACE, "-f"]).arg(key))?;
        if !signed.status.success() {
            let problem = format!(
                "can't sign with this key: {}; give a private key, or a public key that ssh-agent holds",
                complaint(&signed),
            );
            return Err(Problem::Signature(problem).at(key));
        }
        let path = self.signature_path();
        Output::replace(&path, &signed.stdout).map_err(|error| Problem::Io(error).at(&path))?;
        Ok(path)
    }

    fn check_signature(&self, signers: &Path) -> Result<String, Error> {
        let refused = |problem: String| Problem::Signature(problem).at(self.path());
        let allowed = std::fs::read(signers).map_err(|error| Problem::Io(error).at(signers))?;
        let signature = self.signature_path();
        if !signature.is_file() {
            return Err(refused(format!(
                "not signed: {} is missing; copy it with the bundle, or make it with `kbundle sign`",
                signature.display(),
            )));
        }
        let against = |operation, signers: &Path| {
            let mut command = keygen(operation);
            command.arg("-f").arg(signers).arg("-s").arg(&signature);
            command
        };
        // It stops at the first line that has the key, whatever that line allows.
        let (mut principals, mut reason) = (String::new(), "it lists nobody".to_owned());
        for line in allowed.split_inclusive(|&byte| byte == b'\n') {
            let mut find = against("find-principals", Path::new("/dev/stdin"));
            let found = fed(&mut find, line).map_err(cannot_run)?;
            match found.status.success() {
                true => principals += &String::from_utf8_lossy(&found.stdout),
                false => reason = complaint(&found),
            }
        }
        if principals.is_empty() {
            let signers = signers.display();
            return Err(refused(format!(
                "not signed by anyone in {signers} (ssh-keygen: {reason})"
            )));
        }
        for principal in principals.lines() {
            let checked =
                self.feed(against("verify", signers).args(["-n", NAMESPACE, "-I", principal]))?;
            if checked.status.success() {
                return Ok(printable(principal));
            }
            reason = complaint(&checked);
        }
        Err(refused(format!(
            "{} does not hold for it: the bundle was altered or built again after signing, \
             or the key may not sign bundles (ssh-keygen: {reason})",
            signature.display(),
        )))
    }

    /// Runs a command with the whole file as its input.
    fn feed(&self, command: &mut Command) -> Result<process::Output, Error> {
        let mut child = command.stdin(Stdio::piped()).spawn().map_err(cannot_run)?;
        let input = child.stdin.take();
        thread::scope(|scope| {
            let output = scope.spawn(|| child.wait_with_output());
            let sent = input.map_or(Ok(()), |mut input| self.send(&mut input));
            let output = output
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let output = output.map_err(cannot_run)?;
            match sent {
                // The pipe broke because the command gave up, and it has said why.
                Err(Error {
                    problem: Problem::Io(error),
                    ..
                }) if error.kind() == io::ErrorKind::BrokenPipe && !output.status.success() => {
                    Ok(output)
                }
                sent => sent.map(|()| output),
            }
        })
    }

    /// Sends the index and contents from memory, so that a signature covers the very ones in use
    /// even if the file changes. They in turn fix every pack's digest.
    fn send(&self, to: &mut impl Write) -> Result<(), Error> {
        let failed = |error| Problem::Io(error).at(self.path());
        to.write_all(&self.head).map_err(failed)?;
        for pack in self.packs() {
            let size = pack.compressed.size;
            let header = framing::header(&framing::pack_name(pack), size);
            let mut bytes = Hasher::new(self.pack_reader(pack, 0)?);
            let entry = header.chain(&mut bytes).chain(framing::padding(size));
            io::copy(&mut BufReader::with_capacity(1 << 16, entry), to).map_err(failed)?;
            self.compare_pack(pack, bytes.finish().0)?;
        }
        to.write_all(&framing::TRAILER).map_err(failed)
    }
}

fn keygen(operation: &str) -> Command {
    let mut command = Command::new("ssh-keygen");
    command.args(["-Y", operation]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn cannot_run(error: io::Error) -> Error {
    let problem =
        format!("can't run it: {error}; signatures need the OpenSSH client, 8.2 or later");
    Problem::Signature(problem).at("ssh-keygen")
}

fn complaint(output: &process::Output) -> String {
    let text = String::from_utf8_lossy(&output.stderr);
    let lines = text
        .lines()
        .map(|line| line.trim_matches(['@', ' ', '\r', '.']));
    printable(&Vec::from_iter(lines.filter(|line| !line.is_empty())).join("; "))
}

fn fed(command: &mut Command, line: &[u8]) -> io::Result<process::Output> {
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    // If it stops reading, its output says why.
    if let Some(mut input) = child.stdin.take() {
        input.write_all(line).ok();
    }
    child.wait_with_output()
}
