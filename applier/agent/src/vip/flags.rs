//! The flags of `care`, which are lvscare's, so that either program can run in the static pod.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::{ArgAction, Args, ValueEnum};
use ureq::http::uri::PathAndQuery;

use crate::net::Family;

const LONGEST_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Debug, Clone, Args)]
pub struct Flags {
    /// The virtual server
    #[arg(long = "vs", value_name = "IP:PORT")]
    pub(super) virtual_server: SocketAddr,
    /// A backend; repeat the flag, or separate several with commas
    #[arg(long = "rs", value_name = "IP:PORT", value_delimiter = ',')]
    pub(super) real_servers: Vec<SocketAddr>,
    /// This node's address; keeps a route to the virtual server by its interface
    #[arg(long)]
    pub(super) ip: Option<IpAddr>,
    /// Time between probes, and between checks of the kernel's rules
    #[arg(long, default_value = "5s", value_parser = duration)]
    pub(super) interval: Duration,
    /// Time after which a probe has failed
    #[arg(long, default_value = "10s", value_parser = duration)]
    pub(super) health_timeout: Duration,
    /// The path that probes ask for
    #[arg(long, default_value = "/healthz", value_parser = path)]
    pub(super) health_path: PathAndQuery,
    /// The scheme of probes
    #[arg(long = "health-schem", value_name = "SCHEME", default_value = "https", value_parser = ["http", "https"])]
    pub(super) health_scheme: String,
    /// Status codes that are healthy, besides those below 400
    #[arg(long, value_name = "CODE", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(100..600))]
    pub(super) health_status: Vec<u16>,
    /// Probes do not verify certificates; only true is supported
    #[arg(long, default_value = "true", default_missing_value = "true", num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    health_insecure_skip_verify: bool,
    /// The IPVS scheduler; nftables has only rr
    #[arg(long, default_value = "rr", value_parser = ["rr", "wrr", "lc", "wlc", "sh", "dh", "sed", "nq"])]
    pub(super) scheduler: String,
    /// What balances the connections
    #[arg(long, value_enum, default_value_t = Choice::Auto)]
    pub(super) balancer: Choice,
    /// Only route is supported
    #[arg(long, default_value = "route")]
    mode: String,
    #[arg(long, default_value = "lvscare", hide = true)]
    iface: String,
    #[arg(long, default_value_t = 0, hide = true)]
    masqueradebit: u32,
    /// Probe once, program the kernel and exit
    #[arg(long, default_value = "false", default_missing_value = "true", num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    pub(super) run_once: bool,
    /// Remove the virtual server and the route that --ip added, and exit
    #[arg(long, default_value = "false", default_missing_value = "true", num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    pub(super) clean: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Choice {
    /// IPVS where the kernel has it, otherwise nftables
    Auto,
    Ipvs,
    Nftables,
}

impl Flags {
    /// Refuses what the keeper cannot honour.
    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.mode == "route",
            "--mode {} is not supported; use --mode route",
            self.mode
        );
        ensure!(
            self.iface == "lvscare" && self.masqueradebit == 0,
            "--iface and --masqueradebit belong to link mode, which is not supported; leave them out"
        );
        ensure!(
            self.health_insecure_skip_verify,
            "--health-insecure-skip-verify=false is not supported, as the keeper has no CA to verify with; leave it out"
        );
        ensure!(
            self.clean || !self.real_servers.is_empty(),
            "no backend is given; pass --rs IP:PORT for each"
        );

        let vip = self.virtual_server;
        let family = Family::of(vip.ip());
        let backends = self.real_servers.iter().map(|&server| ("--rs", server));
        for (flag, server) in [("--vs", vip)].into_iter().chain(backends) {
            let has_zone = matches!(server, SocketAddr::V6(server) if server.scope_id() != 0);
            ensure!(
                server.port() != 0
                    && !server.ip().is_unspecified()
                    && !server.ip().is_multicast()
                    && !has_zone,
                "{flag} {server} cannot be connected to; give a unicast address without a zone, and a port above 0"
            );
            ensure!(
                Family::of(server.ip()) == family,
                "{flag} {server} is not {family} as --vs is; use one family"
            );
        }
        ensure!(
            !self.real_servers.contains(&vip),
            "--rs {vip} is the virtual server itself; give the backends' own addresses"
        );
        if let Some(ip) = self.ip {
            ensure!(
                Family::of(ip) == family,
                "--ip {ip} is not {family} as --vs is; give this node's {family} address"
            );
        }
        Ok(())
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if !duration.is_zero() && duration <= LONGEST_DURATION => Ok(duration),
        _ => {
            Err("give a duration above zero and up to 24h, such as 500ms, 1.5s or 1m30s".to_owned())
        }
    }
}

