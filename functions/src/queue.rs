//! The fair queue. The next job is the oldest of the worktree with the fewest running; among equals,
//! of the worktree that has gone longest without a slot. So a backlog starves nobody, even on one slot.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use testbed_protocol::{JobId, Kind};

use crate::fleet::Fleet;
use crate::model::{Mark, Place, Waiter};
use crate::scaler::Outlook;

/// The slowest poll, in multiples of the fastest.
const SLOWEST_POLL: u32 = 20;
/// A waiter reads the queue again after this many of the fastest polls, or later: the further back
/// and the longer the queue, the later. So all of them together read about as many items a second
/// in a queue of thousands as in one of `SHORT_QUEUE`.
const PLACE_HOLDS: u32 = 4;
const SHORT_QUEUE: usize = 100;
const PLACE_HOLDS_AT_MOST: Duration = Duration::from_mins(5);

#[derive(Clone, Copy, Debug)]
pub struct Turn<'a> {
    pub waiter: &'a Waiter,
    /// How many jobs of its worktree run or wait before it.
    behind: usize,
    running: usize,
}

impl Fleet<'_> {
    /// Those who wait for `kind`, in the order that they would be served if no job ended.
    pub fn line(&self, kind: Kind) -> Vec<Turn<'_>> {
        let mut running = HashMap::<Mark, usize>::new();
        let mut served_at = HashMap::<Mark, Timestamp>::new();
        for host in &self.boxes {
            for holder in host.holders() {
                *running.entry(holder.worktree).or_default() += 1;
            }
            for served in &host.served {
                let at = served_at.entry(served.worktree).or_insert(served.at);
                *at = served.at.max(*at);
            }
        }
        let mut waiters: Vec<&Waiter> = self.waiting(kind).map(|waiter| &**waiter).collect();
        waiters.sort_by_key(|waiter| waiter.since);
        let mut worktrees = HashMap::<Mark, (usize, Timestamp)>::new();
        let mut line = Vec::new();
        for waiter in waiters {
            let running = running.get(&waiter.worktree).copied().unwrap_or_default();
            let served_at = served_at.get(&waiter.worktree).copied().unwrap_or(waiter.since);
            let first = (running, served_at.max(waiter.since));
            let (behind, wanting_since) = worktrees.entry(waiter.worktree).or_insert(first);
            line.push((*wanting_since, Turn { waiter, behind: *behind, running }));
            *behind += 1;
        }
        line.sort_by_key(|(wanting_since, turn)| (turn.behind, *wanting_since));
        line.into_iter().map(|(_, turn)| turn).collect()
    }

    /// Since when the jobs that wait for `kind` have had a claim to new boxes, if they have.
    pub fn starved_since(&self, kind: Kind) -> Option<Timestamp> {
        let first = self.waiting(kind).map(|waiter| waiter.since).min()?;
        // A box that came up while they waited does not start the clock again.
        let due = self.slots(kind).map(|slot| slot.busy_since.min(first) + self.policy.busy_for);
        Some(due.max().unwrap_or(first)).filter(|due| *due <= self.now)
    }

    /// Whether no box for `kind` is healthy, and none comes up.
    pub fn stranded(&self, kind: Kind, outlook: Outlook) -> bool {
        self.slots(kind).next().is_none() && matches!(outlook, Outlook::Closed | Outlook::Stalled)
    }

    /// What to tell the caller of a waiting job.
    pub fn place_in_line(&self, job: &JobId, kind: Kind, outlook: Outlook) -> Place {
        let line = self.line(kind);
        let index = line.iter().position(|turn| turn.waiter.job == *job).unwrap_or(line.len());
        // It goes next if one of its own worktree's jobs is the first to end.
        let contends = |turn: &Turn| {
            turn.running > 0 && turn.behind == turn.running && turn.behind == line[0].behind
        };
        let position = index as u32 + 1;
        let mut distance = if line.get(index).is_some_and(contends) { 1 } else { position };
        let slots = self.slots(kind).count();
        if slots == 0 {
            // No slot can be freed, and a boot takes much longer than a poll.
            distance = distance.max(2);
        }
        let length = line.len().div_ceil(SHORT_QUEUE) as u32;
        let holds =
            (self.policy.poll * PLACE_HOLDS.max(distance * length)).min(PLACE_HOLDS_AT_MOST);
        let poll_after = self.policy.poll * distance.min(SLOWEST_POLL);
        Place {
            position,
            reason: reason(kind, slots, outlook),
            stranded: self.stranded(kind, outlook),
            poll_after: poll_after.min(self.policy.waiter_silent_after / 4),
            stale_at: self.now + holds,
        }
    }
}

fn reason(kind: Kind, slots: usize, outlook: Outlook) -> String {
    let now = match slots {
        0 => format!("no box with a {kind} slot is up"),
        _ => format!("{slots} of {slots} {kind} slots busy"),
    };
    match outlook {
        Outlook::Coming(1) => format!("{now}, 1 box is starting"),
        Outlook::Coming(boxes) => format!("{now}, {boxes} boxes are starting"),
        Outlook::AtMaximum => format!("{now}, the group is at its maximum"),
        Outlook::Closed => format!("{now}, the group's maximum is 0"),
        Outlook::Stalled if slots == 0 => format!("{now}, and none comes up"),
        Outlook::Stalled | Outlook::CanGrow => now,
    }
}
