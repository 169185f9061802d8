use std::path::PathBuf;

use anyhow::anyhow;
use kbundle_builder::review::{self, reasons};
use kbundle_bundles::{Artifact, Bundle, Platform};
use kbundle_engine::count;
use serde_json::json;

use crate::{
    args::bundle::{BundleArgs, require_full},
    failure::{Failure, Result},
    output::{build_progress::size, destination::is_stdout, table, ui::Ui},
};

/// List what a bundle holds, or extract from it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle inspect edge.kb
  kbundle inspect edge.kb --extract kubectl -o tools
  kbundle inspect edge.kb --extract images -o layout    # an OCI layout, to scan")]
pub struct Args {
    #[command(flatten)]
    bundle: BundleArgs,
    /// Write out the artifact of this name, `images` for all images, or `manifest` for the manifest and the lock
    #[arg(long, value_name = "NAME", requires = "output")]
    extract: Option<String>,
    /// The new directory to extract into
    #[arg(short, long, value_name = "DIR", requires = "extract")]
    output: Option<PathBuf>,
    /// Extract only for linux/amd64 or linux/arm64
    #[arg(long, requires = "extract")]
    platform: Option<Platform>,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        if self.output.as_deref().is_some_and(is_stdout) {
            return Err(Failure::misuse(anyhow!(
                "--extract writes a directory, which standard output cannot carry; name a directory"
            )));
        }
        let bundle = self.bundle.open(ui)?;
        let (Some(name), Some(directory)) = (self.extract, self.output) else {
            return ui.result(
                "bundle",
                &as_json(&bundle),
                as_text(&bundle, ui.verbose > 0),
            );
        };
        let artifacts = review::select(bundle.lock(), &name, self.platform);
        let names = if artifacts.is_err() && name == "manifest" {
            review::extract_manifest(bundle.lock(), &directory)?;
            ["kbundle.toml", "kbundle.lock"].map(String::from).into()
        } else {
            let (artifacts, carried) = (artifacts.map_err(Failure::misuse)?, bundle.carried());
            if !artifacts
                .iter()
                .flat_map(|it| it.blobs())
                .all(|it| carried.contains(&it))
            {
                require_full(&bundle)?;
            }
            review::extract(&bundle, &artifacts, &directory, ui).map_err(Failure::of_bundle)?;
            Vec::from_iter(artifacts.iter().map(ToString::to_string))
        };
        let directory = directory.display().to_string();
        ui.result(
            "extracted",
            &json!({ "directory": directory, "artifacts": names }),
            format!("Extracted into {directory}:\n  {}", names.join("\n  ")),
        )
    }
}

fn unpacked_size(artifact: Artifact) -> u64 {
    artifact
        .blobs()
        .iter()
        .fold(0, |sum, blob| sum.saturating_add(blob.size))
}

fn title(artifact: Artifact) -> String {
    match artifact {
        Artifact::Binary(binary) => format!("{} {}", binary.name, binary.version),
        Artifact::Image(image) => image.name(),
        Artifact::Addon(addon) => format!("add-on {}", addon.name),
        Artifact::Packages(set) => format!(
            "{} for {}",
            count(set.packages.len(), "package"),
            set.distribution
        ),
        Artifact::File(file) => format!("file {} ({})", file.to, String::from(file.mode)),
        Artifact::Hook(hook) => format!("hook {} ({})", hook.name, hook.when.name()),
    }
}

fn as_json(bundle: &Bundle) -> serde_json::Value {
    let artifacts = bundle.lock().artifacts().map(|artifact| {
        json!({
            "kind": artifact.kind(),
            "name": artifact.name(),
            "platform": artifact.platform(),
            "size": unpacked_size(artifact),
            "why": reasons(bundle.lock(), artifact),
        })
    });
    let packs = bundle.packs().iter().map(|pack| {
        json!({ "digest": pack.compressed.digest, "size": pack.compressed.size, "unpacked": pack.plain_size() })
    });
    json!({
        "id": bundle.id(),
        "size": bundle.size(),
        "level": bundle.level(),
        "base": bundle.base(),
        "artifacts": Vec::from_iter(artifacts),
        "packs": Vec::from_iter(packs),
        "contents": bundle.lock(),
    })
}

fn as_text(bundle: &Bundle, with_packs: bool) -> String {
    let lock = bundle.lock();
    let unpacked = bundle.packs().iter().map(|pack| pack.plain_size()).sum();
    let mut text = format!(
        "{} {}: Kubernetes {}\nID    {}\nSize  {} at level {}, {} unpacked\n",
        lock.name,
        lock.version,
        lock.kubernetes,
        bundle.id(),
        size(bundle.size()),
        bundle.level(),
        size(unpacked),
    );
    text.extend(bundle.base().map(|base| format!("Base  {base}\n")));

    let mut carried = bundle.carried();
    carried.extend(bundle.patched().into_keys());
    for platform in lock.platforms.iter().copied().map(Some).chain([None]) {
        let row = |artifact: Artifact| {
            let size = match artifact.blobs().iter().any(|blob| carried.contains(blob)) {
                true => size(unpacked_size(artifact)),
                false => "in base".to_owned(),
            };
            [
                format!("  {}", title(artifact)),
                artifact.only().to_string(),
                format!("{size:>8}"),
                reasons(lock, artifact).join("; "),
            ]
        };
        let artifacts = lock.artifacts().filter(|it| it.platform() == platform);
        let rows = Vec::from_iter(artifacts.map(row));
        if !rows.is_empty() {
            let heading = platform.map_or("any platform".to_owned(), |it| it.to_string());
            text.push('\n');
            text += &table::draw_with_remarks([&heading, "HOSTS", "UNPACKED", "WHY"], rows);
        }
    }
    if with_packs {
        text.push_str("\nPacks\n");
        for pack in bundle.packs() {
            let (name, packed) = (pack.compressed.digest.short(), size(pack.compressed.size));
            text += &format!("  {name} {packed:>9}  {}\n", bundle.describe_pack(pack));
        }
    }
    text
}
