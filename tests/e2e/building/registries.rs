use std::{
    fs,
    net::{TcpListener, TcpStream},
    process::Command,
};

use kbundle_tests::{BUSYBOX, Registry, Run, Upstream, outside_tools, retry};
use serde_json::json;

use super::{Desk, image};

/// The user `me`, with the password `hunter2`.
const HTPASSWD: &str = "me:$2y$04$abcdefghijklmnopqrstuuV3duMsC0HpUex6N9qapiuOHHWkwRXVm";
const TRUST: &str = "export SSL_CERT_FILE=$PWD/ca.pem";

/// A registry with a password and a certificate from the desk's own CA, which is in `ca.pem`.
fn guarded_registry(desk: &Desk) -> Registry {
    desk.sh(
        "new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes)
        \"${new[@]}\" -subj /CN=ca -keyout ca.key -out ca.pem
        \"${new[@]}\" -subj /CN=registry -keyout tls.key -out tls.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    )
    .success();
    fs::write(desk.path("htpasswd"), HTPASSWD).unwrap();
    Registry::empty(|settings| {
        settings["http"]["tls"] =
            json!({ "certificate": desk.path("tls.pem"), "key": desk.path("tls.key") });
        settings["auth"] =
            json!({ "htpasswd": { "realm": "site", "path": desk.path("htpasswd") } });
    })
}

fn log_in(desk: &Desk, registry: &Registry, password: &str) {
    let login = format!(
        "crane auth login {} -u me --password-stdin",
        registry.address
    );
    desk.script(&login)
        .start_with_input(password.as_bytes())
        .wait()
        .success();
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn push_fills_a_guarded_registry_once() {
    let desk = Desk::new();
    let registry = guarded_registry(&desk);
    let site = format!("{}/site", registry.address);
    let push = format!("kbundle push \"$STANDARD\" {site} -v --ca-file ca.pem");
    desk.sh(&format!("kbundle push \"$STANDARD\" {site}"))
        .exits(1)
        .says("--ca-file adds a private CA");
    log_in(&desk, &registry, "hunter3");
    desk.sh(&push)
        .exits(1)
        .says("401")
        .says("docker login")
        .never_says("hunter3");

    log_in(&desk, &registry, "hunter2");
    desk.sh(&push)
        .success()
        .says(&format!("pushed  {site}/coredns/coredns:"))
        .never_says("present")
        .never_says("hunter2");
    desk.sh(&push)
        .success()
        .never_says("pushed")
        .never_says("PUT")
        .never_says("POST");

    let inspected = desk.json("kbundle inspect \"$STANDARD\" --json");
    for (repository, name) in [
        ("docker.io/library/busybox", "library/busybox:1.37"),
        ("registry.k8s.io/kube-proxy", "kube-proxy:v1.34.3"),
    ] {
        let pulled = desk.json(&format!(
            "skopeo copy -q --src-tls-verify=false --authfile docker/config.json docker://{site}/{name} dir:pulled
            {TRUST}; crane manifest {site}/{name}"
        ));
        assert_eq!(
            pulled["config"]["digest"],
            image(&inspected, repository)["config"]["digest"]
        );
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn original_layers_keep_upstreams_digests() {
    let (desk, upstream, registry) = (Desk::new(), Upstream::start(), Registry::empty(|_| {}));
    let site = registry.address;
    upstream.pull(BUSYBOX, &desk.path("layout"));
    // This index lists one platform and nothing else, so the registry has no reason to refuse it.
    let index = desk
        .sh(&format!(
            "skopeo copy -q --dest-tls-verify=false oci:layout docker://{site}/source/one:1
            crane index append -m {site}/source/one:1 -t {site}/source/one:index >&2; crane digest {site}/source/one:index"
        ))
        .text();
    desk.list_images(
        r#"{ name = "busybox:1.37", original-layers = true }, { name = "example.com/one:index", original-layers = true }"#,
    );
    let build = format!("kbundle build -o a.kb --mirror example.com=http://{site}/source \"$@\"");
    desk.script(&build)
        .args(upstream.mirror_flags())
        .run()
        .success();
    let pushed = desk.json(&format!("kbundle push a.kb http://{site} --json"));

    let manifest = upstream.digests(BUSYBOX).manifest;
    assert_eq!(pushed["images"][0]["upstream-digests"], json!([manifest]));
    desk.sh(&format!(
        "crane validate --remote {site}/library/busybox@{manifest}"
    ))
    .success();
    assert_eq!(
        desk.sh(&format!("crane digest {site}/library/busybox:1.37"))
            .text(),
        manifest
    );
    assert_eq!(
        desk.sh(&format!("crane digest {site}/one:index")).text(),
        index
    );
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn what_skopeo_and_crane_write_is_read_through_tls_and_a_proxy() {
    let (desk, upstream) = (Desk::new(), Upstream::start());
    let registry = guarded_registry(&desk);
    let site = registry.address;
    log_in(&desk, &registry, "hunter2");
    upstream.pull(BUSYBOX, &desk.path("layout"));
    desk.sh(&format!(
        "copy=(skopeo copy -q --dest-tls-verify=false --authfile docker/config.json)
        \"${{copy[@]}}\" --dest-compress-format zstd oci:layout docker://{site}/zstd:1
        \"${{copy[@]}}\" oci:layout docker-archive:skopeo.tar:example.com/saved:1
        \"${{copy[@]}}\" oci:layout oci-archive:layout.tar
        {TRUST}; crane push skopeo.tar {site}/docker:1
        crane index append --docker-empty-base -m {site}/docker:1 -t {site}/docker:list
        crane pull {site}/docker:1 crane.tar; crane pull --format oci {site}/docker:list crane-layout"
    ))
    .success();
    desk.list_images(&format!(
        r#""busybox:1.37", "{site}/zstd:1", "{site}/docker:list",
        {{ name = "example.com/layout:1", from = "oci:layout" }},
        {{ name = "example.com/layout-tar:1", from = "oci:layout.tar" }},
        {{ name = "example.com/crane-layout:1", from = "oci:crane-layout" }},
        {{ name = "example.com/saved:1", from = "docker-archive:skopeo.tar" }},
        {{ name = "example.com/crane:1", from = "docker-archive:crane.tar" }}"#
    ));

    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let settings = format!(
        "Listen 127.0.0.1\nPort {}\nBasicAuth me proxypass\nConnectPort {}\nLogLevel Connect\n",
        address.port(),
        site.port()
    );
    fs::write(desk.path("proxy.conf"), settings).unwrap();
    let proxy = Command::new(outside_tools().join("usr/bin/tinyproxy"))
        .arg("-dc")
        .arg(desk.path("proxy.conf"))
        .start();
    retry("the proxy listens", 30, || {
        TcpStream::connect(address).map_err(|_| proxy.printed())
    });

    // The plain layer is removed before each lock, so that each source must supply it.
    let standard = desk.json("kbundle inspect \"$STANDARD\" --json");
    let plain = &image(&standard, "docker.io/library/busybox")["layers"][0]["plain"];
    let stored = plain["digest"]
        .as_str()
        .unwrap()
        .replace("sha256:", "$XDG_CACHE_HOME/kbundle/blobs/");
    let names = [
        "zstd",
        "docker",
        "layout",
        "layout-tar",
        "crane-layout",
        "saved",
        "crane",
    ];
    let script = format!(
        "export https_proxy=http://me:proxypass@{address} no_proxy= NO_PROXY= KBUNDLE_CA_FILE=ca.pem; kbundle lock
        for name in {}; do rm \"{stored}\"; kbundle lock --update $name; test -f \"{stored}\"; done
        kbundle build --locked -o a.kb; kbundle verify a.kb; ! grep -e hunter2 -e proxypass kbundle.lock",
        names.join(" "),
    );
    desk.sh(&script)
        .success()
        .never_says("hunter2")
        .never_says("proxypass");
    assert!(
        proxy.printed().contains(&format!("CONNECT {site}")),
        "{}",
        proxy.printed()
    );

    let inspected = desk.json("kbundle inspect a.kb --json");
    let (zstd, docker) = (
        image(&inspected, &format!("{site}/zstd")),
        image(&inspected, &format!("{site}/docker")),
    );
    assert_eq!(
        zstd["layers"][0]["upstream"]["media-type"],
        "application/vnd.oci.image.layer.v1.tar+zstd"
    );
    assert_eq!(
        docker["index"]["media-type"],
        "application/vnd.docker.distribution.manifest.list.v2+json"
    );
    assert_eq!(
        (&zstd["layers"][0]["plain"], &docker["layers"][0]["plain"]),
        (plain, plain)
    );
}
