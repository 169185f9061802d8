use std::{fs, path::PathBuf};

use anyhow::Context;
use kbundle_manifests::schema;

use crate::{failure::Result, output::ui::Ui};

/// Make shell completions, man pages or an editor's schemas
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle generate completions bash >/etc/bash_completion.d/kbundle
  kbundle generate schema hosts >hosts.schema.json
  kbundle generate man /usr/local/share/man/man1")]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Print a shell's completions
    #[command(after_help = "Example:\n  kbundle generate completions zsh >~/.zfunc/_kbundle")]
    Completions { shell: clap_complete::Shell },
    /// Print the JSON Schema of kbundle.toml or hosts.toml
    #[command(after_help = "Example:\n  kbundle generate schema hosts >hosts.schema.json")]
    Schema { file: Described },
    /// Write a man page for each command
    #[command(after_help = "Example:\n  kbundle generate man /usr/local/share/man/man1")]
    Man { directory: PathBuf },
}

#[derive(Clone, clap::ValueEnum)]
enum Described {
    Kbundle,
    Hosts,
}

impl Args {
    pub fn run(self, ui: &Ui, mut cli: clap::Command) -> Result {
        match self.what {
            What::Completions { shell } => {
                // Straight to stdout, it would panic on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut cli, "kbundle", &mut script);
                ui.write(&script)
            }
            What::Schema {
                file: Described::Kbundle,
            } => ui.write(schema::manifest().as_bytes()),
            What::Schema {
                file: Described::Hosts,
            } => ui.write(schema::inventory().as_bytes()),
            What::Man { directory } => {
                let written = fs::create_dir_all(&directory)
                    .and_then(|()| clap_mangen::generate_to(cli, &directory));
                Ok(written.with_context(|| format!("writing to {}", directory.display()))?)
            }
        }
    }
}
