//! Debian and Ubuntu.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use kbundle_bundles::Blob;

use crate::host::command;

pub fn install(repository: &Path, packages: &[(PathBuf, Blob)], names: &[String]) -> Result<()> {
    let mut index = String::new();
    for (name, blob) in packages {
        let fields = command::run(
            "dpkg-deb",
            &["--field", &repository.join(name).to_string_lossy()],
        )?;
        index += &format!(
            "{}\nFilename: ./{}\nSize: {}\nSHA256: {}\n\n",
            fields.trim_end(),
            name.display(),
            blob.size,
            blob.digest.hex()
        );
    }
    let place = repository.display();
    fs::write(repository.join("Packages"), index)?;
    // The bundle vouches for them: their index was signed when they were locked.
    fs::write(
        repository.join("sources.list"),
        format!("deb [trusted=yes] file:{place} ./\n"),
    )?;
    for directory in ["lists/partial", "cache/archives/partial", "none"] {
        fs::create_dir_all(repository.join(directory))?;
    }
    let settings = [
        format!("Dir::Etc::SourceList={place}/sources.list"),
        format!("Dir::Etc::SourceParts={place}/none"),
        format!("Dir::State::Lists={place}/lists"),
        format!("Dir::Cache={place}/cache"),
        "APT::Sandbox::User=root".to_owned(),
        "APT::Default-Release=".to_owned(),
        "DPkg::Lock::Timeout=300".to_owned(),
        "DPkg::Options::=--force-confold".to_owned(),
    ];
    let run = |program, arguments: &[&str], names: &[String]| {
        let mut tool = command::new(program);
        tool.env("DEBIAN_FRONTEND", "noninteractive")
            .env("NEEDRESTART_SUSPEND", "1");
        if program == "apt-get" {
            tool.args(["-qq", "--yes"])
                .args(settings.iter().flat_map(|setting| ["-o", setting]));
        }
        tool.args(arguments).args(names);
        command::attempt(tool)
    };
    run("apt-get", &["update"], &[])?.checked("apt-get update")?;
    // With these, apt fails rather than remove or downgrade anything.
    let install = || {
        run(
            "apt-get",
            &[
                "install",
                "--no-remove",
                "--no-install-recommends",
                "--no-allow-downgrades",
            ],
            names,
        )
    };
    let mut outcome = install()?;
    if !outcome.success && outcome.text.contains("dpkg --configure -a") {
        // What this leaves unfinished, the installation mends or reports.
        run(
            "dpkg",
            &["--force-confold", "--configure", "--pending"],
            &[],
        )?;
        outcome = install()?;
    }
    outcome.checked("apt-get install").map(drop)
}
