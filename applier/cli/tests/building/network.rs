//! Credentials, redirects and unreliable servers.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use kbundle_bundles::Digest;
use serde_json::json;

use crate::{
    server::{Reply, Server},
    upstream::{noise, script},
    world::{Run, World},
};

/// `me:hunter2`
const BASIC: &str = "bWU6aHVudGVyMg==";
const KUBELET: &str = "/k8s/release/v1.34.3/bin/linux/amd64/kubelet";

fn docker_config(world: &World, config: serde_json::Value) {
    world.write("home/.docker/config.json", config.to_string());
}

fn log_in(world: &World) {
    docker_config(
        world,
        json!({ "auths": { world.server.address.to_string(): { "auth": BASIC } } }),
    );
}

/// Guards `/v2/web` with tokens from another server, which gives them to those it `accepts`.
fn require_token(world: &World, accepts: fn(&crate::server::Request) -> bool) -> Server {
    let tokens = Server::start();
    tokens.hook(move |request, _| match accepts(request) {
        true => Reply::new(200, r#"{"access_token":"t0ken"}"#),
        false => Reply::new(401, ""),
    });
    let challenge = format!(
        r#"Bearer realm="{}/token",service="hub",scope="repository:web:pull""#,
        tokens.url()
    );
    world.server.hook(move |request, reply| {
        match request.path.starts_with("/v2/web/")
            && request.header("authorization") != Some("Bearer t0ken")
        {
            true => Reply::new(401, "").header("WWW-Authenticate", &challenge),
            false => reply,
        }
    });
    tokens
}

fn has_password(request: &crate::server::Request) -> bool {
    request.header("authorization") == Some(&format!("Basic {BASIC}"))
}

#[test]
fn an_anonymous_token_is_fetched_once() {
    let world = World::new();
    let tokens = require_token(&world, |request| request.header("authorization").is_none());
    world.run("lock").ok();
    let paths = Vec::from_iter(tokens.requests().into_iter().map(|request| request.path));
    assert_eq!(paths, ["/token?service=hub&scope=repository%3Aweb%3Apull"]);
}

#[test]
fn a_password_buys_a_token_and_neither_is_kept_or_shown() {
    let world = World::new();
    require_token(&world, has_password);
    world
        .run("lock")
        .exits(1)
        .says("example.com/web:1")
        .says("docker login 127.0.0.1:");
    log_in(&world);
    world
        .run("build -vv")
        .ok()
        .never_says("hunter2")
        .never_says(BASIC)
        .never_says("t0ken");
    let search = format!("grep -rl -e hunter2 -e t0ken -e {BASIC} .");
    assert_eq!(
        world.sh(&search).ok().stdout,
        "./home/.docker/config.json\n"
    );
}

#[test]
fn credential_helpers_give_passwords_and_identity_tokens() {
    let host = |world: &World| world.server.address.to_string();
    let install = |world: &World, body: &str| {
        world.write(
            "helper",
            format!(
                "#!/bin/sh\nread -r host; [ \"$1 $host\" = 'get {}' ] && {body}",
                host(world)
            ),
        );
        world
            .sh("install -D helper bin/docker-credential-test")
            .ok();
    };

    let world = World::new();
    require_token(&world, has_password);
    docker_config(&world, json!({ "credHelpers": { host(&world): "test" } }));
    install(&world, "echo hunter2; exit 1");
    world
        .run("lock")
        .exits(1)
        .says("docker-credential-test failed")
        .never_says("hunter2");
    install(&world, r#"echo '{"Username":"me","Secret":"hunter2"}'"#);
    world.run("lock").ok();

    let world = World::new();
    require_token(&world, |request| {
        request.method == "POST" && request.body.ends_with("&refresh_token=a%26b")
    });
    docker_config(&world, json!({ "credsStore": "test" }));
    install(&world, r#"echo '{"Username":"<token>","Secret":"a&b"}'"#);
    world.run("lock").ok();
}

#[test]
fn credentials_never_follow_a_redirect_to_another_host() {
    let world = World::new();
    log_in(&world);
    let storage = world.server.twin();
    let elsewhere = storage.url();
    world.server.hook(
        move |request, _| match request.path.strip_prefix("/moved") {
            _ if !has_password(request) => {
                Reply::new(401, "").header("WWW-Authenticate", r#"Basic realm="all""#)
            }
            None => Reply::new(302, "").header("Location", &format!("/moved{}", request.path)),
            Some(path) => Reply::new(307, "")
                .header("Location", &format!("{elsewhere}{path}?signature=s3cret")),
        },
    );
    world.run("build -v").ok().never_says("s3cret");
    let requests = storage.requests();
    assert!(
        requests.len() > 20
            && requests
                .iter()
                .all(|it| it.header("authorization").is_none())
    );

    // Nor does the other host get them by asking.
    let challenge = format!(r#"Bearer realm="{}/token""#, storage.url());
    storage.hook(move |_, _| Reply::new(401, "").header("WWW-Authenticate", &challenge));
    world
        .run("lock --update")
        .exits(1)
        .says("401")
        .never_says("s3cret");
    assert!(
        storage
            .requests()
            .iter()
            .all(|it| it.header("authorization").is_none())
    );
}

#[test]
fn a_host_that_a_registry_redirects_to_is_asked_for_an_anonymous_token() {
    let world = World::new();
    log_in(&world);
    let storage = world.server.twin();
    let (elsewhere, challenge) = (
        storage.url(),
        format!(r#"Bearer realm="{}/token""#, storage.url()),
    );
    world.server.hook(
        move |request, reply| match request.path.starts_with("/v2/") {
            true => Reply::new(307, "").header("Location", &format!("{elsewhere}{}", request.path)),
            false => reply,
        },
    );
    storage.hook(
        move |request, reply| match request.header("authorization") {
            None if request.path.starts_with("/token") => Reply::new(200, r#"{"token": "anyone"}"#),
            Some("Bearer anyone") => reply,
            _ => Reply::new(401, "").header("WWW-Authenticate", &challenge),
        },
    );
    world.run("build").ok();
}

#[test]
fn busy_and_failing_servers_are_tried_again() {
    let world = World::new();
    let mut statuses = vec![503, 500, 429];
    world.server.hook(move |request, reply| {
        match request
            .path
            .ends_with("web/manifests/1")
            .then(|| statuses.pop())
        {
            Some(Some(500)) => Reply::new(500, ""),
            Some(Some(status)) => Reply::new(status, "").header("Retry-After", "0"),
            _ => reply,
        }
    });
    world
        .run("lock")
        .ok()
        .says("429 Too Many Requests; trying again in 0 s")
        .says("500 Internal Server Error; trying again in 1 s");

    for (wait, attempts) in [("0", 5), ("21600", 1)] {
        world.server.requests();
        let body = r#"{"errors":[{"message":"pull limit \u001b[2J"}]}"#;
        world
            .server
            .hook(move |_, _| Reply::new(429, body).header("Retry-After", wait));
        world
            .run("lock --update web")
            .exits(1)
            .says("(pull limit")
            .says("use --mirror")
            .never_says("\x1b");
        assert_eq!(world.server.requests().len(), attempts);
    }
}

#[test]
fn a_redirect_loop_ends() {
    let world = World::new();
    world
        .server
        .hook(|request, _| Reply::new(302, "").header("Location", &request.path));
    world
        .run("lock")
        .exits(1)
        .says("redirects more than 10 times");
}

fn ranges(world: &World) -> Vec<String> {
    let requests = world
        .server
        .requests()
        .into_iter()
        .filter(|request| request.path == KUBELET);
    requests
        .map(|request| request.header("range").unwrap_or("all").to_owned())
        .collect()
}

#[test]
fn a_broken_download_resumes_in_this_run_and_the_next() {
    let world = World::new();
    let kubelet = [script(""), noise("kubelet", 2500)].concat();
    world.server.release(KUBELET, kubelet.clone());
    let is_down = Arc::new(AtomicBool::new(true));
    let down = Arc::clone(&is_down);
    world.server.hook(move |request, mut reply| {
        if request.header("range") == Some("bytes=2000-") && down.load(Ordering::Relaxed) {
            return Reply::new(403, "");
        }
        reply.sent = if request.path == KUBELET {
            1000
        } else {
            usize::MAX
        };
        reply
    });
    world.run("lock").exits(1).says("403");
    assert_eq!(ranges(&world), ["all", "bytes=1000-", "bytes=2000-"]);
    is_down.store(false, Ordering::Relaxed);
    world.run("lock").ok();
    assert_eq!(ranges(&world), ["bytes=2000-"]);
    assert_eq!(world.lock().binaries[5].digest, Digest::of(kubelet));
}

#[test]
fn a_wrong_beginning_or_a_server_without_ranges_starts_over() {
    let world = World::new();
    let kubelet = script("kubelet");
    world.server.release(KUBELET, kubelet.clone());
    let partial = format!("cache/kbundle/partial/{}", Digest::of(&kubelet).hex());
    world.write(&partial, "wrong");
    world.run("lock").ok();
    assert_eq!(ranges(&world), ["bytes=5-", "all"]);

    world.empty_store();
    world.write(&partial, &kubelet[..5]);
    world.server.hook(move |request, reply| {
        if request.path == KUBELET {
            Reply::new(200, kubelet.clone())
        } else {
            reply
        }
    });
    world.run("build").ok();
    assert_eq!(ranges(&world), ["bytes=5-"]);
}

#[test]
fn a_proxy_serves_only_its_scheme_and_not_exempt_hosts() {
    let world = World::new();
    let proxy = Server::start();
    proxy.hook(|_, _| Reply::new(403, ""));
    let url = format!("http://me:hunter2@{}", proxy.address);
    world.command("lock").env("HTTPS_PROXY", &url).ran().ok();
    world
        .command("lock --update")
        .env("http_proxy", &url)
        .env("no_proxy", "127.0.0.1")
        .ran()
        .ok();
    assert!(proxy.requests().is_empty());
    world
        .command("lock --update")
        .env("http_proxy", &url)
        .ran()
        .exits(1)
        .never_says("hunter2");
    assert!(!proxy.requests().is_empty());
}

#[test]
fn a_password_in_an_address_is_refused_and_not_repeated() {
    let world = World::new();
    let address = format!("http://me:hunter2@{}", world.server.address);
    for command in [
        format!("lock --mirror docker.io={address}"),
        format!("push a.kb {address}"),
    ] {
        world
            .run(&command)
            .exits(2)
            .says("keep credentials out")
            .never_says("hunter2");
    }
}
