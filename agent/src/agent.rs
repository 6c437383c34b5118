//! The parts of a running agent, and how they are started.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use testbed_protocol::api::{Register, Registered, SlotSpec, Vitals};
use testbed_protocol::aws::Identity;
use testbed_protocol::bucket::Bucket;
use testbed_protocol::client::{CallError, Client};
use testbed_protocol::{BoxId, Outcome, SlotId, limits};
use testbed_snapshot::Store;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::SetOnce;

use crate::attempt::Attempts;
use crate::channel::{self, Door};
use crate::disk::{Cache, Guard, OwnDocker};
use crate::folders::{Folders, PID_FILE};
use crate::health::{Containers, Health};
use crate::journal::Journal;
use crate::layers::Layers;
use crate::sandbox::{self, Sandboxes};
use crate::secrets::Secrets;
use crate::settings::Settings;
use crate::spares::Spares;
use crate::{PidFile, heartbeat, metadata, recovery, retry};

/// How long a box that is shut down gives its jobs' callers to hear of it.
const FAREWELL: Duration = Duration::from_secs(5);
const DOCKER_PATIENCE: Duration = Duration::from_secs(30);

pub struct Agent {
    pub settings: Settings,
    pub folders: Folders,
    pub client: Client,
    pub registration: Register,
    pub registered: Registered,
    pub bucket: Bucket,
    pub door: Door,
    pub journal: Arc<Journal>,
    pub attempts: Attempts,
    /// Set once the leftovers of an earlier agent have been looked for.
    pub recovered: SetOnce<()>,
    /// Set as soon as a clean-up has failed: the journal hears only once the caller has been served.
    pub soiled: SetOnce<()>,
    pub store: Arc<Store>,
    pub layers: Arc<Layers>,
    pub sandboxes: Sandboxes,
    pub spares: Spares,
    pub secrets: Secrets,
    pub health: Arc<Health>,
}

/// Serves until a signal. SIGTERM leaves jobs running for the next agent; SIGINT cancels them.
pub async fn run(settings: Settings) -> Result<()> {
    let folders = Folders::open(&settings.data, &settings.state)?;
    let _alone = PidFile::hold(&folders.state.join(PID_FILE))?;
    let (agent, listener) = Agent::boot(settings, folders).await?;
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Before the disk guard runs: this pins what running jobs use.
    recovery::recover(&agent).await?;
    tokio::spawn(heartbeat::beat_forever(agent.clone()));
    tokio::spawn(channel::serve(agent.clone(), listener));
    tokio::select! {
        () = agent.health.watch(&agent.secrets) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => drop(tokio::time::timeout(FAREWELL, agent.cancel_all()).await),
    }
    // Docker would finish a request of a dead agent, and make what nobody is left to remove.
    tokio::time::timeout(DOCKER_PATIENCE, agent.sandboxes.close()).await.ok();
    Ok(())
}

impl Agent {
    async fn boot(settings: Settings, folders: Folders) -> Result<(Arc<Self>, TcpListener)> {
        folders.drop_caches_of_earlier_boots().await?;
        let mut face = folders.face()?;
        let listener = listen(settings.listen, face.address).await?;
        let mut address = listener.local_addr()?;
        let moved = face.address.replace(address) != Some(address);

        let identity = Arc::new(Identity::default());
        let (id, ami, client) = match &settings.local {
            Some(local) => {
                let client = Client::local(&local.socket, Some(local.box_id.clone()))?;
                (local.box_id.clone(), local.ami.clone(), client)
            }
            None => {
                let endpoint = settings.endpoint.as_deref().context("no --endpoint is set")?;
                let instance = retry::briefly("read the metadata", || {
                    metadata::instance(&settings.metadata_endpoint)
                })
                .await?;
                address.set_ip(instance.address);
                (instance.id, Some(instance.ami), Client::remote(endpoint, identity.clone())?)
            }
        };

        let journal = Arc::new(Journal::open(&folders.state.join("journal.sqlite"))?);
        let sandboxes = Sandboxes::open(sandbox::Settings {
            blocked: settings.blocked(),
            ..sandbox_settings(
                &id,
                &folders.data,
                settings.local.as_ref().map(|local| &*local.socket),
            )
        })
        .await?;
        let store = Arc::new(Store::open(&folders.content(), sandboxes.owner())?);
        let layers = Arc::new(Layers::open(&folders.data, sandboxes.clone())?);
        let health = health(&settings, &id, &sandboxes, vec![store.clone(), layers.clone()]);

        let registration =
            Register { address, certificate: face.key.digest(), ami, vitals: health.vitals() };
        // While the control plane is silent, its last answer lets running jobs' callers back in.
        let earlier = face.registered.clone().filter(|_| !moved);
        let registered = retry::forever("register", || async {
            match (client.call_once(&registration).await, &earlier) {
                (Err(CallError::Silent(_)), Some(earlier)) => Ok(earlier.clone()),
                (answer, _) => Ok(answer?),
            }
        });
        let registered = registered.await;
        if earlier.as_ref() != Some(&registered) {
            face.registered = Some(registered.clone());
            folders.save_face(&face)?;
        }
        tracing::info!(%id, %address, "registered");
        let agent = Self {
            bucket: Bucket::open(&registered.bucket, identity)?,
            door: Door::new(face.key.acceptor()?),
            attempts: Attempts::default(),
            recovered: SetOnce::new(),
            soiled: SetOnce::new(),
            spares: Spares::new(journal.clone(), sandboxes.clone()),
            secrets: Secrets::new(registered.infisical.clone()),
            settings,
            folders,
            client,
            registration,
            registered,
            journal,
            store,
            layers,
            sandboxes,
            health,
        };
        Ok((Arc::new(agent), listener))
    }

