//! A cluster that kbundle did not build.

use kbundle_protocol::{Receipt, paths};

use crate::{Host, World, store::SYSTEM};

impl World {
    /// Takes away all that shows kbundle's hand. What stays is a working cluster, as someone else might have set it up.
    pub fn disown(&mut self) {
        for host in &mut self.hosts {
            host.packaged = host.release();
            host.receipt = Receipt::default();
            host.remove(paths::KUBELET_UNIT);
            host.remove(paths::ETCD_GUARD);
            host.blobs.clear();
            host.bundles.clear();
            host.generations.clear();
            host.runs.clear();
        }
        for cluster in &mut self.clusters {
            cluster.store.delete("configmaps", SYSTEM, "kbundle");
            for plural in [
                "validatingadmissionpolicies",
                "validatingadmissionpolicybindings",
                "clusterroles",
                "clusterrolebindings",
            ] {
                cluster.store.retain(plural, |_| false);
            }
        }
    }
}

impl Host {
    /// Empty unless the kubelet runs.
    pub(crate) fn kubelet_command(&self) -> Vec<String> {
        let own = self.text(paths::KUBELET_UNIT).and_then(|unit| {
            unit.lines()
                .find_map(|line| line.strip_prefix("ExecStart="))
        });
        let line =
            own.unwrap_or("/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --max-pods=77");
        line.split(' ')
            .filter(|_| self.kubelet_runs())
            .map(str::to_owned)
            .collect()
    }
}
