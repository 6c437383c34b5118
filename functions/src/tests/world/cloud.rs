//! Auto Scaling as the scaler sees it, with its refusals and its faults.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Result, ensure};
use futures::future::BoxFuture;
use testbed_protocol::BoxId;
use testbed_protocol::api::Group;

use super::wire::{LATENCY, Wire};
use super::{Tally, chance};
use crate::groups::{GroupView, Groups, Terminated};

pub struct Cloud {
    wire: Wire,
    tally: Tally,
    state: Mutex<State>,
}

pub struct State {
    pub heavy: GroupView,
    pub light: GroupView,
    pub image: Option<String>,
    /// The image of every instance that was ever launched.
    pub launched: BTreeMap<BoxId, Option<String>>,
    /// By the scaler.
    pub terminated: Vec<BoxId>,
    pub no_spot: bool,
    /// Left out of the next listing.
    pub hidden: Option<BoxId>,
    /// The chance that a call is throttled, and that its reply is lost.
    pub faults: f64,
    pub throttle_next: bool,
    pub lose_next_reply: bool,
    /// The heavy group's minimum becomes this just after the next listing.
    pub next_minimum: Option<u32>,
}

pub fn empty(group: Group, max: u32) -> GroupView {
    GroupView { group, min: 0, max, desired: 0, live: vec![], leaving: vec![] }
}

impl State {
    pub fn group(&mut self, group: Group) -> &mut GroupView {
        match group {
            Group::Heavy => &mut self.heavy,
            Group::Light => &mut self.light,
        }
    }

    pub fn live(&self) -> Vec<BoxId> {
        [&self.heavy.live[..], &self.light.live[..]].concat()
    }

    /// Starts instances until each group has its count.
    pub fn launch(&mut self) {
        for group in [Group::Heavy, Group::Light] {
            let view = self.group(group);
            view.desired = view.desired.max(view.min);
            assert!(view.desired <= view.max, "{view:?} is past its maximum");
            let short = (view.desired as usize).saturating_sub(view.live.len());
            for _ in 0..if self.no_spot && group == Group::Light { 0 } else { short } {
                let id: BoxId = format!("i-{}", self.launched.len() + 1).parse().unwrap();
                self.launched.insert(id.clone(), self.image.clone());
                self.group(group).live.push(id);
            }
        }
    }

    /// Ends an instance, and answers the group that it was live in.
    pub fn end(&mut self, id: &BoxId) -> Option<&mut GroupView> {
        let view =
            [&mut self.heavy, &mut self.light].into_iter().find(|view| view.live.contains(id))?;
        view.live.retain(|other| other != id);
        view.leaving.push(id.clone());
        Some(view)
    }
}

impl Cloud {
    pub fn new(wire: Wire, tally: Tally) -> Self {
        let state = State {
            heavy: empty(Group::Heavy, 8),
            light: empty(Group::Light, 4),
            image: Some("ami-1".into()),
            launched: BTreeMap::new(),
            terminated: Vec::new(),
            no_spot: false,
            hidden: None,
            faults: 0.0,
            throttle_next: false,
            lose_next_reply: false,
            next_minimum: None,
        };
        Self { wire, tally, state: Mutex::new(state) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    async fn change<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        tokio::time::sleep(LATENCY).await;
        let state = &mut *self.state();
        ensure!(
            !(std::mem::take(&mut state.throttle_next) || chance(state.faults)),
            "rate exceeded"
        );
        let answer = change(state)?;
        state.launch();
        ensure!(!(std::mem::take(&mut state.lose_next_reply) || chance(state.faults)), "no reply");
        Ok(answer)
    }
}

impl Groups for Cloud {
    fn describe(&self) -> BoxFuture<'_, Result<Vec<GroupView>>> {
        Box::pin(async {
            let state = &mut *self.state();
            ensure!(!chance(state.faults / 4.0), "rate exceeded");
            state.launch();
            let (mut views, hidden) =
                (vec![state.heavy.clone(), state.light.clone()], state.hidden.take());
            for view in &mut views {
                view.live.retain(|id| Some(id) != hidden.as_ref());
                state.group(view.group).leaving.clear();
            }
            state.heavy.min = state.next_minimum.take().unwrap_or(state.heavy.min);
            Ok(views)
        })
    }

    fn prepare(&self) -> BoxFuture<'_, Result<()>> {
        self.tally.add("groups prepared");
        Box::pin(async { Ok(()) })
    }

    fn image(&self) -> BoxFuture<'_, Result<Option<String>>> {
        Box::pin(async { Ok(self.state().image.clone()) })
    }

    fn grow(&self, group: Group, desired: u32) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.change(move |state| {
            let view = state.group(group);
            assert!(view.desired < desired && desired <= view.max, "{view:?} was set to {desired}");
            view.desired = desired;
            Ok(())
        }))
    }

    fn terminate<'a>(&'a self, id: &'a BoxId, shrink: bool) -> BoxFuture<'a, Result<Terminated>> {
        Box::pin(self.change(move |state| {
            let record = self.wire.state().ledger.boxes.get(id).cloned();
            let closed = record
                .is_some_and(|host| host.state.leaving().is_some() && host.idle_since().is_some());
            assert!(closed, "box {id} was terminated while it had a job or could get one");
            ensure!(state.live().contains(id), "instance {id} is not in a group");
            let views = [&state.heavy, &state.light];
            if shrink && views.iter().any(|view| view.live.contains(id) && view.desired <= view.min)
            {
                self.tally.add("refused at the minimum");
                return Ok(Terminated::AtMinimum);
            }
            state.end(id).unwrap().desired -= u32::from(shrink);
            state.terminated.push(id.clone());
            Ok(Terminated::Yes)
        }))
    }
}
