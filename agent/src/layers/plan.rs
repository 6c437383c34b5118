//! What a tree needs set up. Working that out reads lockfiles and hundreds of manifests, so recent
//! answers are kept, each with the part of the tree that it rests on.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use testbed_protocol::{Project, Setup};
use testbed_snapshot::Tree;

use super::inputs::{Inputs, Reader, Watch};
use super::node::NodeProject;

/// Each holds the project's manifests: up to a megabyte.
const KEPT: usize = 16;

#[derive(Debug)]
pub struct Plan {
    pub inputs: Inputs,
    pub install: Install,
}

#[derive(Debug)]
pub enum Install {
    Nothing,
    /// The command in `[setup]`.
    Explicit(String),
    Node(NodeProject),
}

impl Plan {
    fn make(reader: &mut Reader, setup: &Setup) -> Result<Self> {
        let mut inputs = Inputs::default();
        let install = match &setup.run {
            Some(command) => Install::Explicit(command.clone()),
            None => NodeProject::detect(reader, &mut inputs, setup)?
                .map_or(Install::Nothing, Install::Node),
        };
        inputs.copy_beside(reader.select(&setup.inputs)?);
        Ok(Self { inputs, install })
    }
}

#[derive(Default)]
pub struct Plans(Mutex<VecDeque<Kept>>);

struct Kept {
    project: Project,
    setup: Setup,
    watch: Watch,
    digest: blake3::Hash,
    plan: Arc<Plan>,
}

impl Plans {
    pub fn get(&self, project: &Project, setup: &Setup, tree: &Tree) -> Result<Arc<Plan>> {
        let holds = |kept: &Kept| {
            kept.project == *project
                && kept.setup == *setup
                && kept.watch.digest(tree) == kept.digest
        };
        let found = {
            let mut plans = self.0.lock();
            (plans.iter().position(holds))
                .and_then(|index| plans.remove(index))
                .map(|kept| keep(&mut plans, kept))
        };
        if let Some(plan) = found {
            return Ok(plan);
        }
        let mut reader = Reader::new(tree);
        let plan = tokio::task::block_in_place(|| Plan::make(&mut reader, setup))?;
        let kept = Kept {
            project: project.clone(),
            setup: setup.clone(),
            digest: reader.watch.digest(tree),
            watch: reader.watch,
            plan: plan.into(),
        };
        Ok(keep(&mut self.0.lock(), kept))
    }
}

fn keep(plans: &mut VecDeque<Kept>, kept: Kept) -> Arc<Plan> {
    let plan = kept.plan.clone();
    plans.push_front(kept);
    plans.truncate(KEPT);
    plan
}
