//! A copy of the table, kept from the writes that the engine accepted. It checks the promises after
//! every commit of every test, whoever made it.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::Value;
use testbed_protocol::api::Group;
use testbed_protocol::{BoxId, JobId, Kind};

use crate::model::{BoxRecord, BoxState, Job, Stage};

#[derive(Default)]
pub struct Ledger {
    pub jobs: BTreeMap<JobId, Job>,
    pub boxes: BTreeMap<BoxId, BoxRecord>,
    pub waiters: BTreeSet<JobId>,
    pub commits: u64,
    revisions: HashSet<String>,
}

impl Ledger {
    pub fn apply(&mut self, request: &str) {
        let request: Value = serde_json::from_str(request).unwrap();
        let writes: Vec<&Value> = match request["TransactItems"].as_array() {
            Some(writes) => {
                writes.iter().map(|write| write.get("Put").unwrap_or(&write["Delete"])).collect()
            }
            None => vec![&request],
        };
        // The answer to a repeated request, which wrote nothing.
        let mut revisions = writes.iter().filter_map(|write| write["Item"]["rev"]["N"].as_str());
        if !revisions.all(|revision| self.revisions.insert(revision.to_owned())) {
            return;
        }
        self.commits += 1;
        let mut touched = Vec::new();
        for write in writes {
            let item = write.get("Item").unwrap_or(&write["Key"]);
            let (key, data) = (item["sk"]["S"].as_str().unwrap(), item["data"]["S"].as_str());
            match (item["pk"]["S"].as_str().unwrap(), data) {
                ("job", data) => {
                    touched.push(self.put_job(serde_json::from_str(data.unwrap()).unwrap()))
                }
                ("box", Some(data)) => {
                    touched.extend(self.put_box(serde_json::from_str(data).unwrap()))
                }
                ("box", None) => {
                    let gone = self.boxes.remove(&key.parse().unwrap());
                    assert!(
                        gone.is_none_or(|gone| matches!(gone.state, BoxState::Terminating { .. }))
                    );
                }
                ("waiter", data) => {
                    let job: JobId = key.parse().unwrap();
                    match data {
                        Some(_) => self.waiters.insert(job.clone()),
                        None => self.waiters.remove(&job),
                    };
                    touched.push(job);
                }
                _ => {}
            }
        }
        touched.iter().for_each(|job| self.check(job));
    }

    fn put_job(&mut self, job: Job) -> JobId {
        let id = job.claim.job.clone();
        let most = if job.claim.kind == Kind::Light && !job.claim.detached { 2 } else { 1 };
        assert!(job.attempts <= most, "job {id} was begun {} times", job.attempts);
        let old = self.jobs.insert(id.clone(), job);
        assert!(
            !old.is_some_and(|old| matches!(old.stage, Stage::Ended { .. })),
            "job {id} was written after its end"
        );
        id
    }

    /// The answer is the jobs that it holds or held.
    fn put_box(&mut self, new: BoxRecord) -> Vec<JobId> {
        let id = new.id.clone();
        let old = self.boxes.insert(id.clone(), new.clone()).unwrap_or_else(|| new.clone());
        if let BoxState::Terminating { .. } = new.state {
            assert_eq!(new.holders().count(), 0, "box {id} is terminated with a job");
        }
        for (before, after) in old.slots.iter().zip(&new.slots) {
            assert!(before.generation <= after.generation, "a generation of box {id} fell");
            let [held, holds] = [before, after]
                .map(|slot| slot.holder.as_ref().map(|holder| &holder.assignment.hold));
            if holds.is_some() && holds != held {
                assert_eq!(held, None, "a slot of box {id} was leased twice");
                assert_eq!(old.state.leaving(), None, "box {id} was leased on its way out");
                assert!(before.generation < after.generation, "box {id} used a generation twice");
            }
        }
        old.holders()
            .chain(new.holders())
            .map(|holder| holder.assignment.hold.job.clone())
            .collect()
    }

    /// A job is in exactly the places that its stage says.
    fn check(&self, id: &JobId) {
        let job = &self.jobs[id];
        assert_eq!(self.waiters.contains(id), job.stage == Stage::Queued, "the waiter of {job:?}");
        let mut places = Vec::new();
        for host in self.boxes.values() {
            for slot in &host.slots {
                let Some(holder) =
                    slot.holder.as_ref().filter(|holder| holder.assignment.hold.job == *id)
                else {
                    continue;
                };
                assert_eq!(slot.kind, job.claim.kind);
                assert!(
                    job.claim.kind == Kind::Light || host.group == Group::Heavy,
                    "job {id} is heavy, on spot"
                );
                assert_eq!(holder.assignment.pulled, matches!(job.stage, Stage::Running { .. }));
                places.push((&host.id, &holder.assignment.hold));
            }
        }
        let lease = job.lease().map(|lease| (&lease.box_id, &lease.hold));
        assert_eq!(places, Vec::from_iter(lease), "the slots of job {id}");
    }
}
