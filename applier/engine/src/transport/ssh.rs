//! Starts agents through OpenSSH.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    path::{Path, PathBuf},
    process::Stdio,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use futures_util::{FutureExt, future::LocalBoxFuture};
use kbundle_manifests::inventory::{Destination, Host, Ssh};
use kbundle_planner::model::data_dirs::store_directory;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{OnceCell, Semaphore};

use super::{
    agent,
    agent_programs::Agents,
    bootstrap,
    connection::{Connection, Transport},
    denial::{Denial, HostKey, Refusal},
    master::{self, Master, Route},
    passwords::Passwords,
};

/// Below the 10 unauthenticated connections from which sshd starts to drop them.
const LOGINS_AT_ONCE: usize = 8;
const UPLOADS_AT_ONCE: usize = 8;
const RETRY_AFTER: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];

type SharedJump = Rc<OnceCell<Result<Rc<Master>, Denial>>>;

/// Starts agents through OpenSSH, or through a shell on the operator's own machine.
pub struct Dialer<'a> {
    agents: &'a Agents,
    passwords: &'a Passwords,
    accept_new_keys: bool,
    approved_keys: RefCell<Vec<HostKey>>,
    jumps: RefCell<HashMap<(String, Option<PathBuf>), SharedJump>>,
    logins: Semaphore,
    uploads: Semaphore,
    /// The ciphers of an ssh without configuration.
    default_ciphers: OnceCell<Option<String>>,
    sockets: tempfile::TempDir,
    count: Cell<usize>,
}

impl Transport for Dialer<'_> {
    fn connect<'a>(&'a self, host: &'a Host) -> LocalBoxFuture<'a, Result<Connection, Denial>> {
        self.dial(host).boxed_local()
    }

    fn approve(&self, keys: Vec<HostKey>) {
        self.approved_keys.borrow_mut().extend(keys);
        self.jumps
            .borrow_mut()
            .retain(|_, jump| matches!(jump.get(), Some(Ok(_))));
    }
}

impl<'a> Dialer<'a> {
    pub fn new(
        agents: &'a Agents,
        passwords: &'a Passwords,
        accept_new_keys: bool,
    ) -> anyhow::Result<Self> {
        allow_many_files();
        // A socket's path must fit in about a hundred bytes, and ssh reads `%` in it as a token.
        let temporary = std::env::temp_dir();
        let suits = |path: &str| {
            path.len() < 40
                && path
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
        };
        let parent = if temporary.to_str().is_some_and(suits) {
            &*temporary
        } else {
            Path::new("/tmp")
        };
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let sockets = tempfile::Builder::new()
            .prefix("kbundle-")
            .permissions(private)
            .tempdir_in(parent);
        Ok(Self {
            agents,
            passwords,
            accept_new_keys,
            approved_keys: RefCell::default(),
            jumps: RefCell::default(),
            logins: Semaphore::new(LOGINS_AT_ONCE),
            uploads: Semaphore::new(UPLOADS_AT_ONCE),
            default_ciphers: OnceCell::new(),
            sockets: sockets.with_context(|| {
                format!("making a directory for SSH sockets in {}", parent.display())
            })?,
            count: Cell::new(0),
        })
    }

    async fn dial(&self, host: &Host) -> Result<Connection, Denial> {
        let launch = bootstrap::Launch {
            agents: self.agents,
            passwords: self.passwords,
            uploads: &self.uploads,
            sudo_password: host
                .ssh
                .sudo_password
                .as_ref()
                .or(host.ssh.password.as_ref()),
            store: store_directory(host),
        };
        let broken = |error: anyhow::Error| Denial::Unreachable(format!("{error:#}"));
        let Some(address) = &host.address else {
            let mut shell = tokio::process::Command::new("/bin/sh");
            // In a group of its own, the agent outlives Ctrl-C for long enough to revoke credentials.
            shell
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .process_group(0);
            let mut shell = shell.spawn().context("starting /bin/sh").map_err(broken)?;
            let streams =
                agent::Streams::new(shell.stdin.take(), shell.stdout.take(), shell.stderr.take());
            let (agent, platform, _) = launch.start(streams.map_err(broken)?).await?;
            return Ok(Connection::new(agent, platform, None));
        };

        let settings = master::Settings::of(address, &host.ssh).await?;
        let jump = match settings.jump(&host.ssh) {
            Some(hops) => Some(self.jump(hops, &host.ssh).await?),
            None => None,
        };
        let master = self
            .login(
                address,
                &host.ssh,
                jump.map_or(Route::Direct, Route::Through),
                self.ciphers(&settings).await,
            )
            .await?;
        let session = Rc::new(openssh::Session::resume_mux(master.socket().into(), None));
        let piped = openssh::Stdio::piped;
        let mut shell = openssh::Session::to_raw_command(session, "/bin/sh");
        let shell = shell
            .stdin(piped())
            .stdout(piped())
            .stderr(piped())
            .spawn()
            .await;
        let mut shell =
            shell.map_err(|error| broken(anyhow!(error).context("starting a shell")))?;
        let streams = agent::Streams::new(
            shell.stdin().take(),
            shell.stdout().take(),
            shell.stderr().take(),
        );
        let (agent, platform, arrival) = launch.start(streams.map_err(broken)?).await?;
        Ok(Connection {
            agent,
            platform,
            arrival,
            _ssh: Some((shell, master)),
        })
    }

