//! The control plane's API: `POST /caller/<verb>` and `POST /box/<verb>`, in JSON.
//!
//! Every call is safe to repeat. Who calls comes from IAM, never from the body. A refusal has a 4xx
//! status and a [`Problem`] as its body; 429 and 5xx mean "try again".

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{
    BoxId, Digest, Generation, JobId, Kind, Problem, Project, SlotId, Ticket, Verdict, WorktreeId,
};

/// Carries the client's [`VERSION`](crate::VERSION).
pub const VERSION_HEADER: &str = "x-testbed-protocol";
/// In local mode there is no IAM: on the private socket, an agent says which box it is.
pub const LOCAL_BOX_HEADER: &str = "x-testbed-local-box";

/// A request, with its route and the type of its answer.
pub trait Call: Serialize + DeserializeOwned {
    const PATH: &'static str;
    type Reply: Serialize + DeserializeOwned;
}

macro_rules! calls {
    ($($path:literal: $call:ty => $reply:ty,)*) => {
        $(impl Call for $call {
            const PATH: &'static str = $path;
            type Reply = $reply;
        })*
    };
}

calls! {
    "/caller/claim": Claim => JobView,
    "/caller/poll": Poll => JobView,
    "/caller/cancel": Cancel => JobView,
    "/caller/find": Find => JobView,
    "/caller/jobs": Jobs => Vec<JobSummary>,
    "/caller/status": Status => FleetStatus,
    "/caller/unlock": Unlock => Vec<JobId>,
    "/box/register": Register => Registered,
    "/box/heartbeat": Heartbeat => Orders,
    "/box/pull": Pull => Assignment,
    "/box/report": Report => Reported,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Group {
    /// On demand, with a heavy and a light slot.
    Heavy,
    /// Spot, with two light slots.
    Light,
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Heavy => "heavy",
            Self::Light => "light",
        })
    }
}

/// Asks for a slot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub job: JobId,
    pub kind: Kind,
    pub project: Project,
    pub worktree: WorktreeId,
    /// For listings only.
    pub command: String,
    pub detached: bool,
    #[serde(default)]
    pub grants: Vec<String>,
    /// The layer that this worktree's last job used, which this one will probably use too.
    #[serde(default)]
    pub layer: Option<String>,
}

/// Keeps a waiting job in the queue, and says where the job stands. Only the process that will bring
/// the job to its box may poll: all others [`Find`] it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Poll {
    pub job: JobId,
}

/// Says where a job stands, and changes nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Find {
    /// A job's id, or a prefix that only one job has.
    pub prefix: String,
}

