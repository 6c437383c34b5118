//! Seeded workdays on the real planner, queue and placement, against the same fleet under the rule
//! "one more box every two minutes". `docs/scaling.md` has the figures that this prints.

use std::collections::BTreeMap;
use std::time::Duration;

use testbed_protocol::api::{Group, Hold};
use testbed_protocol::{BoxId, Kind};

use super::world::epoch;
use super::world::scene::Scene;
use crate::Policy;
use crate::model::{Job, age};
use crate::scaler::plan::Step;
use crate::table::Stored;

const DAYS: u64 = 30;
const DAY: u64 = 8 * 3600;
const BOOT: u64 = 90;
const WAKE: u64 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Rule {
    Backlog,
    OneEveryTwoMinutes,
}

enum Happening {
    Arrives { kind: Kind, runs_for: u64 },
    Ends(BoxId, Hold),
    Boots(BoxId, Group),
    Tick,
}

#[derive(Default)]
struct Agenda(BTreeMap<(u64, usize), Happening>, usize);

impl Agenda {
    fn add(&mut self, second: u64, happening: Happening) {
        self.1 += 1;
        self.0.insert((second, self.1), happening);
    }

    /// A job every 10 minutes on average and four bursts of 6 to 16, with a median length of 6 minutes.
    fn of_day(seed: u64, heavy_share: f64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut arrivals: Vec<u64> = (0..DAY / 600).map(|_| random.u64(..DAY)).collect();
        for _ in 0..4 {
            let start = random.u64(..DAY);
            arrivals.extend((0..random.u32(6..=16)).map(|_| start + random.u64(..30)));
        }
        let mut agenda = Self::default();
        for second in arrivals {
            let kind = if random.f64() < heavy_share { Kind::Heavy } else { Kind::Light };
            let normal = (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
            agenda.add(
                second,
                Happening::Arrives { kind, runs_for: (360.0 * (0.5 * normal).exp()) as u64 },
            );
        }
        (0..(DAY + 4 * 3600) / 60)
            .for_each(|minute| agenda.add(minute * 60 + random.u64(..60), Happening::Tick));
        agenda
    }
}

struct Day<'a> {
    rule: Rule,
    agenda: Agenda,
    scene: Scene<'a>,
    /// The queued jobs, with their arrivals and lengths.
    jobs: Vec<(Job, u64, u64)>,
    grown_at: Option<u64>,
    waits: Vec<u64>,
    box_seconds: u64,
}

impl Day<'_> {
    /// From an empty fleet until it is empty again.
    fn run(&mut self) {
        let mut before = 0;
        while let Some(((second, _), happening)) = self.agenda.0.pop_first() {
            self.box_seconds += (second - before) * self.boxes();
            before = second;
            let now = epoch() + Duration::from_secs(second);
            self.scene.fleet().now = now;
            match happening {
                Happening::Arrives { kind, runs_for } => {
                    let job = self.scene.job(kind);
                    self.scene.fleet().waiters.push(Stored::unwritten(job.waiter(now)));
                    self.jobs.push((job, second, runs_for));
                }
                Happening::Ends(id, hold) => {
                    assert!(self.scene.edit(&id, |host| host.free(&hold, now).is_some()));
                }
                Happening::Boots(id, group) => self.scene.register(&id, group),
                Happening::Tick => self.tick(second),
            }
            self.dispatch(second);
            self.wake_the_scaler(second);
        }
        assert_eq!((self.jobs.len(), self.boxes()), (0, 0));
    }

    fn boxes(&self) -> u64 {
        self.scene.observed.groups.iter().map(|group| group.live.len() as u64).sum()
    }

    fn dispatch(&mut self, second: u64) {
        let fleet = self.scene.fleet();
        for kind in [Kind::Heavy, Kind::Light] {
            while fleet.waiting(kind).next().is_some()
                && let waiter = fleet.line(kind)[0].waiter.clone()
                && let Some(index) = fleet.place(&waiter)
            {
                let queued =
                    self.jobs.iter().position(|(job, ..)| job.claim.job == waiter.job).unwrap();
                let (job, arrived, runs_for) = self.jobs.remove(queued);
                let (job, host) = job.leased(&fleet.boxes[index], fleet.policy, fleet.now).unwrap();
                self.agenda.add(
                    second + runs_for,
                    Happening::Ends(host.id.clone(), job.lease().unwrap().hold.clone()),
                );
                self.waits.push(second - arrived);
                fleet.boxes[index] = Stored::unwritten(host);
                fleet.waiters.retain(|other| other.job != waiter.job);
            }
        }
    }

    /// As the polls of the waiting jobs would, a moment after one of them has earned a box.
    fn wake_the_scaler(&mut self, second: u64) {
        let fleet = self.scene.fleet();
        fleet.now += fleet.policy.busy_for;
        for kind in [Kind::Heavy, Kind::Light] {
            let newest = fleet.waiting(kind).map(|waiter| waiter.since).max();
            let Some(earned) = fleet.starved_since(kind).and_then(|since| newest.max(Some(since)))
            else {
                continue;
            };
            let earned = age(epoch(), earned).as_secs();
            if earned >= second {
                self.agenda.0.insert((earned + WAKE, 0), Happening::Tick);
            }
        }
    }

    fn tick(&mut self, second: u64) {
        let actions = self.scene.plan().actions;
        for action in &actions {
            match action.step {
                Step::Grow { group, desired } => {
                    let mut added = desired - self.scene.group(group).desired;
                    if self.rule == Rule::OneEveryTwoMinutes {
                        if self.grown_at.is_some_and(|at| second < at + 120) {
                            continue;
                        }
                        added = 1;
                    }
                    self.grown_at = Some(second);
                    for _ in 0..added {
                        let id = self.scene.launch(group);
                        self.agenda.add(second + BOOT, Happening::Boots(id, group));
                    }
                }
                Step::Retire { ref id, shrink: true } => {
                    let groups = &mut self.scene.observed.groups;
                    let view = groups.iter_mut().find(|view| view.live.contains(id)).unwrap();
                    view.live.retain(|other| other != id);
                    view.desired -= 1;
                    self.scene.fleet().boxes.retain(|host| host.id != *id);
                }
                _ => panic!("nothing is wrong, and yet: {action:?}"),
            }
        }
        if self.rule == Rule::Backlog && !actions.is_empty() {
            let again = self.scene.plan().actions;
            assert!(again.is_empty(), "planning again after {actions:?} gives {again:?}");
        }
    }
}

