use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use kbundle_bundles::{Blob, Descriptor};
use kbundle_protocol::{HostImage, ImageSet};

use super::{misses, serve};
use crate::{host::files, store::Store};

#[test]
fn it_serves_only_listed_images_and_notes_what_containerd_missed() {
    let directory = tempfile::tempdir().unwrap();
    let store = || Store::at(directory.path().into());
    store().create().unwrap();
    let [config, layer, index, secret] = ["config", "layer", "index", "secret"].map(|text| {
        let Blob { digest, size } = Blob::of(text.as_bytes());
        fs::write(store().blob(digest), text).unwrap();
        Descriptor {
            media_type: format!("test/{text}"),
            size,
            digest,
        }
    });
    let image = HostImage {
        names: vec![
            "site:5000/a/web:1".into(),
            format!("site:5000/a/web@{}", index.digest),
        ],
        config: config.blob(),
        layers: vec![layer.clone()],
        documents: vec![index.clone()],
    };
    let socket = directory.path().join("no-containerd");
    let set = ImageSet {
        socket: socket.clone(),
        root: "/none".into(),
        snapshotter: None,
        images: vec![image.clone()],
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, served) = (listener.local_addr().unwrap(), store());
    thread::spawn(move || serve(&listener, served));
    let ask = |line: &str| {
        let (mut connection, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        write!(connection, "{line} HTTP/1.1\r\nHost: node\r\n\r\n").unwrap();
        connection.read_to_string(&mut answer).unwrap();
        answer
    };
    let status = |line: &str| ask(line)[9..12].to_owned();

    assert_eq!(status("GET /v2/a/web/manifests/1?ns=site%3A5000"), "404");
    files::write_versioned(&store().image_list(), &set).unwrap();
    let head = ask("HEAD /v2/a/web/manifests/1?ns=site%3A5000");
    assert!(
        head.ends_with(&format!("Digest: {}\r\n\r\n", image.manifest_digest())),
        "{head}"
    );
    let upstreams = ask(&format!(
        "GET /v2/site:5000/a/web/manifests/{}",
        index.digest
    ));
    assert!(
        upstreams.contains("Content-Type: test/index") && upstreams.ends_with("\nindex"),
        "{upstreams}"
    );
    assert!(ask(&format!("GET /v2/site:5000/a/web/blobs/{}", layer.digest)).ends_with("\nlayer"));

    for kind in ["blobs", "manifests"] {
        assert_eq!(
            status(&format!("GET /v2/site:5000/a/web/{kind}/{}", secret.digest)),
            "404"
        );
    }
    assert_eq!(
        status("GET /v2/site:5000/a/web/blobs/../../images.json"),
        "404"
    );
    assert_eq!(status("DELETE /v2/site:5000/a/web/manifests/1"), "405");
    for line in [
        "HEAD /v2/a/web/manifests/1?ns=quay.io",
        "HEAD /v2/a/\"/manifests/1?ns=quay.io",
        "HEAD /v2/quay.io/by/hand/manifests/1",
    ] {
        assert_eq!(status(line), "404");
    }
    assert_eq!(
        misses::unfound(&store(), &socket).unwrap(),
        ["quay.io/a/web:1"]
    );
}
