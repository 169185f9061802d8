//! Runs Debian's docker-registry on loopback.

use std::{
    fs,
    net::{SocketAddr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    sync::mpsc,
    thread::{self, JoinHandle},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Run, cache, outside_tools, retry};

pub struct Registry {
    pub address: SocketAddr,
    stop: mpsc::Sender<()>,
    parent: Option<JoinHandle<()>>,
    _storage: TempDir,
}

impl Registry {
    /// Serves a private union of the storage directories `sources`, so pushing to it leaves the cache alone.
    pub fn start(program: &Path, sources: &[PathBuf]) -> Self {
        let storage = cache::scratch();
        let union = storage.path().join("docker/registry/v2");
        fs::create_dir_all(&union).unwrap();
        for source in sources {
            let source = source.join("docker/registry/v2");
            // Blobs never change, so they can be shared; tags are rewritten in place.
            for (flags, part) in [("-alf", "blobs"), ("-a", "repositories")] {
                if !source.join(part).exists() {
                    continue;
                }
                Command::new("cp")
                    .arg(flags)
                    .arg(source.join(part))
                    .arg(&union)
                    .run()
                    .success();
            }
        }

        Self::serve(program, storage, |_| {})
    }

    /// An empty registry. `configure` edits its settings, to add TLS or a password.
    pub fn empty(configure: impl FnOnce(&mut Value)) -> Self {
        let program = outside_tools().join("usr/bin/docker-registry");
        Self::serve(&program, cache::scratch(), configure)
    }

    fn serve(program: &Path, storage: TempDir, configure: impl FnOnce(&mut Value)) -> Self {
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let config = storage.path().join("config.yml");
        let mut settings = json!({
            "version": "0.1",
            "log": { "level": "error", "accesslog": { "disabled": true } },
            "storage": { "filesystem": { "rootdirectory": storage.path() } },
            "http": { "addr": address },
        });
        configure(&mut settings);
        fs::write(&config, settings.to_string()).unwrap();

        let mut command = Command::new("setpriv");
        command
            .arg("--pdeathsig=KILL")
            .arg(program)
            .arg("serve")
            .arg(config);
        let (stop, stopped) = mpsc::channel();
        let (report, reported) = mpsc::channel();
        // The kernel kills the registry when the thread that started it ends, as under SIGKILL.
        let parent = thread::spawn(move || {
            let server = command.start();
            retry("the registry listens", 30, || {
                TcpStream::connect(address).map_err(|_| server.printed())
            });
            report.send(()).unwrap();
            let _ = stopped.recv();
        });
        reported.recv().expect("the registry did not start");
        Self {
            address,
            stop,
            parent: Some(parent),
            _storage: storage,
        }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.parent.take().map(JoinHandle::join);
    }
}
