//! Puts a node's new address into its files. They are edited and not made anew, so what the site has changed in them stays.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::Result;
use kbundle_protocol::paths;

use crate::host::{facts, files, systemd};

pub fn move_to(to: IpAddr) -> Result<()> {
    if let Some(from) = facts::kubernetes_files()?
        .api_server
        .filter(|it| it.ip() != to)
    {
        // The API server's goes last, since it shows the former address.
        let manifests = ["etcd", "kube-apiserver"].map(paths::manifest);
        for path in paths::kubeconfigs().map(PathBuf::from).chain(manifests) {
            if let Some(text) = files::read_if_present(&path)? {
                files::rewrite(&path, replaced(&text, from.ip(), to).as_bytes())?;
            }
        }
    }
    systemd::restart("kbundle-upkeep.service")
}

/// Only where the address stands whole, alone or before a port.
pub fn replaced(text: &str, from: IpAddr, to: IpAddr) -> String {
    let is_between = |c: char| !c.is_ascii_alphanumeric() && !".:[]".contains(c);
    let replace = |piece: &str| {
        let (word, rest) = piece.split_at(piece.trim_end_matches(is_between).len());
        match word.parse::<SocketAddr>() {
            Ok(address) if address.ip() == from => {
                format!("{}{rest}", SocketAddr::new(to, address.port()))
            }
            _ if word.parse() == Ok(from) => format!("{to}{rest}"),
            _ => piece.to_owned(),
        }
    };
    text.split_inclusive(is_between).map(replace).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_whole_address_is_replaced() {
        let moved = |text, from: &str, to: &str| {
            super::replaced(text, from.parse().unwrap(), to.parse().unwrap())
        };
        assert_eq!(
            moved(
                "a=10.0.0.1\nurls=https://10.0.0.1:2380,https://10.0.0.11:2380 110.0.0.1 é10.0.0.1.x",
                "10.0.0.1",
                "10.9.0.2"
            ),
            "a=10.9.0.2\nurls=https://10.9.0.2:2380,https://10.0.0.11:2380 110.0.0.1 é10.0.0.1.x"
        );
        assert_eq!(
            moved(
                "host: fd00::1\nend: '[fd00::1]:6443' fd00::1:2",
                "fd00::1",
                "fd01::2"
            ),
            "host: fd01::2\nend: '[fd01::2]:6443' fd00::1:2"
        );
    }
}
