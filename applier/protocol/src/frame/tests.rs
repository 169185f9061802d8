use std::collections::BTreeSet;

use super::*;
use crate::{AgentError, ErrorKind, HostFile, Place, Request, Secret};

const TOKEN: &str = "abcdef.0123456789abcdef";

/// The operator's keys, and the agent's.
fn connection() -> (Keys, Keys) {
    let (operator, agent) = (Offer::new().unwrap(), Offer::new().unwrap());
    let publics = (operator.public, agent.public);
    (
        operator.agree(End::Operator, &publics.1).unwrap(),
        agent.agree(End::Agent, &publics.0).unwrap(),
    )
}

fn token() -> Secret {
    TOKEN.to_owned().into()
}

fn files() -> Vec<HostFile> {
    vec![
        HostFile::public("/etc/motd", "welcome".to_owned()),
        HostFile::private("/etc/token", TOKEN.to_owned()),
    ]
}

fn framed(keys: &Keys, body: impl Serialize, attachment: Attachment) -> Vec<u8> {
    encode(keys, Envelope { id: 7, body }, attachment).unwrap()
}

fn unframed<T: DeserializeOwned>(keys: &Keys, frame: &[u8]) -> io::Result<(T, Vec<u8>)> {
    let (header, rest) = frame.split_first_chunk().unwrap();
    let (message, attachment) = lengths(*header).unwrap();
    assert_eq!(rest.len(), message + attachment);
    let (envelope, attachment) = decode(keys, &rest[..message], rest[message..].to_vec())?;
    Ok((envelope.body, attachment))
}

#[test]
fn stray_text_is_no_header() {
    assert!(lengths(*b"Welcome!").is_err());
}

#[test]
fn a_request_shows_all_but_its_secrets() {
    let (operator, agent) = connection();
    let request = Request::from(Place { files: files() });
    let frame = framed(&operator, request, Attachment::Plain(b"a pack"));

    let text = String::from_utf8_lossy(&frame);
    for readable in ["Place", "/etc/token", "welcome", "a pack"] {
        assert!(text.contains(readable), "{text}");
    }
    assert!(!text.contains(TOKEN), "{text}");
    let (Request::Place(call), attachment) = unframed(&agent, &frame).unwrap() else {
        panic!("another call arrived");
    };
    assert_eq!((call.files, &*attachment), (files(), &b"a pack"[..]));
}

#[test]
fn replies_and_failures_are_sealed() {
    let (operator, agent) = connection();
    for outcome in [
        Ok(encode_reply(&agent, token()).unwrap()),
        Err(AgentError::new(ErrorKind::Other, TOKEN)),
    ] {
        let frame = framed(&agent, outcome, Attachment::Plain(&[]));
        assert!(!String::from_utf8_lossy(&frame).contains(TOKEN));
        let arrived = match unframed::<Outcome>(&operator, &frame).unwrap().0 {
            Ok(reply) => decode_reply(&operator, &reply.to_string()).unwrap(),
            Err(failure) => failure.message,
        };
        assert_eq!(arrived, token());
    }
}

#[test]
fn outside_a_frame_a_secret_keeps_the_form_that_hosts_have_digests_of() {
    const STORED: &str = concat!(
        r#"[{"path":"/etc/motd","content":{"Text":{"text":"welcome","mode":420}}},"#,
        r#"{"path":"/etc/token","content":{"Text":{"text":"abcdef.0123456789abcdef","mode":384}}}]"#
    );
    let (operator, _) = connection();
    let frame = framed(&operator, files(), Attachment::Plain(&[]));
    assert!(unframed::<Vec<HostFile>>(&operator, &frame).is_err());

    assert_eq!(serde_json::to_string(&files()).unwrap(), STORED);
    assert_eq!(
        serde_json::from_str::<Vec<HostFile>>(STORED).unwrap(),
        files()
    );
}

#[test]
fn only_the_other_end_of_the_same_connection_opens_a_secret() {
    let ((operator, agent), (_, stranger)) = (connection(), connection());
    let frame = framed(&operator, token(), Attachment::Plain(&[]));
    let opens = |keys| unframed::<Secret>(keys, &frame).is_ok();
    assert_eq!(
        [&agent, &operator, &stranger].map(opens),
        [true, false, false]
    );
}

#[test]
fn no_nonce_is_used_twice() {
    let (operator, agent) = connection();
    let sealed: BTreeSet<_> = (0..100)
        .map(|_| operator.clone().seal(b"same").unwrap())
        .collect();
    assert_eq!(sealed.len(), 100);
    for bytes in sealed {
        assert_eq!(agent.open(bytes).unwrap(), b"same");
    }
}

#[test]
fn damage_is_an_error() {
    let (operator, agent) = connection();
    let sealed = operator.seal(TOKEN.as_bytes()).unwrap();
    for place in 0..sealed.len() {
        let mut changed = sealed.clone();
        changed[place] ^= 1;
        assert!(agent.open(changed).is_err());
        assert!(agent.open(sealed[..place].to_vec()).is_err());
    }
    let error = decode_reply::<Secret>(&agent, r#"{"sealed": "?"}"#).unwrap_err();
    assert!(error.to_string().contains("changed on its way"), "{error}");
    assert!(Offer::new().unwrap().agree(End::Agent, &[0; 32]).is_err());
}
