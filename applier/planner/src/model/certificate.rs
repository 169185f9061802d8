//! One certificate on one host, judged by that host's clock.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow};
use kbundle_protocol::{CertificateUse, HostCertificate};
use serde::Serialize;
use x509_parser::{parse_x509_certificate, public_key::PublicKey};

use crate::text;

const NOTICE: i64 = 30 * 24 * 60 * 60;

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Certificate {
    pub host: String,
    pub name: String,
    pub purpose: CertificateUse,
    pub path: PathBuf,
    pub state: State,
    /// RFC 3339.
    pub expires: Option<String>,
    pub seconds_left: Option<i64>,
    /// Why it is unreadable.
    pub error: Option<String>,
    /// A kubelet signed it for itself, and makes another when it is gone.
    #[serde(skip)]
    pub is_kubelets_own: bool,
    /// Of its key, as kubeadm's `encryptionAlgorithm` names it.
    #[serde(skip)]
    pub algorithm: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Valid,
    Expiring,
    Expired,
    NotYetValid,
    Unreadable,
}

impl State {
    /// A kubelet replaces its certificate before the last tenth of its life, however short that is.
    fn at(now: i64, start: i64, end: i64, life: i64) -> Self {
        if now > end {
            Self::Expired
        } else if now < start {
            Self::NotYetValid
        } else if end - now < NOTICE.min(life.min(end - start) / 10) {
            Self::Expiring
        } else {
            Self::Valid
        }
    }
}

impl Certificate {
    /// Reads a certificate. `now` is by the host's clock.
    pub fn new(host: &str, found: &HostCertificate, now: SystemTime) -> Self {
        let mut certificate = Self {
            host: host.to_owned(),
            name: found.name.clone(),
            purpose: found.purpose,
            path: found.path.clone(),
            state: State::Unreadable,
            expires: None,
            seconds_left: None,
            error: None,
            is_kubelets_own: false,
            algorithm: None,
        };
        let now = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs_f64();
        certificate.error = certificate
            .read(found, now.ceil() as i64)
            .err()
            .map(|error| format!("{error:#}"));
        certificate
    }

    fn read(&mut self, found: &HostCertificate, now: i64) -> Result<()> {
        let der = found.der.as_ref().map_err(|error| anyhow!("{error}"))?;
        let (_, parsed) = parse_x509_certificate(der)
            .with_context(|| format!("reading {}", found.path.display()))?;
        let validity = parsed.validity();
        let (start, end) = (
            validity.not_before.timestamp(),
            validity.not_after.timestamp(),
        );
        self.state = State::at(
            now,
            start,
            end,
            found.life.map_or(i64::MAX, |it| it.as_secs() as i64),
        );
        self.seconds_left = Some(end - now);
        self.expires = Some(text::timestamp(
            SystemTime::UNIX_EPOCH + Duration::from_secs(end.max(0).unsigned_abs()),
        ));
        let mut issuers = parsed
            .issuer()
            .iter_common_name()
            .filter_map(|name| name.as_str().ok());
        self.is_kubelets_own = self.purpose == CertificateUse::KubeletServing
            && issuers.any(|name| name.contains("-ca@"));
        self.algorithm = match parsed.public_key().parsed() {
            Ok(PublicKey::RSA(key)) => Some(format!("RSA-{}", key.key_size())),
            Ok(PublicKey::EC(key)) => Some(format!("ECDSA-P{}", key.key_size())),
            _ => None,
        };
        Ok(())
    }

    /// When the first certificate of a PEM text expires.
    pub fn end_of(pem: &[u8]) -> Result<SystemTime> {
        let (_, block) = x509_parser::pem::parse_x509_pem(pem)?;
        let end = block.parse_x509()?.validity().not_after.timestamp();
        Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(end.max(0).unsigned_abs()))
    }

    /// Whether nothing can be done with it any more.
    pub fn has_lapsed(&self) -> bool {
        matches!(self.state, State::Expired | State::Unreadable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 24 * 60 * 60;

    #[test]
    fn notice_is_thirty_days_or_a_tenth_of_a_short_life() {
        let year = |day| State::at(day * DAY, 0, 365 * DAY, i64::MAX);
        assert_eq!(
            [-1, 334, 336, 366].map(year),
            [
                State::NotYetValid,
                State::Valid,
                State::Expiring,
                State::Expired
            ]
        );
        // It has the start of a CA that is much older.
        assert_eq!(State::at(300 * DAY, 0, 301 * DAY, DAY), State::Valid);
        assert_eq!(State::at(DAY * 8 / 10, 0, DAY, i64::MAX), State::Valid);
        assert_eq!(State::at(DAY * 19 / 20, 0, DAY, i64::MAX), State::Expiring);
    }

    #[test]
    fn other_bytes_are_unreadable_and_say_where() {
        let found = HostCertificate {
            name: "apiserver".to_owned(),
            purpose: CertificateUse::ControlPlane,
            path: "/pki/apiserver.crt".into(),
            der: Ok(vec![0x30, 0x82, 0xff, 0xff, 1]),
            life: None,
        };
        let certificate = Certificate::new("cp1", &found, SystemTime::now());
        assert!(certificate.has_lapsed());
        assert!(certificate.error.unwrap().contains("/pki/apiserver.crt"));
    }
}
