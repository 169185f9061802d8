//! Backups in age's format, which the `age` program opens too.

use std::{
    fs::{self, File},
    io::{self, BufReader, Seek},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use age::{Decryptor, Encryptor, Identity, IdentityFile, Recipient, pq, ssh, x25519};
use anyhow::{Context, Result, bail, ensure};

const MAGIC: &[u8] = b"age-encryption.org/";

/// `None` without recipients.
#[expect(deprecated, reason = "these are the keys that sites have")]
pub fn encryptor(recipients: &[String]) -> Result<Option<Encryptor>> {
    let parse = |(place, text): (usize, &String)| -> Result<Box<dyn Recipient>> {
        let text = text.trim();
        match (
            text.parse::<x25519::Recipient>(),
            text.parse::<ssh::Recipient>(),
            text.parse::<pq::Recipient>(),
        ) {
            (Ok(key), ..) => Ok(Box::new(key)),
            (_, Ok(key), _) => Ok(Box::new(key)),
            (.., Ok(key)) => Ok(Box::new(key)),
            // It is not quoted, since it may be a private key.
            _ => bail!(
                "entry {} of `recipients` under [backup] is no public key: give age1…, ssh-ed25519 …, or ssh-rsa … of 2048 bits or more",
                place + 1
            ),
        }
    };
    let keys = recipients
        .iter()
        .enumerate()
        .map(parse)
        .collect::<Result<Vec<_>>>()?;
    Ok((!keys.is_empty())
        .then(|| Encryptor::with_recipients(keys.iter().map(|it| &**it)))
        .transpose()?)
}

fn identities(path: &Path) -> Result<Vec<Box<dyn Identity + Send + Sync>>> {
    let text = fs::read(path)?;
    match ssh::Identity::from_buffer(&text[..], None) {
        Ok(key @ ssh::Identity::Unencrypted(_)) => Ok(vec![Box::new(key)]),
        Ok(_) => bail!(
            "it has a passphrase, or is of a kind that age does not take: decrypt the backup with `age -d`"
        ),
        Err(_) => Ok(IdentityFile::from_buffer(&text[..])
            .ok()
            .context("it is no private key of age's or SSH's")?
            .into_identities()?),
    }
}

/// The file itself, unless it is encrypted. Then its content, in a temporary file without a name.
pub fn decrypted(file: File, keys: &[PathBuf]) -> Result<File> {
    let mut start = [0; MAGIC.len()];
    if file.read_exact_at(&mut start, 0).is_err() || start != MAGIC {
        return Ok(file);
    }
    ensure!(
        !keys.is_empty(),
        "it is encrypted: pass --identity with the private key of one of its recipients"
    );
    let read =
        |path: &PathBuf| identities(path).with_context(|| format!("reading {}", path.display()));
    let keys = keys.iter().map(read).collect::<Result<Vec<_>>>()?;
    let keys = keys.iter().flatten().map(|it| &**it as &dyn Identity);
    let mut reader = Decryptor::new_buffered(BufReader::new(file))?
        .decrypt(keys)
        .context("no --identity opens it")?;
    let mut plain = tempfile::tempfile()?;
    io::copy(&mut reader, &mut plain).context("decrypting it into the temporary directory")?;
    plain.rewind()?;
    Ok(plain)
}