fn path(text: &str) -> Result<PathAndQuery, String> {
    let path = text.parse().ok().filter(|_| text.starts_with('/'));
    path.ok_or_else(|| "give a URL path that starts with a slash, such as /readyz".to_owned())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Care {
        #[command(flatten)]
        flags: Flags,
    }

    fn parse(line: &str) -> Result<Flags> {
        let flags = Care::try_parse_from(["care"].into_iter().chain(line.split(' ')))?.flags;
        flags.check()?;
        Ok(flags)
    }

    #[test]
    fn defaults_are_lvscares() {
        let flags =
            parse("--vs 192.0.2.1:6443 --rs 192.0.2.2:6443,192.0.2.3:6443 --rs 192.0.2.4:6443")
                .unwrap();
        assert_eq!(flags.real_servers.len(), 3);
        assert_eq!(
            (flags.interval.as_secs(), flags.health_timeout.as_secs()),
            (5, 10)
        );
        assert_eq!(
            (flags.health_scheme.as_str(), flags.health_path.as_str()),
            ("https", "/healthz")
        );
        assert_eq!(flags.scheduler, "rr");
        assert!(!flags.run_once && !flags.clean);
    }

    #[test]
    fn takes_gos_spellings() {
        let flags = parse("--vs=[fd00::1]:1 --rs=[fd00::2]:1 --run-once --clean=false --health-insecure-skip-verify --mode route --iface lvscare").unwrap();
        assert!(flags.run_once && !flags.clean);
        for (text, millis) in [
            ("250ms", 250),
            ("1.5s", 1500),
            ("1m30s", 90_000),
            ("1h", 3_600_000),
            ("2000us", 2),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn only_cleaning_needs_no_backend() {
        assert!(parse("--vs 192.0.2.1:6443 --clean").is_ok());
        assert!(
            parse("--vs 192.0.2.1:6443")
                .unwrap_err()
                .to_string()
                .contains("pass --rs")
        );
    }

    #[test]
    fn refuses_what_it_cannot_honour() {
        for (extra, cause) in [
            ("--mode link", "use --mode route"),
            ("--iface eth0", "link mode"),
            ("--masqueradebit 3", "link mode"),
            ("--health-insecure-skip-verify=false", "no CA"),
            ("--rs [fd00::2]:6443", "use one family"),
            ("--rs 192.0.2.1:6443", "virtual server itself"),
            ("--rs 192.0.2.3:0", "port above 0"),
            ("--rs api.example:6443", "invalid socket address"),
            ("--ip fd00::2", "this node's IPv4 address"),
            ("--interval 0s", "above zero"),
            ("--interval 5", "such as 500ms"),
            ("--health-timeout 9999999h", "up to 24h"),
            ("--health-path readyz", "starts with a slash"),
            ("--health-status 42", "100..600"),
            ("--health-req-method POST", "unexpected argument"),
        ] {
            let error =
                parse(&format!("--vs 192.0.2.1:6443 --rs 192.0.2.2:6443 {extra}")).unwrap_err();
            assert!(error.to_string().contains(cause), "{extra}: {error}");
        }
    }
}
