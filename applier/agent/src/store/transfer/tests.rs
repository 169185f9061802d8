use std::{
    fs, io,
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use anyhow::Result;
use kbundle_bundles::{Blob, Digest, Pack, Segment};
use kbundle_protocol::{FetchPack, JoinRelay, Unpack, WritePack};

use super::Transfers;
use crate::store::blobs::Store;

const CONTENT: &[u8] = b"one blob that spans two packs";

struct Host {
    _directory: tempfile::TempDir,
    store: Store,
    transfers: Transfers,
}

type Packed = (Pack, Vec<u8>);

fn pack_of(blob: Blob, offset: usize, bytes: &[u8]) -> Packed {
    let compressed = zstd::encode_all(bytes, 1).unwrap();
    let segment = Segment {
        blob,
        offset: offset as u64,
        length: bytes.len() as u64,
    };
    (
        Pack {
            reference: None,
            filtered: false,
            compressed: Blob::of(&compressed),
            segments: vec![segment],
        },
        compressed,
    )
}

impl Host {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self {
            store: Store::at(directory.path().to_owned()),
            _directory: directory,
            transfers: Transfers::default(),
        }
    }

    fn restart(&mut self) {
        self.transfers = Transfers::default();
    }

    fn open(&self, pack: &Pack) -> usize {
        self.transfers
            .open(&self.store, &[pack.compressed])
            .unwrap()[0] as usize
    }

    /// Sends what the host lacks of the pack's first bytes.
    fn write(&self, (pack, bytes): &Packed, end: usize) {
        let held = self.open(pack);
        let call = WritePack {
            pack: pack.compressed,
            offset: held as u64,
        };
        self.transfers.write(&call, &bytes[held..end]).unwrap();
    }

    fn unpack(&self, pack: &Pack, pass_on: bool) -> Result<()> {
        let wanted = vec![pack.segments[0].blob.digest];
        self.transfers.unpack(
            &self.store,
            &Unpack {
                pack: pack.clone(),
                wanted,
                pass_on,
            },
        )
    }

    fn deliver(&self, packed: &Packed) -> Result<()> {
        self.open(&packed.0);
        thread::scope(|scope| {
            let unpacked = scope.spawn(|| self.unpack(&packed.0, false));
            self.write(packed, packed.1.len());
            unpacked.join().unwrap()
        })
    }

    fn holds(&self, content: &[u8]) -> bool {
        fs::read(self.store.blob(Digest::of(content))).is_ok_and(|found| found == content)
    }
}

#[test]
fn a_blob_arrives_across_packs_and_cut_transfers() {
    let blob = Blob::of(CONTENT);
    let second = pack_of(blob, 10, &CONTENT[10..]);
    for is_cut in [false, true] {
        let mut host = Host::new();
        host.deliver(&pack_of(blob, 0, &CONTENT[..10])).unwrap();
        assert_eq!(host.store.missing(&[blob]), [(blob.digest, 10)].into());
        host.write(&second, 7);
        if is_cut {
            host.restart();
        }
        assert_eq!(host.open(&second.0), 7);
        host.deliver(&second).unwrap();
        assert!(host.holds(CONTENT));
    }
}

#[test]
fn a_blob_that_is_written_to_after_its_arrival_is_checked_again() {
    let (host, blob) = (Host::new(), Blob::of(CONTENT));
    host.deliver(&pack_of(blob, 0, CONTENT)).unwrap();
    let mut copy = Vec::new();
    host.store.copy_out(blob, &mut copy).unwrap();
    assert_eq!(copy, CONTENT);

    let path = host.store.blob(blob.digest);
    let mut file = fs::File::options().write(true).open(&path).unwrap();
    io::Write::write_all(&mut file, b"rot").unwrap();
    // File times are coarse, and this test is quick.
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    let error = host.store.check(blob).unwrap_err();
    assert!(error.to_string().contains("damaged"), "{error}");
    assert!(!path.exists());
}

