//! Builds the static agent that kbundle embeds.
//!
//! It runs Cargo itself, because `cargo install` ignores a repository's `.cargo/config.toml`.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

fn main() -> Result<(), Box<dyn Error>> {
    let workspace = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("../..");
    for source in [
        "applier/agent/src",
        "applier/agent/Cargo.toml",
        "applier/protocol",
        "bundles/filter/src",
        "bundles/src",
        "Cargo.toml",
        "Cargo.lock",
    ] {
        println!(
            "cargo::rerun-if-changed={}",
            workspace.join(source).display()
        );
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let target = env::var("TARGET")?;
    if !target.contains("linux") {
        // Hosts run Linux, so on any other system every agent lies beside kbundle.
        return Ok(fs::write(out.join("agent"), [])?);
    }

    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. One directory beside the profiles serves them all.
    let directory = out
        .ancestors()
        .nth(4)
        .unwrap_or(&out)
        .join("embedded-agent");
    let status = Command::new(env::var("CARGO")?)
        .current_dir(&workspace)
        .args([
            "build",
            "--locked",
            "--package=kbundle-agent",
            "--profile=agent",
            "--target",
            &target,
            "--target-dir",
        ])
        .arg(&directory)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        // zstd has two decoders each for Huffman codes and for sequences. One of each is enough, and spares 32 kB.
        .env(
            "CFLAGS",
            env::var("CFLAGS").unwrap_or_default()
                + " -DHUF_FORCE_DECOMPRESS_X1 -DZSTD_FORCE_DECOMPRESS_SEQUENCES_SHORT",
        )
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        // Under clippy, the agent would be linted and built a second time.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        // It differs between profiles, and ring builds again whenever it does.
        .env_remove("OUT_DIR")
        .status()?;
    if !status.success() {
        return Err(
            "building the agent failed; it needs a C compiler and the static C library".into(),
        );
    }
    let built = directory.join(&target).join("agent/kbundle-agent");
    let agent = out.join("agent");
    // On arm64, a static program's start-up code reads its unwind tables, and crashes without them.
    if !(target.starts_with("x86_64") && copy_without_unwind_tables(&built, &agent)) {
        fs::copy(built, agent)?;
    }
    Ok(())
}

/// The agent aborts on a panic, so they are only weight. This fails without an objcopy for the target.
fn copy_without_unwind_tables(from: &Path, to: &Path) -> bool {
    Command::new(env::var_os("OBJCOPY").unwrap_or("objcopy".into()))
        .args([
            "--remove-section=.eh_frame",
            "--remove-section=.eh_frame_hdr",
            "--remove-section=.gcc_except_table",
        ])
        .args([from, to])
        .status()
        .is_ok_and(|status| status.success())
}
