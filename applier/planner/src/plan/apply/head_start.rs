//! Lets the control plane that creates a cluster install before the other hosts.
//!
//! Hosts often share a hypervisor or a disk array. Where they share none, the others lose nothing:
//! they install while `kubeadm init` runs, which they would have waited for anyway.

use kbundle_protocol::Entry;

use super::{action::Action, planner::Planner, task::Task};

/// Bytes on the init node. More take longer to install than `kubeadm init` does.
const SMALL: u64 = 1_500_000_000;

impl Planner<'_> {
    pub(super) fn give_head_start(&mut self) {
        let init_node = self
            .lanes
            .iter()
            .find(|lane| lane.entry == Some(Entry::Init));
        let init_node = init_node.filter(|lane| lane.diff.artifacts.size() <= SMALL);
        let Some(init_node) = init_node.map(|lane| lane.diff.node.id()) else {
            return;
        };
        // The init node's steps come first.
        let mut import = None;
        for (id, step) in self.plan.steps.iter_mut().enumerate() {
            match step.task {
                Task::OnHost(diff, Action::Import) if diff.node.id() == init_node => {
                    import = Some(id)
                }
                Task::OnHost(_, Action::Install) => step.after.extend(import),
                _ => {}
            }
        }
    }
}
