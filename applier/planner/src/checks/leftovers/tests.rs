use kbundle_protocol::{DropIn, Facts, InterfaceAddress, StrayPod};

use crate::tests::{HOSTS, World};

/// The blockers of a worker that `leave` has left something on.
fn blockers(inventory: &str, leave: impl FnOnce(&mut Facts)) -> String {
    let mut world = World::new(&format!("{HOSTS}\n{inventory}"));
    leave(&mut world.hosts[2].facts);
    world.blockers().join("\n")
}

#[track_caller]
fn assert_named(cause: &str, leave: impl FnOnce(&mut Facts)) {
    let found = blockers("", leave);
    assert!(
        found.starts_with("w1: leftovers: ") && found.contains(cause),
        "{found}"
    );
}

fn drop_in(unit: &str) -> DropIn {
    DropIn {
        path: format!("/etc/systemd/system/{unit}.service.d/old.conf").into(),
        ..DropIn::default()
    }
}

#[test]
fn what_would_defeat_a_new_node_is_named() {
    assert_named("as cri-docker.socket is missing", |it| {
        let missing = Some("cri-docker.socket".into());
        it.leftovers.drop_ins.push(DropIn {
            missing,
            ..drop_in("kubelet")
        });
    });
    assert_named(
        "lvscare.yaml would run a pod that may take over 10.103.97.2",
        |it| {
            it.leftovers.static_pods.push(StrayPod {
                path: "/etc/kubernetes/manifests/kube-sealos-lvscare.yaml".into(),
                name: "kube-system/kube-sealos-lvscare".into(),
                addresses: vec!["10.103.97.2".parse().unwrap()],
            });
        },
    );
    assert_named("87-podman.conflist would give pods another network", |it| {
        it.leftovers
            .pod_networks
            .push("/etc/cni/net.d/87-podman.conflist".into());
    });
    assert_named("10.96.0.0/16 would take the traffic to Services", |it| {
        it.leftovers.routes = vec!["10.96.0.0/16".parse().unwrap()];
        it.leftovers.dead_ends = it.leftovers.routes.clone();
    });
    assert_named("flannel.1 has the address 10.244.1.0", |it| {
        it.addresses.push(InterfaceAddress {
            interface: "flannel.1".into(),
            address: "10.244.1.0/32".parse().unwrap(),
        });
    });
    for server in ["10.96.0.10", "169.254.25.10"] {
        assert_named(server, |it| {
            it.resolver.servers.push(server.parse().unwrap())
        });
    }
}

#[test]
fn what_would_not_is_left_alone() {
    let found = blockers("", |it| {
        it.leftovers.routes = ["10.96.0.0/16", "10.0.0.0/8"]
            .map(|it| it.parse().unwrap())
            .into();
        it.leftovers.dead_ends = vec!["10.0.0.0/8".parse().unwrap()];
        it.leftovers
            .pod_networks
            .push("/etc/cni/net.d/99-loopback.conf".into());
        it.leftovers.static_pods.push(StrayPod::default());
        it.leftovers.default_proxy = Some(String::new());
        it.resolver.servers.push("169.254.169.253".parse().unwrap());
    });
    assert_eq!(found, "");
}

#[test]
fn a_proxy_must_spare_the_sites_registry() {
    let is_named = |no_proxy: &str| {
        let found = blockers("registry.address = 'images.site.example'", |it| {
            it.leftovers.drop_ins.push(DropIn {
                sets_proxy: true,
                no_proxy: Some(no_proxy.to_owned()),
                ..drop_in("containerd")
            });
        });
        found.contains(
            "old.conf would have containerd and its plugins ask a proxy for images.site.example",
        )
    };
    assert!(is_named("") && is_named("localhost, e.example"));
    assert!(!is_named("localhost, .site.example") && !is_named("*"));
}
