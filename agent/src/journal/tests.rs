//! Each case checks the answer and the difference of the whole database, beside a neighbour.

use std::collections::BTreeMap;

use rusqlite::types::Value;
use testbed_protocol::{Generation, Outcome, SlotId, Ticket};

use super::State::*;
use super::*;

const STATES: [State; 7] = [Admitted, Preparing, Starting, Running, Cleaning, Done, Quarantined];

fn hold(job: &str, slot: u8, generation: u64) -> Hold {
    Hold { job: job.parse().unwrap(), slot: SlotId(slot), generation: Generation(generation) }
}

fn subject() -> Hold {
    hold("subject", 0, 5)
}

fn sandbox(id: &str) -> SandboxId {
    id.parse().unwrap()
}

fn assignment(hold: Hold) -> Assignment {
    Assignment {
        hold,
        ticket: Ticket::random().digest(),
        project: "shop".parse().unwrap(),
        detached: false,
        grants: Vec::new(),
        pulled: true,
        cancel: false,
    }
}

fn start(id: &str) -> Move {
    Move::Start(Box::new(Run {
        sandbox: sandbox(id),
        artifacts: vec!["dist/**".into()],
        pull: true,
        layer: Some("layer".into()),
        lowers: vec!["/data/layer".into()],
        pins: vec!["layer".into()],
        bytes_sent: 1,
        phases_ms: vec![("setup".into(), 1)],
    }))
}

fn clean(outcome: Outcome) -> Move {
    Move::Clean(Ending::Verdict(outcome.into()))
}

fn moves() -> [Move; 6] {
    [
        Move::Prepare,
        start("new"),
        Move::Run,
        clean(Outcome::Cancelled),
        Move::Finish,
        Move::Quarantine,
    ]
}

/// Admits `hold` and takes it to `state`, with a sandbox named for its job once it can have one.
fn bring(journal: &Journal, hold: &Hold, state: State) {
    let last = if state == Quarantined { Move::Quarantine } else { Move::Finish };
    let path = [
        Move::Prepare,
        start(hold.job.as_str()),
        Move::Run,
        clean(Outcome::Exited { code: 3 }),
        last,
    ];
    assert_eq!(journal.admit(&assignment(hold.clone())).unwrap(), Answer::Applied);
    for (from, step) in STATES.into_iter().zip(path).take_while(|(from, _)| *from != state) {
        assert_eq!(journal.advance(hold, from, step).unwrap(), Answer::Applied);
        if from == Admitted {
            let id = sandbox(hold.job.as_str());
            journal.add_sandbox(&id, hold.slot).unwrap();
            assert_eq!(journal.take_sandbox(&id, hold).unwrap(), Answer::Applied);
        }
    }
}

/// The subject in `state`; an earlier attempt on its slot and one of its generation on another
/// slot, both in the same state; and a spare on each slot.
fn fixture(state: State) -> Journal {
    let journal = Journal::open(":memory:".as_ref()).unwrap();
    for hold in [hold("earlier", 0, 4), hold("neighbour", 1, 5), subject()] {
        bring(&journal, &hold, state);
    }
    journal.add_sandbox(&sandbox("spare"), SlotId(0)).unwrap();
    journal.add_sandbox(&sandbox("other-spare"), SlotId(1)).unwrap();
    journal
}

fn cells(journal: &Journal) -> BTreeMap<String, Value> {
    let (db, mut cells) = (journal.0.lock(), BTreeMap::new());
    for (table, key) in [("attempts", "slot || '.' || generation"), ("sandboxes", "id")] {
        let mut query = db.prepare(&format!("SELECT {key}, * FROM {table}")).unwrap();
        let names: Vec<_> = query.column_names().into_iter().map(str::to_owned).collect();
        let mut rows = query.query([]).unwrap();
        while let Some(row) = rows.next().unwrap() {
            let key: String = row.get(0).unwrap();
            for (index, name) in names.iter().enumerate().skip(1) {
                cells.insert(format!("{key} {name}"), row.get(index).unwrap());
            }
        }
    }
    cells
}