    pub fn slot(&self, slot: SlotId) -> Result<&SlotSpec> {
        let found = self.registered.slots.iter().find(|spec| spec.slot == slot);
        found.with_context(|| format!("this box has no slot {slot}"))
    }

    /// How long an attached job waits for its caller to come back.
    pub fn reattach(&self) -> Duration {
        self.settings.reattach.unwrap_or(limits::REATTACH)
    }

    /// Why the box must refuse a job now, if it must.
    pub async fn fault(&self) -> Option<String> {
        self.health.before_job().await.or_else(|| self.quarantine())
    }

    pub fn vitals(&self) -> Vitals {
        let vitals = self.health.vitals();
        let unhealthy = vitals.unhealthy.clone().or_else(|| self.quarantine());
        Vitals { unhealthy, image_built_at: self.settings.image_built_at, ..vitals }
    }

    fn quarantine(&self) -> Option<String> {
        match self.journal.has_quarantined() {
            Ok(any) => {
                (any || self.soiled.initialized()).then(|| "a job could not be cleaned up".into())
            }
            Err(error) => Some(format!("cannot read the journal: {error:#}")),
        }
    }

    async fn cancel_all(&self) {
        let attempts = self.attempts.all();
        for attempt in &attempts {
            attempt.stop(self, Outcome::Cancelled, libc::SIGKILL);
        }
        for attempt in &attempts {
            attempt.delivered.wait().await;
        }
    }
}

/// On the port of the agent before, if any port will do: running jobs' callers come back to it.
async fn listen(wanted: SocketAddr, earlier: Option<SocketAddr>) -> Result<TcpListener> {
    if let Some(earlier) = earlier.filter(|_| wanted.port() == 0)
        && let Ok(listener) = TcpListener::bind(earlier).await
    {
        return Ok(listener);
    }
    TcpListener::bind(wanted).await.with_context(|| format!("cannot listen on {wanted}"))
}

/// `socket` is the local control plane's: its boxes share one path for their host jobs beside it.
pub fn sandbox_settings(id: &BoxId, data: &Path, socket: Option<&Path>) -> sandbox::Settings {
    sandbox::Settings {
        dir: Folders::sandboxes(data),
        box_id: id.clone(),
        host_path: socket.and_then(Path::parent).unwrap_or(data).join("job"),
        docker_host: std::env::var("DOCKER_HOST").ok(),
        blocked: Vec::new(),
        grace: limits::STOP_GRACE,
    }
}

pub fn health(
    settings: &Settings,
    id: &BoxId,
    sandboxes: &Sandboxes,
    caches: Vec<Arc<dyn Cache>>,
) -> Arc<Health> {
    let containers = settings.image.is_some().then(|| Containers {
        sandboxes: sandboxes.clone(),
        postgres_image: settings.postgres_image.clone(),
        prober: id.to_string(),
    });
    let guard = Guard::new(settings.disk_scope(), caches, OwnDocker::of(settings, sandboxes));
    Health::new(guard, containers)
}
