//! What a simulated host says about itself.

use std::path::PathBuf;

use kbundle_bundles::Digest;
use kbundle_protocol::*;

use crate::{
    Host,
    host::{KUBELET_CONFIG, KUBELET_KUBECONFIG},
};

pub fn facts(host: &Host, asked: Gather) -> Facts {
    let directory = |path: PathBuf| Directory {
        has_etcd_member: path.ends_with("etcd") && host.etcd.is_some(),
        path,
        free_bytes: 1 << 40,
        total_bytes: 1 << 40,
        root_only: true,
        ..Directory::default()
    };
    let ports = [
        (10250, host.kubelet_runs()),
        (6443, host.runs("kube-apiserver")),
        (2379, host.runs("etcd")),
        (2380, host.runs("etcd")),
    ];
    Facts {
        hostname: host.name.clone(),
        machine_id: host.name.clone(),
        cpus: 4,
        memory_bytes: 8 << 30,
        systemd: true,
        addresses: vec![host.address()],
        listening_ports: ports
            .into_iter()
            .filter_map(|(port, listens)| listens.then_some(port))
            .collect(),
        commands: asked.commands.into_iter().collect(),
        directories: asked.directories.into_iter().map(directory).collect(),
        kernel: Kernel {
            cgroup_v2: true,
            ipvs: host.has_ipvs,
            cgroup_controllers: ["cpu", "cpuset", "memory", "pids"].map(String::from).into(),
            modules: asked.modules.into_iter().collect(),
            ..Kernel::default()
        },
        kubernetes: KubernetesFiles {
            ca: host.text(paths::CLUSTER_CA).map(str::to_owned),
            kubelet_kubeconfig: host.has(KUBELET_KUBECONFIG),
            kubelet_config: host.has(KUBELET_CONFIG),
            api_server: host
                .pod("kube-apiserver")
                .map(|_| (host.bound_ip, 6443).into()),
            components: host
                .components()
                .map(|(name, pod)| (name.to_owned(), pod.clone()))
                .collect(),
            service_account_key: host.text(paths::SERVICE_ACCOUNT_KEY).map(Digest::of),
            kubelet_command: host.kubelet_command(),
            ..KubernetesFiles::default()
        },
        etcd: host.pod("etcd").map(|pod| EtcdData {
            directory: pod.flag("data-dir").map(PathBuf::from),
            database_bytes: host.etcd.map(|_| 4_000_000),
            total_bytes: 4_000_000,
        }),
        receipt: host.receipt.clone(),
        bundles: host.bundles.keys().copied().collect(),
        renewal: host.renewal,
        node_ips: host.node_ips(),
        ..Facts::default()
    }
}

pub fn survey(host: &Host, wanted: Survey) -> Findings {
    let (receipt, generation) = (&host.receipt, wanted.generation.id());
    let in_use = receipt.bundle.and_then(|id| host.bundles.get(&id));
    let is_new = |digest| {
        receipt.generation != Some(generation)
            && in_use.is_none_or(|(_, share)| !share.blobs.contains(digest))
    };
    let images = wanted.images.iter().flat_map(|set| &set.images);
    Findings {
        missing_blobs: wanted
            .blobs
            .iter()
            .filter(|blob| !host.blobs.contains(&blob.digest))
            .map(|blob| (blob.digest, 0))
            .collect(),
        keeps_contents: host.bundles.contains_key(&wanted.bundle),
        programs_installed: receipt.bundle == Some(wanted.bundle)
            && receipt.generation == Some(generation),
        new_programs: wanted
            .generation
            .files
            .iter()
            .filter(|file| is_new(&file.digest))
            .map(|file| file.path.clone())
            .collect(),
        programs_staged: host.generations.contains_key(&generation),
        missing_images: images
            .filter(|image| !host.images.contains(image))
            .map(|image| image.name().to_owned())
            .collect(),
        drift: wanted
            .parts
            .iter()
            .filter_map(|part| Some((part.kind, host.drift(part)?)))
            .collect(),
        ..Findings::default()
    }
}
