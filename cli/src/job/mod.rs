//! A run, from its plan to its verdict.
//!
//! [`start`] claims the slots while the worktree is scanned. A `driver` then takes each job through
//! the queue and its leases, over one `session` after another, and `ending` tells the user.

pub mod carrier;
mod driver;
pub mod ending;
pub mod env;
mod input;
mod junit;
pub mod link;
pub mod output;
pub mod plan;
pub mod record;
pub mod report;
mod results;
mod session;
pub mod stored;
mod tree;
mod verdict;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::join_all;
use testbed_protocol::api::{Cancel, JobView};
use testbed_protocol::client::CallError;
use testbed_protocol::{JobId, Problem};

use self::driver::Driver;
use self::ending::Ended;
use self::plan::{Part, Plan};
use self::tree::{Scan, spawn_scan};
use crate::context::Checkout;
use crate::fleet::Fleet;
use crate::{fallback, interrupt, ui};

/// The longest that a failing run tries to give its slot back. After that, the lease expires.
const WITHDRAW: Duration = Duration::from_secs(10);

/// What the jobs of one run share.
struct Run {
    home: PathBuf,
    plan: Plan,
    fleet: Fleet,
    scan: Scan,
    began: Instant,
}

/// Runs the plan to its end, or hands it to a carrier if it is detached. Returns the exit status.
pub async fn start(home: &Path, checkout: Checkout, plan: Plan) -> Result<u8> {
    let began = Instant::now();
    plan.check_size()?;
    let scan = spawn_scan({
        let home = home.to_owned();
        move || checkout.scan(&home)
    });
    let fleet = Fleet::connect(home, &plan.record.target).await?;
    interrupt::listen()?;
    let run = Run { home: home.to_owned(), plan, fleet, scan, began };

    let views = run.claim().await?;
    let record = &run.plan.record;
    if run.plan.detached {
        return carrier::hand_over(&run).await;
    }
    // `sync` must not take the place of the job that `wait` and `logs` mean by default.
    if !run.plan.spec.argv.is_empty()
        && let Err(error) = record.save(home)
    {
        ui::warn(format!("{error:#}"));
    }
    let ended: Vec<Ended> = run.drive(views).await.into_iter().flatten().collect();
    ending::conclude(home, &run.fleet, record, ended).await
}

impl Run {
    /// Claims a slot for every part, or for none.
    ///
    /// A signal does not cut this short: a cancel that overtook its claim would leave a lease.
    async fn claim(&self) -> Result<Vec<JobView>> {
        let (parts, layer) = (self.plan.record.parts(), self.plan.record.layer(&self.home));
        let claims: Vec<_> = parts.iter().map(|p| self.plan.claim(p, &layer)).collect();
        let answers = join_all(claims.iter().map(|claim| self.fleet.client.call(claim))).await;
        let may_hold_a_slot = |answer| !matches!(answer, &Err(CallError::Refused(_)));
        let must_withdraw = answers.iter().any(may_hold_a_slot);
        let views: Result<_> = answers.into_iter().map(|answer| Ok(answer?)).collect();
        if let Err(error) = &views
            && must_withdraw
        {
            self.withdraw_all(Some(Problem::of(error))).await;
        }
        views
    }

    /// Takes every part to its end. A detached part has none: it is left once it has started.
    async fn drive(&self, views: Vec<JobView>) -> Vec<Option<Ended>> {
        let parts = self.plan.record.parts().into_iter();
        let drive = |(part, view): (Part, JobView)| Driver::new(self, part, view).drive();
        join_all(parts.zip(views).map(drive)).await
    }

    /// Ends a job through the API: as lost if there is a problem, else as cancelled.
    async fn withdraw(&self, job: &JobId, problem: Option<Problem>) {
        if self.fleet.is_stopped() {
            return;
        }
        let job = job.clone();
        let cancel = async {
            if let Ok(view) = self.fleet.client.call(&Cancel { job, problem }).await {
                fallback::stop(&self.fleet.client, &view).await;
            }
        };
        // The user must hear why the run ended, not that the API is silent too.
        let _ = tokio::time::timeout(WITHDRAW, cancel).await;
    }

    async fn withdraw_all(&self, problem: Option<Problem>) {
        let parts = self.plan.record.parts();
        join_all(parts.iter().map(|p| self.withdraw(&p.job, problem.clone()))).await;
    }
}
