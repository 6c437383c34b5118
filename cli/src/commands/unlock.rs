//! `testbed unlock`: stops a slot's job, and takes the slot from it if it will not stop.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use testbed_protocol::api::Unlock;
use testbed_protocol::{Problem, SlotId};

use crate::config::parse_duration;
use crate::context::Context;
use crate::ui;

#[derive(clap::Args)]
pub struct Args {
    /// A box's id, or a prefix that only one box has
    #[arg(value_name = "BOX")]
    name: String,

    /// The slot's number [default: all of the box's]
    slot: Option<u8>,

    /// How long the job has to stop before the slot is taken from it
    #[arg(long, value_name = "DURATION", default_value = "25s", value_parser = parse_duration)]
    grace: Duration,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let fleet = context.fleet().await?;
    let found = fleet.find_box(&args.name).await?;
    let (box_id, mut slots) = (found.box_id, found.slots);
    if let Some(wanted) = args.slot {
        slots.retain(|slot| slot.slot == SlotId(wanted));
        let missing = format!("{box_id} has no slot {wanted}");
        ensure!(!slots.is_empty(), Problem::new(missing, "`testbed status` lists the slots"));
    }

    let jobs: Vec<_> =
        slots.iter().flat_map(|slot| &slot.job).map(|held| held.job.clone()).collect();
    try_join_all(jobs.iter().map(|job| super::cancel::stop(&fleet, job, args.grace))).await?;
    let unlock = Unlock { box_id, jobs };
    let forced = fleet.call(&unlock).await?;
    for slot in slots {
        let how = match slot.job.map(|held| held.job) {
            None => "was free already".to_owned(),
            Some(job) if forced.contains(&job) => {
                format!("is free: job {job} did not stop, and lost it")
            }
            Some(job) => format!("is free: job {job} has stopped"),
        };
        ui::note(format!("slot {} of {} {how}", slot.slot, unlock.box_id));
    }
    Ok(0)
}