/// The 95th percentile of the waits in seconds, and the box-hours of a day.
fn simulate(rule: Rule, policy: Policy, heavy_share: f64, heavy_max: u32) -> (f64, f64) {
    // Nobody falls silent here, which saves simulating heartbeats and polls.
    let never = Duration::from_hours(1000);
    let policy = &Policy {
        silent_after: never,
        waiter_silent_after: never,
        waiter_gone_after: never,
        ..policy
    };
    let (mut waits, mut box_seconds) = (Vec::new(), 0);
    for seed in 0..DAYS {
        let mut scene = Scene::new(policy);
        scene.observed.image = None;
        scene.group(Group::Heavy).max = heavy_max;
        let mut day = Day {
            rule,
            agenda: Agenda::of_day(seed, heavy_share),
            scene,
            jobs: Vec::new(),
            grown_at: None,
            waits: Vec::new(),
            box_seconds: 0,
        };
        day.run();
        waits.append(&mut day.waits);
        box_seconds += day.box_seconds;
    }
    waits.sort_unstable();
    (waits[waits.len() * 95 / 100] as f64, box_seconds as f64 / 3600.0 / DAYS as f64)
}

/// For the defaults and for the eager setting: how many times shorter the wait is than under the
/// rule, and how many times the box-hours that takes.
fn compare(heavy_share: f64, heavy_max: u32) -> [(f64, f64); 2] {
    let eager =
        Policy { busy_for: Duration::ZERO, idle_for: Duration::from_mins(20), ..Policy::default() };
    let (wait, hours) =
        simulate(Rule::OneEveryTwoMinutes, Policy::default(), heavy_share, heavy_max);
    println!(
        "heavy share {heavy_share}, maximum {heavy_max}\n  the rule: {wait} s, {hours:.1} box-hours"
    );
    [("defaults", Policy::default()), ("eager", eager)].map(|(name, policy)| {
        let ours = simulate(Rule::Backlog, policy, heavy_share, heavy_max);
        let (shorter, cost) = (wait / ours.0, ours.1 / hours);
        println!(
            "  {name}: {} s, {:.1} box-hours: {shorter:.1}x shorter for {cost:.2}x",
            ours.0, ours.1
        );
        (shorter, cost)
    })
}

#[test]
fn a_mixed_day_waits_less_than_under_the_rule() {
    let [defaults, eager] = compare(0.5, 8);
    assert!(defaults.0 >= 2.3 && defaults.1 <= 1.2);
    assert!(eager.0 >= 3.0 && eager.1 <= 0.7);
}

#[test]
fn a_heavy_day_gains_as_much_as_the_maximum_allows() {
    assert!(compare(1.0, 8)[0].0 >= 1.5);
    assert!(compare(1.0, 16)[0].0 >= 3.0);
}