/// The write's answer, and the cells that it changed, as "key column".
fn effect<T>(journal: &Journal, write: impl FnOnce(&Journal) -> Result<T>) -> (T, Vec<String>) {
    let before = cells(journal);
    let answer = write(journal).unwrap();
    let after = cells(journal);
    let names: std::collections::BTreeSet<_> = before.keys().chain(after.keys()).collect();
    (
        answer,
        names.into_iter().filter(|name| before.get(*name) != after.get(*name)).cloned().collect(),
    )
}

fn assert_unchanged(
    journal: &Journal,
    answer: Answer,
    write: impl FnOnce(&Journal) -> Result<Answer>,
) {
    assert_eq!(effect(journal, write), (answer, vec![]));
}

#[rustfmt::skip]
fn grid(state: State) -> [Option<State>; 6] {
    match state {
        //              Prepare          Start           Run            Clean           Finish      Quarantine
        Admitted    => [Some(Preparing), None,           None,          Some(Cleaning), None,       None],
        Preparing   => [None,            Some(Starting), None,          Some(Cleaning), None,       None],
        Starting    => [None,            None,           Some(Running), Some(Cleaning), None,       None],
        Running     => [None,            None,           None,          Some(Cleaning), None,       None],
        Cleaning    => [None,            None,           None,          None,           Some(Done), Some(Quarantined)],
        Done        => [None,            None,           None,          None,           None,       None],
        Quarantined => [None,            None,           None,          None,           None,       None],
    }
}

#[test]
fn every_state_against_every_move() {
    for state in STATES {
        for (step, next) in moves().into_iter().zip(grid(state)) {
            let journal = fixture(state);
            let changed: &[&str] = match (next, &step) {
                (None, _) => &[],
                (_, Move::Start(_)) => &["0.5 run", "0.5 state"],
                (_, Move::Clean(_)) => &["0.5 ending", "0.5 state"],
                _ => &["0.5 state"],
            };
            let (answer, cells) =
                effect(&journal, |journal| journal.advance(&subject(), state, step.clone()));
            let expected = if next.is_some() { Answer::Applied } else { Answer::Refused };
            assert_eq!(answer, expected, "{state:?} {step:?}");
            assert_eq!(cells, changed, "{state:?} {step:?}");
            assert_eq!(journal.row(&subject()).unwrap().unwrap().state, next.unwrap_or(state));
        }
    }
}

#[test]
fn a_writer_that_expects_another_state_is_refused() {
    for state in STATES {
        let journal = fixture(state);
        for expected in STATES.into_iter().filter(|expected| *expected != state) {
            for step in moves() {
                assert_unchanged(&journal, Answer::Refused, |journal| {
                    journal.advance(&subject(), expected, step)
                });
            }
        }
    }
}

#[test]
fn a_writer_with_another_lease_finds_nothing() {
    let journal = fixture(Preparing);
    for other in [
        hold("stranger", 0, 5),
        hold("subject", 1, 5),
        hold("subject", 0, 4),
        hold("subject", 0, 6),
    ] {
        assert_unchanged(&journal, Answer::Missing, |journal| {
            journal.advance(&other, Preparing, start("new"))
        });
        for spare in ["spare", "other-spare"] {
            assert_unchanged(&journal, Answer::Missing, |journal| {
                journal.take_sandbox(&sandbox(spare), &other)
            });
        }
    }
}

#[test]
fn a_slot_admits_only_a_higher_generation() {
    let journal = fixture(Done);
    for old in [subject(), hold("late", 0, 5), hold("late", 0, 3)] {
        assert_unchanged(&journal, Answer::Refused, |journal| journal.admit(&assignment(old)));
    }
    for (new, key) in [(hold("next", 0, 6), "0.6 "), (hold("first", 2, 1), "2.1 ")] {
        let (answer, cells) = effect(&journal, |journal| journal.admit(&assignment(new)));
        assert_eq!(answer, Answer::Applied);
        assert!(cells.len() == 7 && cells.iter().all(|cell| cell.starts_with(key)), "{cells:?}");
    }
}