/// Ends a job that no box has pulled. For any other, asks its box to stop it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cancel {
    pub job: JobId,
    /// Why the caller gives up, if not by choice: the outcome is then `lost`, not `cancelled`.
    #[serde(default)]
    pub problem: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobView {
    pub job: JobId,
    pub kind: Kind,
    /// How many boxes began the job. A box that refused it does not count.
    pub attempts: u32,
    pub state: JobState,
    /// Where logs and results are stored: see [`crate::bucket`].
    pub bucket: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum JobState {
    Queued {
        /// 1 is next.
        position: u32,
        /// Why it waits, such as "2 of 2 boxes busy, the group is at its maximum".
        reason: String,
        #[serde(with = "crate::duration")]
        poll_after: Duration,
        /// No box for it is healthy, and none comes up.
        #[serde(default)]
        stranded: bool,
    },
    Leased(Lease),
    /// It runs on the fallback's runners, at `url` once that is known.
    Away {
        url: Option<String>,
    },
    Ended {
        verdict: Verdict,
        /// The box of its last attempt, if it had one.
        box_id: Option<BoxId>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub box_id: BoxId,
    pub hold: Hold,
    pub address: SocketAddr,
    pub certificate: Digest,
    /// Only for the caller who made the claim.
    pub ticket: Option<Ticket>,
}

/// One lease of one slot of a box.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hold {
    pub job: JobId,
    pub slot: SlotId,
    pub generation: Generation,
}

/// Lists the latest jobs, newest first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Jobs {
    pub limit: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSummary {
    pub job: JobId,
    pub kind: Kind,
    pub project: Project,
    pub caller: String,
    pub command: String,
    pub box_id: Option<BoxId>,
    pub claimed_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub outcome: Option<crate::Outcome>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetStatus {
    pub now: Timestamp,
    pub boxes: Vec<BoxStatus>,
    /// In the order that they will be served: the first 1,000 of each kind.
    pub queue: Vec<JobSummary>,
    /// The scaler's latest, newest first.
    pub decisions: Vec<Decision>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BoxStatus {
    pub box_id: BoxId,
    pub group: Group,
    pub address: SocketAddr,
    pub certificate: Digest,
    pub ami: Option<String>,
    pub registered_at: Timestamp,
    pub seen_at: Timestamp,
    /// Why it takes no more jobs, if it is on its way out.
    pub draining: Option<String>,
    pub vitals: Vitals,
    pub slots: Vec<SlotStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotStatus {
    pub slot: SlotId,
    pub kind: Kind,
    pub job: Option<JobSummary>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub at: Timestamp,
    pub action: String,
    pub reason: String,
}

/// Frees stuck slots. The answer is the jobs that this call ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unlock {
    pub box_id: BoxId,
    /// Named by their jobs, so that a repeated call cannot end the next job in the same slot.
    pub jobs: Vec<JobId>,
}

/// An agent's first call, repeated after each restart. It keeps the box's leases.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Register {
    pub address: SocketAddr,
    pub certificate: Digest,
    pub ami: Option<String>,
    pub vitals: Vitals,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registered {
    pub slots: Vec<SlotSpec>,
    pub bucket: String,
    pub infisical: Option<Infisical>,
    #[serde(with = "crate::duration")]
    pub heartbeat: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotSpec {
    pub slot: SlotId,
    pub kind: Kind,
    /// In bytes.
    pub memory: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Infisical {
    pub url: String,
    pub identity_id: String,
}

/// A place in Infisical that a job may read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub name: String,
    pub project_id: String,
    pub environment: String,
    pub path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vitals {
    /// Why the box must be replaced, if it must.
    pub unhealthy: Option<String>,
    pub disks: Vec<DiskUse>,
    pub memory_free: u64,
    pub memory_total: u64,
    /// When the box's image was built.
    pub image_built_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskUse {
    pub name: String,
    pub bytes_used: u64,
    pub bytes_total: u64,
    pub inodes_used: u64,
    pub inodes_total: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    pub vitals: Vitals,
    /// The leases that the box works on and has not yet reported.
    pub holds: Vec<Hold>,
    /// The keys of its layers, the latest used first.
    pub layers: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Orders {
    /// Every lease of the box, pulled or not.
    pub assignments: Vec<Assignment>,
    /// Those of the heartbeat's holds that are no longer the box's: their jobs must stop.
    pub refused: Vec<Hold>,
}

/// Takes a lease whose caller has connected. From then on it does not expire.
/// Refused unless the lease is this box's, in time, and the ticket's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pull {
    pub hold: Hold,
    pub ticket: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub hold: Hold,
    pub ticket: Digest,
    pub project: Project,
    pub detached: bool,
    pub grants: Vec<Grant>,
    pub pulled: bool,
    /// Somebody has cancelled the job.
    pub cancel: bool,
}

/// Gives a lease back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub hold: Hold,
    pub ending: Ending,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Verdict(Verdict),
    /// The command never started, so the job is placed again at no cost.
    Refused {
        reason: String,
        /// The box is at fault, and must get no job until a heartbeat says that it is well.
        unhealthy: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reported {
    /// Now, or by an earlier copy of this report.
    Accepted,
    /// The lease had ended in another way, and this report changed nothing.
    Superseded,
}
