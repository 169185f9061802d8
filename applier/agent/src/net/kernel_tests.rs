//! `ensure` and its kin against the real kernel, judged by `ip`, `nft`, `iptables` and real packets.

#[path = "../../tests/keeper/namespace.rs"]
mod namespace;

use std::{
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use anyhow::Result;
use kbundle_protocol::{Network, PodRoute};
use namespace::Namespace;
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::{differences, ensure, inspect, interfaces::addresses, repair::make_all};

/// A dual-stack node without a default route, one of its pods, and the rest of its segment.
struct Site {
    node: Namespace,
    pod: Namespace,
    segment: Namespace,
}

impl Site {
    fn new() -> Self {
        let [node, pod, segment] = [(); 3].map(|()| Namespace::new());
        node.cable(
            "cni0",
            &["10.244.0.1/24", "fd00:244::1/64"],
            &pod,
            &["10.244.0.2/24", "fd00:244::2/64"],
        );
        node.cable(
            "eth0",
            &["192.0.2.1/24", "2001:db8::1/64"],
            &segment,
            &["192.0.2.2/24", "2001:db8::2/64"],
        );
        node.shell("cd /proc/sys/net; echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding");
        pod.shell("ip route add default via 10.244.0.1; ip route add default via fd00:244::1");
        // The segment also stands for a second node and its pod.
        segment.shell(
            "ip address add 10.244.1.2/32 dev lo; ip route add 10.244.0.0/24 via 192.0.2.1
             ip address add fd00:244:0:1::2/128 dev lo nodad; ip route add fd00:244::/64 via 2001:db8::1",
        );
        Self { node, pod, segment }
    }

    fn ensure(&self, network: &Network) -> Result<()> {
        self.node.enter(|| ensure(network))
    }

    fn ensure_without_nft(&self, network: &Network) {
        self.node
            .enter(|| make_all(inspect(network, None)))
            .unwrap();
        let again = self.node.enter(|| {
            inspect(network, None)
                .into_iter()
                .all(|part| part.unwrap().is_empty())
        });
        assert!(again, "a second run would change something");
    }

    fn differences(&self, network: &Network) -> Vec<String> {
        self.node.enter(|| differences(network)).unwrap()
    }

    fn routes(&self) -> String {
        self.node
            .shell("{ ip -4 route; ip -6 route; } | sed 's/ linkdown//'")
    }

    /// The address from which `server` sees the pod connect.
    fn source_seen_by(&self, server: &str) -> String {
        let listener = self
            .segment
            .enter(|| TcpListener::bind((ip(server), 0)))
            .unwrap();
        let address = listener.local_addr().unwrap();
        let _client = self
            .pod
            .enter(|| TcpStream::connect_timeout(&address, Duration::from_secs(30)))
            .unwrap();
        listener.accept().unwrap().1.ip().to_string()
    }

    fn assert_only_outbound_traffic_is_masqueraded(&self) {
        assert_eq!(self.source_seen_by("192.0.2.2"), "192.0.2.1");
        assert_eq!(self.source_seen_by("2001:db8::2"), "2001:db8::1");
        assert_eq!(self.source_seen_by("10.244.1.2"), "10.244.0.2");
        assert_eq!(self.source_seen_by("fd00:244:0:1::2"), "fd00:244::2");
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn pod_route(range: &str, via: &str) -> PodRoute {
    PodRoute {
        range: range.parse().unwrap(),
        via: ip(via),
    }
}

fn network() -> Network {
    Network {
        node_ips: vec![ip("192.0.2.1"), ip("2001:db8::1")],
        virtual_ranges: ["10.96.0.0/12", "10.103.97.2/32", "fd00:96::/112"]
            .map(|range| range.parse().unwrap())
            .into(),
        pod_routes: vec![
            pod_route("10.244.1.0/24", "192.0.2.2"),
            pod_route("fd00:244:0:1::/64", "2001:db8::2"),
        ],
        masquerade: ["10.244.0.0/16", "fd00:244::/56"]
            .map(|range| range.parse().unwrap())
            .into(),
        pod_sources: None,
    }
}

#[test]
#[ignore = "needs root: run tests/run"]
fn reads_addresses() {
    let Site { node, .. } = &Site::new();
    node.shell("ip address add 203.0.113.1 peer 203.0.113.2 dev eth0 label eth0:ptp");
    let found: Vec<_> = node
        .enter(addresses)
        .unwrap()
        .iter()
        .map(|one| format!("{} {}", one.interface, one.address))
        .collect();
    for expected in [
        "eth0 192.0.2.1/24",
        "eth0 2001:db8::1/64",
        "eth0 203.0.113.1/32",
        "cni0 10.244.0.1/24",
    ] {
        assert!(
            found.iter().any(|one| one == expected),
            "{expected} is not in {found:?}"
        );
    }
}

#[test]
#[ignore = "needs root: run tests/run"]
fn ensures_repairs_and_removes_only_its_own() {
    let (site, network) = (Site::new(), network());
    site.node
        .shell("ip route add 10.96.0.0/12 via 192.0.2.9; nft add table ip others");
    let state = || (site.routes(), site.node.shell("nft list ruleset"));
    let before = state();
    assert_eq!(site.differences(&network).len(), 7);
    assert_eq!(state(), before);

    site.ensure(&network).unwrap();
    assert_eq!(site.differences(&network), [""; 0]);
    site.assert_only_outbound_traffic_is_masqueraded();
    let route_to = |address: &str| site.node.shell(&format!("ip route get {address}"));
    assert!(route_to("10.103.97.2").contains("10.103.97.2 dev eth0 src 192.0.2.1"));
    assert!(route_to("fd00:96::1").contains("dev eth0 proto 107 src 2001:db8::1"));
    assert!(
        route_to("10.96.0.1").contains("via 192.0.2.9"),
        "the site's own route must win"
    );

    site.node
        .shell("ip route del 10.244.1.0/24; nft flush table ip6 kbundle-pods");
    assert_eq!(
        site.differences(&network),
        [
            "the route to 10.244.1.0/24 via 192.0.2.2 is missing",
            "the nftables table ip6 kbundle-pods is missing or changed"
        ]
    );
    site.ensure(&network).unwrap();
    site.assert_only_outbound_traffic_is_masqueraded();

    let moved = Network {
        pod_routes: vec![pod_route("10.244.1.0/24", "192.0.2.3")],
        ..network
    };
    site.ensure(&moved).unwrap();
    assert!(route_to("10.244.1.2").contains("via 192.0.2.3"));
    assert!(!site.routes().contains("fd00:244:0:1::"));

    site.ensure(&Network::default()).unwrap();
    assert_eq!(state(), before);
}

#[test]
#[ignore = "needs root: run tests/run"]
fn an_impossible_route_is_reported_and_stops_nothing_else() {
    let (site, mut network) = (Site::new(), network());
    network
        .pod_routes
        .push(pod_route("10.243.0.0/24", "203.0.113.5"));
    network
        .pod_routes
        .push(pod_route("fd00:243::/64", "192.0.2.2"));
    let error = site.ensure(&network).unwrap_err().to_string();
    assert_eq!(error.lines().count(), 2, "{error}");
    assert!(
        error.contains("203.0.113.5 is not on this node's network segment"),
        "{error}"
    );
    assert!(
        error.contains("192.0.2.2 is not an IPv6 address"),
        "{error}"
    );
    assert_eq!(site.differences(&network).len(), 2);
    site.assert_only_outbound_traffic_is_masqueraded();

    network.node_ips[0] = ip("192.0.2.77");
    let error = site.ensure(&network).unwrap_err().to_string();
    assert!(
        error.contains("no interface has the node IP 192.0.2.77"),
        "{error}"
    );
}

#[test]
#[ignore = "needs root: run tests/run"]
fn iptables_masquerades_without_nft_and_opens_a_closed_forward_chain() {
    let (site, network) = (Site::new(), network());
    site.node.shell("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP; iptables -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE");
    let rules = || {
        site.node
            .shell("for tool in iptables ip6tables; do $tool -S; $tool -t nat -S; done")
    };
    let before = rules();

    site.ensure_without_nft(&network);
    assert!(!site.node.shell("nft list tables").contains("kbundle"));
    site.assert_only_outbound_traffic_is_masqueraded();

    site.node
        .shell("iptables -t nat -F KBUNDLE-MASQUERADE; ip6tables -F FORWARD");
    site.ensure_without_nft(&network);
    site.assert_only_outbound_traffic_is_masqueraded();

    site.ensure(&network).unwrap();
    assert!(
        !rules().contains("KBUNDLE-MASQUERADE"),
        "nft takes over once it is installed"
    );
    site.assert_only_outbound_traffic_is_masqueraded();

    site.ensure(&Network::default()).unwrap();
    assert_eq!(rules(), before);
}

#[test]
#[ignore = "needs root: run tests/run"]
fn pods_pass_before_a_last_rule_that_rejects_all() {
    let (site, network) = (Site::new(), network());
    let close = "iptables -A FORWARD -p udp -j ACCEPT; iptables -A FORWARD -j REJECT --reject-with icmp-host-prohibited
                 ip6tables -A FORWARD -m comment --comment 'the rest' -j DROP";
    let rules = || site.node.shell("iptables -S; ip6tables -S");
    site.node.shell(close);
    let before = rules();
    let mut upkeep = super::Upkeep::default();
    let mut pass = || site.node.enter(|| upkeep.ensure(&network)).unwrap();
    pass();
    site.assert_only_outbound_traffic_is_masqueraded();
    assert_eq!(site.differences(&network), [""; 0]);

    pass();
    site.node
        .shell("iptables -D FORWARD -j KBUNDLE-FORWARD; iptables -A FORWARD -j KBUNDLE-FORWARD");
    pass();
    site.assert_only_outbound_traffic_is_masqueraded();
    site.ensure(&Network::default()).unwrap();
    assert_eq!(rules(), before);
}

#[test]
#[ignore = "needs root: run tests/run"]
fn pods_pass_wherever_and_in_whichever_backend_all_is_turned_away() {
    for close in [
        "iptables -A FORWARD -j REJECT; iptables -A FORWARD -s 10.244.0.0/16 -j ACCEPT",
        "iptables -N SITE; iptables -A SITE -p udp -j ACCEPT; iptables -A SITE -j DROP; iptables -A FORWARD -j SITE",
        "iptables-legacy -P FORWARD DROP",
    ] {
        let (site, network) = (Site::new(), network());
        let rules = || site.node.shell("iptables -S; iptables-legacy -S");
        site.node.shell(close);
        let before = rules();
        site.ensure(&network).unwrap();
        site.assert_only_outbound_traffic_is_masqueraded();
        assert_eq!(site.differences(&network), [""; 0]);
        site.ensure(&Network::default()).unwrap();
        assert_eq!(rules(), before);
    }
}

#[test]
#[ignore = "needs root: run tests/run"]
fn a_closed_input_chain_lets_pods_reach_the_api_and_nothing_else() {
    let (site, network) = (Site::new(), network());
    site.node.shell("iptables -A INPUT -j REJECT; iptables -t nat -A PREROUTING -d 10.96.0.1 -p tcp -j DNAT --to 192.0.2.1:6443");
    let _api = site
        .node
        .enter(|| TcpListener::bind("0.0.0.0:6443").unwrap());
    let _other = site.node.enter(|| TcpListener::bind("0.0.0.0:22").unwrap());
    let reaches = |to: &str| site.pod.enter(|| TcpStream::connect(to).is_ok());
    assert!(!reaches("10.96.0.1:443"));
    site.ensure(&network).unwrap();
    assert!(reaches("10.96.0.1:443") && !reaches("192.0.2.1:22"));
    site.node.shell("ip6tables -P INPUT DROP");
    site.ensure(&network).unwrap();
    assert_eq!(site.differences(&network), [""; 0]);
}

#[test]
#[ignore = "needs root: run tests/run"]
fn an_earlier_kube_proxys_rules_in_the_other_backend_are_found() {
    let node = Namespace::new();
    node.shell("iptables -t nat -N KUBE-SERVICES");
    assert_eq!(node.enter(super::stale_service_rules), [""; 0]);
    node.shell("iptables-legacy -t nat -N KUBE-SERVICES");
    assert_eq!(node.enter(super::stale_service_rules), ["iptables-legacy"]);
}

#[test]
#[ignore = "needs root: run tests/run"]
fn the_generation_changes_only_with_the_rules() {
    let node = Namespace::new();
    let read = || node.enter(super::Generation::read);
    let before = read();
    node.shell("nft list ruleset; iptables -S");
    assert_eq!(read(), before);
    node.shell("nft add table ip others");
    assert_ne!(read(), before);
}

#[test]
#[ignore = "needs root: run tests/run"]
fn only_nodes_pods_listed_sources_and_services_reach_a_pod() {
    for has_nft in [true, false] {
        let site = Site::new();
        site.segment.shell("for host in 3 4 5; do ip address add 192.0.2.$host/24 dev eth0; ip address add 2001:db8::$host/64 dev eth0 nodad; done");
        site.node.shell("iptables -P FORWARD DROP; iptables -t nat -A PREROUTING -p tcp --dport 8080 -j DNAT --to 10.244.0.2:80");
        let _listener = site.pod.enter(|| TcpListener::bind("[::]:80")).unwrap();
        let reaches = |from: &str, to: &str| {
            site.segment.enter(|| {
                let (from, to) = (
                    SocketAddr::new(ip(from), 0),
                    to.parse::<SocketAddr>().unwrap(),
                );
                let family = if to.is_ipv4() {
                    AddressFamily::INET
                } else {
                    AddressFamily::INET6
                };
                let socket = rustix::net::socket(family, SocketType::STREAM, None).unwrap();
                sockopt::set_socket_timeout(
                    &socket,
                    sockopt::Timeout::Send,
                    Some(Duration::from_secs(3)),
                )
                .unwrap();
                rustix::net::bind(&socket, &from).unwrap();
                rustix::net::connect(&socket, &to).is_ok()
            })
        };
        let ensure = |pod_sources| {
            let network = Network {
                pod_sources,
                ..network()
            };
            match has_nft {
                true => site
                    .ensure(&network)
                    .map(|()| assert_eq!(site.differences(&network), [""; 0]))
                    .unwrap(),
                false => site.ensure_without_nft(&network),
            }
        };
        let (pod, pod6) = ("10.244.0.2:80", "[fd00:244::2]:80");
        ensure(None);
        assert!(reaches("192.0.2.5", pod));

        let sources =
            ["192.0.2.2/31", "192.0.2.2/32", "2001:db8::2/128"].map(|it| it.parse().unwrap());
        let many = (0..200).map(|host| format!("198.51.{host}.7/32").parse().unwrap());
        ensure(Some(sources.into_iter().chain(many).collect()));
        site.assert_only_outbound_traffic_is_masqueraded();
        assert!(
            reaches("192.0.2.3", pod) && reaches("10.244.1.2", pod) && reaches("2001:db8::2", pod6)
        );
        assert!(reaches("192.0.2.5", "192.0.2.1:8080"));
        assert!(!reaches("192.0.2.5", pod) && !reaches("2001:db8::5", pod6));
    }
}
