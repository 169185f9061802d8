//! When a certificate ends, and whether it is time to renew it.

use std::time::{Duration, SystemTime};

#[derive(Debug, Clone, Copy)]
pub struct Validity {
    pub ends: SystemTime,
    pub life: Duration,
}

/// A DER element's content, and what follows the element.
fn element(der: &[u8]) -> Option<(&[u8], &[u8])> {
    let [_, first, rest @ ..] = der else {
        return None;
    };
    let (digits, rest) = rest.split_at_checked(first.checked_sub(0x80).unwrap_or(0).into())?;
    let long = digits.iter().try_fold(0usize, |sum, &digit| {
        sum.checked_mul(256)?.checked_add(digit.into())
    })?;
    rest.split_at_checked(if digits.is_empty() {
        (*first).into()
    } else {
        long
    })
}

pub fn end_of(certificate: &[u8]) -> Option<SystemTime> {
    let mut fields = element(element(certificate)?.0)?.0;
    // The version, if it has one, the serial number, the algorithm and the issuer.
    for _ in 0..if fields.first() == Some(&0xa0) { 4 } else { 3 } {
        fields = element(fields)?.1;
    }
    let time = str::from_utf8(element(element(element(fields)?.0)?.1)?.0).ok()?;
    let century = match time.len() {
        13 if time < "50" => "20",
        13 => "19",
        _ => "",
    };
    let mut time = format!("{century}{time}");
    time.insert(Some(8).filter(|&at| time.is_char_boundary(at))?, 'T');
    kbundle_protocol::backup::unstamp(&time)
}

impl Validity {
    /// kubeadm gives a certificate its CA's start, so its life is taken from the `period` that new ones get, or from when its file was `written`.
    pub fn of(certificate: &[u8], written: SystemTime, period: Duration) -> Option<Self> {
        let ends = end_of(certificate)?;
        Some(Self {
            ends,
            life: ends.duration_since(written).unwrap_or_default().max(period),
        })
    }

    /// Whether no more than one of so many parts of its life is left.
    pub fn is_in_last(self, parts: u32) -> bool {
        self.left() <= self.life / parts
    }

    pub fn is_due(self) -> bool {
        self.is_in_last(3)
    }

    pub fn left(self) -> Duration {
        self.ends
            .duration_since(SystemTime::now())
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 60 * 60);

    fn certificate(year: i32) -> Vec<u8> {
        let mut parameters = rcgen::CertificateParams::default();
        parameters.not_after = rcgen::date_time_ymd(year, 2, 3);
        parameters
            .self_signed(&rcgen::KeyPair::generate().unwrap())
            .unwrap()
            .der()
            .to_vec()
    }

    #[test]
    fn both_forms_of_a_date_are_read_and_damage_is_no_panic() {
        for year in [1999, 2049, 2050] {
            let (der, wanted) = (certificate(year), format!("{year}-02-03T00:00:00Z"));
            assert_eq!(end_of(&der), humantime::parse_rfc3339(&wanted).ok());
            for place in 0..der.len() {
                assert_eq!(end_of(&der[..place]), None);
                for byte in [0, 0x7f, 0x88, 0xc3, 0xff] {
                    end_of(&[&der[..place], &[byte], &der[place + 1..]].concat());
                }
            }
        }
    }

    #[test]
    fn it_is_due_with_a_third_left_however_old_its_ca_or_new_its_file() {
        let der = certificate(2100);
        let (now, left) = (
            SystemTime::now(),
            Validity::of(&der, SystemTime::now(), DAY).unwrap().left(),
        );
        let is_due = |written, period| Validity::of(&der, written, period).unwrap().is_due();
        assert!(!is_due(now, left * 3 - DAY) && is_due(now, left * 3 + DAY));
        // The period was made shorter since.
        assert!(!is_due(now - left, DAY) && is_due(now - left * 3, DAY));
    }
}
