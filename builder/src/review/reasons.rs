//! Why an artifact is in a bundle.

use kbundle_addons::answers;
use kbundle_bundles::{Addon, Artifact, Image, Lock, Purpose};

use crate::image_names::name_of;

pub fn reasons(lock: &Lock, artifact: Artifact) -> Vec<String> {
    match artifact {
        Artifact::Image(image) => for_image(lock, image),
        Artifact::Packages(set) => vec![format!(
            "for {}",
            Vec::from_iter(set.names.iter().cloned()).join(", ")
        )],
        Artifact::Addon(addon) => {
            let chart = addon
                .chart
                .iter()
                .map(|chart| format!("chart {} {}", chart.name, chart.version));
            chart
                .chain(addon.pod_network.then(|| "the pod network".to_owned()))
                .chain(
                    addon
                        .network_policy
                        .then(|| "enforces NetworkPolicy".to_owned()),
                )
                .collect()
        }
        _ => Vec::new(),
    }
}

fn for_image(lock: &Lock, image: &Image) -> Vec<String> {
    let name = name_of(image).to_string();
    let own = match image.purpose {
        Purpose::Addon => None,
        Purpose::Listed => Some("listed"),
        Purpose::Lvscare => Some("the VIP"),
        _ => Some("kubeadm"),
    };
    let of_addon = |addon: &Addon| {
        let sighting = addon
            .images
            .iter()
            .chain(&addon.mentions)
            .find(|it| answers(it, &name))?;
        Some(format!("{} of add-on {}", sighting.place, addon.name))
    };
    own.map(str::to_owned)
        .into_iter()
        .chain(lock.addons.iter().filter_map(of_addon))
        .collect()
}