#[test]
fn only_a_preparing_attempt_takes_a_sandbox_and_only_its_own_slots_spare() {
    for state in STATES {
        let journal = fixture(state);
        for taken in ["other-spare", "earlier", "unknown"] {
            assert_unchanged(&journal, Answer::Refused, |journal| {
                journal.take_sandbox(&sandbox(taken), &subject())
            });
        }
        let expected = match state {
            Preparing => (Answer::Applied, vec!["spare generation".to_owned()]),
            _ => (Answer::Refused, vec![]),
        };
        assert_eq!(
            effect(&journal, |journal| journal.take_sandbox(&sandbox("spare"), &subject())),
            expected
        );
    }
}

#[test]
fn a_late_writer_cannot_undo_a_stop() {
    let timed_out = Outcome::TimedOut { limit: std::time::Duration::from_secs(1) };
    let failed = Outcome::lost(&anyhow::anyhow!("late"));
    for (state, stop, late) in [
        (Starting, Outcome::Cancelled, Move::Run),
        (Preparing, timed_out, start("subject")),
        (Preparing, Outcome::Cancelled, clean(failed)),
    ] {
        let journal = fixture(state);
        assert_eq!(
            journal.advance(&subject(), state, clean(stop.clone())).unwrap(),
            Answer::Applied
        );
        assert_unchanged(&journal, Answer::Refused, |journal| {
            journal.advance(&subject(), state, late)
        });
        assert_unchanged(&journal, Answer::Refused, |journal| {
            journal.take_sandbox(&sandbox("spare"), &subject())
        });
        assert_eq!(
            journal.row(&subject()).unwrap().unwrap().ending,
            Some(Ending::Verdict(stop.into()))
        );
    }
}

#[test]
fn reads_see_their_own_rows_alone() {
    for state in STATES {
        let journal = fixture(state);
        assert_eq!(journal.unfinished().unwrap().len(), if state == Done { 0 } else { 3 });
        assert_eq!(journal.has_quarantined().unwrap(), state == Quarantined);
    }
    let journal = fixture(Running);
    assert_eq!(journal.sandboxes_of(&subject()).unwrap(), [sandbox("subject")]);
    assert_eq!(journal.spares().unwrap(), [sandbox("other-spare"), sandbox("spare")]);
    assert_eq!(journal.all_sandboxes().unwrap().len(), 5);
    let ((), cells) = effect(&journal, |journal| journal.drop_sandbox(&sandbox("subject")));
    assert_eq!(cells, ["subject generation", "subject id", "subject slot"]);
}

#[test]
fn pruning_forgets_only_what_is_done_and_far_behind_on_that_slot() {
    for state in STATES {
        let ((), cells) =
            effect(&fixture(state), |journal| journal.prune(&hold("new", 0, 5 + HISTORY)));
        assert_eq!(cells.len(), if state == Done { 7 } else { 0 });
        assert!(cells.iter().all(|cell| cell.starts_with("0.4 ")));
    }
    let ((), cells) = effect(&fixture(Done), |journal| journal.prune(&hold("new", 2, 9 * HISTORY)));
    assert!(cells.is_empty());
}

#[test]
fn it_opens_again_and_refuses_a_newer_format() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("journal");
    let journal = Journal::open(&path).unwrap();
    bring(&journal, &subject(), Cleaning);
    let before = journal.unfinished().unwrap();
    assert!(before[0].run.is_some() && before[0].ending.is_some());
    assert_eq!(Journal::open(&path).unwrap().unfinished().unwrap(), before);
    journal.0.lock().pragma_update(None, "user_version", FORMAT + 1).unwrap();
    assert!(Journal::open(&path).err().unwrap().to_string().contains("needs a newer testbed"));
}
