//! The planner's arithmetic and deadlines, to the box and to the second.

use std::time::Duration;

use testbed_protocol::Kind::Heavy;
use testbed_protocol::api::Group;

use super::world::scene::Scene;
use crate::Policy;
use crate::model::BoxState;
use crate::scaler::Outlook;
use crate::scaler::plan::Step;

const NOTHING: [&str; 0] = [];

fn outlook(scene: &mut Scene) -> Outlook {
    scene.plan().outlooks[&Heavy]
}

#[test]
fn a_waiting_job_is_told_whether_the_group_can_grow() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    let [id] = scene.add(Group::Heavy);
    scene.occupy(&id, Heavy);
    scene.queue(Heavy, 1);
    for (max, expected) in [(2, Outlook::CanGrow), (1, Outlook::AtMaximum)] {
        scene.group(Group::Heavy).max = max;
        assert_eq!(outlook(&mut scene), expected);
    }
}

#[test]
fn a_stall_counts_from_when_a_job_waits_and_not_from_when_the_fleet_was_empty() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    assert_eq!(scene.steps_after(0), NOTHING);
    scene.pass(600);
    scene.queue(Heavy, 1);
    // The group is asked for a box, and launches none.
    scene.group(Group::Heavy).desired = 1;
    for (seconds, expected) in
        [(0, Outlook::Coming(1)), (599, Outlook::Coming(1)), (1, Outlook::Stalled)]
    {
        scene.pass(seconds);
        assert_eq!(outlook(&mut scene), expected);
    }
}

#[test]
fn instances_that_never_register_lower_the_count_to_the_minimum_and_no_further() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    scene.group(Group::Heavy).min = 1;
    for _ in 0..3 {
        scene.launch(Group::Heavy);
    }
    assert_eq!(scene.steps_after(0), NOTHING);
    assert_eq!(scene.steps_after(599), NOTHING);
    assert_eq!(scene.steps_after(1), ["terminate i-1", "terminate i-2", "replace i-3"]);
}

#[test]
fn boxes_beyond_the_count_go_before_any_lowers_it() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    scene.add::<3>(Group::Light);
    scene.group(Group::Light).desired = 2;
    scene.pass(3600);
    let actions = scene.plan().actions.into_iter();
    let lowers = actions.map(|action| matches!(action.step, Step::Retire { shrink: true, .. }));
    assert_eq!(lowers.collect::<Vec<_>>(), [false, true, true]);
}

#[test]
fn an_old_box_stays_while_its_group_launches_nothing() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    scene.add::<1>(Group::Light);
    let group = scene.group(Group::Light);
    (group.desired, group.max) = (2, 2);
    scene.observed.image = Some("ami-2".into());
    for seconds in [0, 600] {
        assert_eq!(scene.steps_after(seconds), NOTHING);
    }
}

#[test]
fn at_the_maximum_the_old_box_that_awaits_a_successor_goes_first_and_else_the_least_busy() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    let [busy, _idle] = scene.add(Group::Heavy);
    scene.occupy(&busy, Heavy);
    scene.group(Group::Heavy).max = 2;
    scene.observed.image = Some("ami-2".into());
    assert_eq!(scene.steps_after(0), ["replace i-2"]);
    scene.edit(&busy, |host| host.state = BoxState::Outdated { fresh_wanted: 1 });
    assert_eq!(scene.steps_after(0), ["drain i-1"]);
}

#[test]
fn an_old_box_asks_again_for_a_successor_that_did_not_come() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    let [old] = scene.add(Group::Heavy);
    scene.observed.image = Some("ami-2".into());
    scene.edit(&old, |host| host.state = BoxState::Outdated { fresh_wanted: 1 });
    assert_eq!(scene.steps_after(0), ["grow heavy to 2"]);
}

#[test]
fn a_gap_of_more_than_150_seconds_between_ticks_starts_the_wait_for_a_silent_box_again() {
    let policy = Policy::default();
    for (gap, expected) in [(150, &["give up i-1"][..]), (151, &[])] {
        let mut scene = Scene::new(&policy);
        let [silent, _heard] = scene.add(Group::Heavy);
        scene.quiet.insert(silent.to_string());
        assert_eq!(scene.steps_after(30), NOTHING);
        assert_eq!(scene.steps_after(gap), NOTHING);
        assert_eq!(scene.steps_after(240 - gap), expected);
    }
}

#[test]
fn a_silent_box_is_lost_early_only_if_over_half_were_heard_in_the_last_15_seconds() {
    let policy = Policy::default();
    for (prompt, lag, lost) in [(1, 14, true), (1, 15, false), (2, 15, false), (3, 15, true)] {
        let mut scene = Scene::new(&policy);
        let [silent, lagging] = scene.add(Group::Heavy);
        for _ in 0..prompt {
            scene.add::<1>(Group::Heavy);
        }
        scene.quiet.insert(silent.to_string());
        let mut tick_after = |seconds| {
            scene.pass(seconds);
            scene.fleet().beats.get_mut(&lagging).unwrap().at -= Duration::from_secs(lag);
            scene.plan().actions
        };
        assert!(tick_after(30).is_empty());
        let given_up =
            tick_after(60).iter().any(|action| matches!(action.step, Step::GiveUp { .. }));
        assert_eq!(given_up, lost, "{prompt} prompt, and one {lag} s late");
    }
}

#[test]
fn a_timer_that_overflows_is_refused() {
    let policy = |text| serde_json::from_value::<Policy>(serde_json::json!({ "idle_for": text }));
    assert_eq!(policy("1h").unwrap(), Policy::default());
    assert!(policy("18446744073709551615s 1000ms").is_err());
}
