//! Makes a full bundle of a base and its deltas.

use std::{
    collections::{BTreeSet, HashMap},
    io,
};

use anyhow::{Result, ensure};
use kbundle_bundles::{Blob, Bundle, Hasher, Lock, PackPlan, Recipe};

use crate::{
    builder::Builder,
    net::Network,
    pack::{BuildOptions, Built},
    progress::Observer,
    store::Store,
};

/// Restores the full bundle of `lock`, byte for byte.
pub fn merge(
    lock: &Lock,
    chain: &[Bundle],
    options: &BuildOptions,
    observer: &dyn Observer,
) -> Result<Built> {
    options.check_output()?;
    // Beside the output, where there is room for things of this size.
    let directory = std::path::absolute(options.output)?.with_file_name("");
    let scratch = tempfile::Builder::new()
        .prefix(".kbundle-")
        .tempdir_in(directory)?;
    let (store, network) = (&Store::open(scratch.path())?, &Network::offline(observer));
    let builder = Builder {
        store,
        network,
        observer,
    };
    let recipe = Recipe::of(lock, options.level).map_err(anyhow::Error::msg)?;
    let plans = recipe.plan(lock, &BTreeSet::new());
    for bundle in chain {
        if bundle.level() == options.level && bundle.lock().recipe == lock.recipe {
            builder.take_packs(bundle, &plans)?;
        }
    }
    let bases = BTreeSet::from_iter(chain.iter().flat_map(|it| it.patched().into_values()));
    builder.assemble(lock, options, |needed| {
        let is_wanted = |blob: &Blob| needed.contains(blob) || bases.contains(blob);
        for bundle in chain {
            builder.import_some(bundle, is_wanted)?;
        }
        for blob in needed {
            ensure!(
                store.has(*blob),
                "none of these bundles holds {}",
                blob.digest
            );
        }
        Ok(())
    })
}

impl Builder<'_> {
    /// Checks and keeps those of the bundle's packs that the plans would only make again.
    fn take_packs(&self, bundle: &Bundle, plans: &[PackPlan]) -> Result<()> {
        let start =
            |segments: &[kbundle_bundles::Segment]| segments.first().map(|it| (it.blob, it.offset));
        let plans = HashMap::<_, _>::from_iter(plans.iter().map(|it| (start(&it.segments), it)));
        let same = Vec::from_iter(bundle.packs().iter().filter_map(|pack| {
            let plan = plans.get(&start(&pack.segments))?;
            (plan.pack(pack.compressed) == *pack).then_some((plan, pack))
        }));
        let blobs =
            BTreeSet::from_iter(same.iter().flat_map(|it| &it.1.segments).map(|it| it.blob));
        let title = format!("Checking {}", bundle.path().display());
        let task = self.observer.task(&title, Some(bundle.size()));
        let (is_wanted, progress) = (
            |blob: &Blob| blobs.contains(blob),
            |bytes| task.advance(bytes),
        );
        bundle.unpack(is_wanted, |_| Ok(io::sink()), |_, _| Ok(()), progress)?;
        for (plan, pack) in same {
            let mut copy = Hasher::new(self.store.temporary()?);
            let reader = bundle.pack_reader(pack, 0)?;
            io::copy(
                &mut io::BufReader::with_capacity(1 << 18, reader),
                &mut copy,
            )?;
            let (found, file) = copy.finish();
            let path = bundle.path().display();
            ensure!(found == pack.compressed, "{path} changed while it was read");
            self.store.keep_pack(plan, pack, file)?;
        }
        Ok(())
    }
}