#[test]
fn a_pack_damaged_on_the_way_is_discarded_and_the_sound_one_before_it_counts() {
    let blob = Blob::of(CONTENT);
    let second = pack_of(blob, 10, &CONTENT[10..]);
    for position in [0, 12] {
        let mut host = Host::new();
        host.deliver(&pack_of(blob, 0, &CONTENT[..10])).unwrap();
        let mut damaged = second.clone();
        damaged.1[position] ^= 1;
        assert!(
            host.deliver(&damaged)
                .unwrap_err()
                .to_string()
                .contains("arrived damaged")
        );
        host.restart();
        assert_eq!(host.open(&second.0), 0);
        assert_eq!(host.store.missing(&[blob]), [(blob.digest, 10)].into());
        host.deliver(&second).unwrap();
        assert!(host.holds(CONTENT));
    }
}

#[test]
fn a_sound_pack_with_other_content_gives_no_blob() {
    let (host, blob) = (Host::new(), Blob::of(CONTENT));
    let error = host
        .deliver(&pack_of(blob, 0, &CONTENT.to_ascii_uppercase()))
        .unwrap_err();
    assert!(format!("{error:#}").contains(&blob.digest.to_string()));
    assert_eq!(host.store.missing(&[blob]), [(blob.digest, 0)].into());
}

#[test]
fn a_blob_that_rotted_in_the_store_is_caught_and_wanted_again() {
    let (host, blob) = (Host::new(), Blob::of(CONTENT));
    host.deliver(&pack_of(blob, 0, CONTENT)).unwrap();
    fs::write(host.store.blob(blob.digest), CONTENT.to_ascii_uppercase()).unwrap();
    assert!(host.store.copy_out(blob, io::sink()).is_err());
    assert_eq!(host.store.missing(&[blob]).len(), 1);
}

#[test]
fn closing_ends_the_wait_for_a_pack() {
    let (host, packed) = (Host::new(), pack_of(Blob::of(CONTENT), 0, CONTENT));
    host.write(&packed, 7);
    thread::scope(|scope| {
        let unpacked = scope.spawn(|| host.unpack(&packed.0, false));
        host.transfers.close(false).unwrap();
        assert!(unpacked.join().unwrap().is_err());
    });
    assert_eq!(host.open(&packed.0), 7);
}

#[test]
fn what_is_suspect_is_not_resumed() {
    let (host, packed) = (Host::new(), pack_of(Blob::of(CONTENT), 0, CONTENT));
    host.write(&packed, 7);
    host.transfers.close(true).unwrap();
    assert_eq!(host.open(&packed.0), 0);
}

fn place(address: SocketAddr) -> JoinRelay {
    let made = rcgen::generate_simple_self_signed([address.ip().to_string()]).unwrap();
    JoinRelay {
        address,
        key: hex::encode(made.signing_key.serialize_der()).into(),
        certificate: hex::encode(made.cert.der()),
        sources: Vec::new(),
        takers: Vec::new(),
    }
}

#[test]
fn a_pack_is_passed_on_only_between_the_hosts_that_were_given_each_others_certificates() {
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let [mut giving, mut taking, mut stranger] = [address; 3].map(place);
    giving.takers.push(taking.certificate.clone());
    let mut misled = taking.clone();
    misled.sources.push(stranger.certificate.clone());
    taking.sources.push(giving.certificate.clone());
    stranger.sources.push(giving.certificate.clone());

    let packed = pack_of(Blob::of(CONTENT), 0, CONTENT);
    let source = Host::new();
    source.write(&packed, packed.1.len());
    source.unpack(&packed.0, true).unwrap();
    assert_eq!(source.transfers.join_relay(&giving).unwrap(), None);
    let fetch = |place: &JoinRelay| {
        let host = Host::new();
        host.write(&packed, 7);
        host.transfers.join_relay(place).unwrap();
        let fetched = host.transfers.fetch(&FetchPack {
            pack: packed.0.compressed,
            from: address,
        });
        assert_eq!(host.open(&packed.0) > 7, fetched.is_ok());
        fetched.map(|()| host)
    };
    assert!(fetch(&stranger).is_err());
    assert!(fetch(&misled).is_err());
    let taker = fetch(&taking).unwrap();
    taker.unpack(&packed.0, false).unwrap();
    assert!(taker.holds(CONTENT));

    source.transfers.close(false).unwrap();
    assert!(TcpStream::connect(address).is_err());
}