    /// OpenSSH's own list with AES-GCM first, which this processor runs several times faster. A configured list stands.
    async fn ciphers(&self, settings: &master::Settings) -> Option<String> {
        let defaults = self
            .default_ciphers
            .get_or_init(master::default_ciphers)
            .await
            .as_deref()?;
        let mut ciphers: Vec<_> = defaults.split(',').collect();
        ciphers.sort_by_key(|cipher| !cipher.contains("-gcm"));
        (has_aes() && settings.get("ciphers") == Some(defaults)).then(|| ciphers.join(","))
    }

    /// One login to each jump host, shared by all the hosts behind it.
    async fn jump(&self, hops: String, ssh: &Ssh) -> Result<Rc<Master>, Denial> {
        let shared = self
            .jumps
            .borrow_mut()
            .entry((hops.clone(), ssh.config.clone()))
            .or_default()
            .clone();
        let login = || async {
            let (route, last) = match hops.rsplit_once(',') {
                Some((earlier, last)) => (Route::JumpHost(Some(earlier.to_owned())), last),
                None => (Route::JumpHost(None), &*hops),
            };
            let address = Destination::try_from(last.trim_start_matches("ssh://").to_owned());
            let address = address.map_err(|cause| {
                Denial::refused(cause, "correct ProxyJump in your ssh configuration")
            })?;
            self.login(&address, ssh, route, None)
                .await
                .map(Rc::new)
                .map_err(|denial| match denial {
                    Denial::Unreachable(cause) => {
                        Denial::Unreachable(format!("jump host {address}: {cause}"))
                    }
                    Denial::Refused(Refusal { cause, remedy }) => {
                        Denial::refused(format!("jump host {address}: {cause}"), remedy)
                    }
                    unknown => unknown,
                })
        };
        shared.get_or_init(login).await.clone()
    }

    async fn login(
        &self,
        address: &Destination,
        ssh: &Ssh,
        route: Route,
        ciphers: Option<String>,
    ) -> Result<Master, Denial> {
        let mut pauses = RETRY_AFTER.iter();
        loop {
            let attempt = master::Login {
                address,
                ssh,
                route: route.clone(),
                ciphers: ciphers.as_deref(),
                socket: self
                    .sockets
                    .path()
                    .join(self.count.replace(self.count.get() + 1).to_string()),
                accept_new_keys: self.accept_new_keys,
                approved_keys: self.approved_keys.borrow().clone(),
                passwords: self.passwords,
            };
            let turn = self.logins.acquire().await;
            let result = attempt.run().await;
            drop(turn);
            match (result, pauses.next()) {
                // A time-out has waited already. What is refused or reset may be sshd shedding load.
                (Err(Denial::Unreachable(cause)), Some(&pause)) if !master::has_waited(&cause) => {
                    tokio::time::sleep(pause).await;
                }
                (result, _) => return result,
            }
        }
    }
}

/// Raises the limit on open files. Each host takes about six, and the usual limit is 1,024.
fn allow_many_files() {
    const ENOUGH: u64 = 10_240;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_some_and(|current| current < ENOUGH) {
        let current = Some(maximum.map_or(ENOUGH, |maximum| maximum.min(ENOUGH)));
        // A run that does need more fails with the cause.
        setrlimit(Resource::Nofile, Rlimit { current, maximum }).ok();
    }
}

fn has_aes() -> bool {
    std::cfg_select! {
        target_arch = "x86_64" => std::arch::is_x86_feature_detected!("aes"),
        target_arch = "aarch64" => std::arch::is_aarch64_feature_detected!("aes"),
        _ => false,
    }
}
