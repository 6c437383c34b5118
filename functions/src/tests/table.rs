//! Each condition of the table, with what it must refuse.

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::world::World;
use super::world::wire::Fault;
use crate::leases::Tries;
use crate::table::{Commit, Record, Stored, Write};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Note(String, u32);

impl Record for Note {
    const PARTITION: &'static str = "note";

    fn key(&self) -> String {
        self.0.clone()
    }
}

fn note(key: &str, value: u32) -> Note {
    Note(key.into(), value)
}

async fn notes(world: &World) -> Vec<Note> {
    world.control.table.list().await.unwrap().into_iter().map(Stored::into_inner).collect()
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_decided_on_something_else_is_refused_whole() {
    let world = World::new();
    let table = &world.control.table;
    let ((create_a, changed), (create_b, deleted)) =
        (Stored::create(note("a", 1)), Stored::create(note("b", 1)));
    let (create_c, remade) = Stored::create(note("c", 1));
    for writes in [
        vec![create_a, create_b, create_c],
        vec![changed.replace(&note("a", 2)), deleted.delete(), remade.delete()],
        vec![Write::create(&note("c", 1))],
    ] {
        assert_eq!(table.commit(&writes).await.unwrap(), Commit::Applied);
    }
    for stale in [
        Write::create(&note("a", 3)),
        changed.replace(&note("a", 3)),
        changed.delete(),
        deleted.replace(&note("b", 3)),
        deleted.delete(),
        remade.replace(&note("c", 3)),
    ] {
        for writes in [vec![stale.clone()], vec![Write::create(&note("d", 1)), stale]] {
            assert_eq!(table.commit(&writes).await.unwrap(), Commit::Refused, "{writes:?}");
            assert_eq!(notes(&world).await, [note("a", 2), note("c", 1)]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_outlasts_each_fault_and_knows_its_own_write() {
    for fault in Fault::ALL {
        for keys in [&["a"][..], &["a", "b"]] {
            let world = World::new();
            let (creations, created): (Vec<_>, Vec<_>) =
                keys.iter().map(|key| Stored::create(note(key, 1))).unzip();
            let changes = created.iter().map(|old| old.replace(&note(&old.0, 2))).collect();
            for (writes, value) in [(creations, 1), (changes, 2)] {
                world.wire.state().next_write = Some(fault);
                let commit = world.control.table.commit(&writes).await.unwrap();
                assert_eq!((commit, world.wire.state().next_write), (Commit::Applied, None));
                let expected: Vec<_> = keys.iter().map(|key| note(key, value)).collect();
                assert_eq!(notes(&world).await, expected, "{fault:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_loser_pauses_for_up_to_twice_as_long_each_time_and_then_gives_up() {
    fastrand::seed(1);
    let limits = [0, 4, 8, 16, 32, 64, 128, 256, 256, 256, 256, 256];
    let mut longest = limits.map(|_| 0);
    for _ in 0..50 {
        let mut tries = Tries::default();
        for longest in &mut longest {
            let start = Instant::now();
            tries.next().await.unwrap();
            *longest = start.elapsed().as_millis().max(*longest);
        }
        let error = tries.next().await.unwrap_err();
        assert_eq!(error.to_string(), "the records changed under 12 tries in a row");
    }
    let near = |(longest, limit): (&u128, u128)| (limit * 3 / 4..=limit).contains(longest);
    assert!(longest.iter().zip(limits).all(near), "{longest:?}");
}

#[tokio::test(start_paused = true)]
async fn a_single_put_is_not_billed_as_a_transaction() {
    let world = World::new();
    for (keys, transactions) in [(&["a"][..], 0), (&["b", "c"], 1)] {
        let writes: Vec<_> = keys.iter().map(|key| Write::create(&note(key, 1))).collect();
        assert!(world.control.table.commit(&writes).await.unwrap().applied());
        assert_eq!(world.wire.state().transactions, transactions);
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_gives_up_on_endless_conflicts() {
    let world = World::new();
    world.wire.state().faults = 1.0;
    let error = world.control.table.commit(&[Write::create(&note("a", 1))]).await.unwrap_err();
    assert_eq!(error.to_string(), "cannot write to the table: 8 conflicts in a row");
}

#[tokio::test(start_paused = true)]
async fn a_listing_follows_its_pages_past_an_empty_one() {
    let world = World::new();
    let all = ["a", "b", "c", "d"].map(|key| note(key, 1));
    let writes: Vec<_> = all.iter().map(Write::create).collect();
    assert!(world.control.table.commit(&writes).await.unwrap().applied());
    world.wire.state().page = Some(2);
    assert_eq!(notes(&world).await, all);
}

#[tokio::test]
async fn the_engine_keeps_its_table_on_disk_and_sweeps_only_what_has_expired() {
    use crate::embedded::Engine;
    use crate::model::Beat;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.db");
    let beat = |id: &str, days_old: u64| {
        let at = jiff::Timestamp::now() - std::time::Duration::from_hours(days_old * 24);
        Write::overwrite(&Beat::new(id.parse().unwrap(), Default::default(), &[], at))
    };
    let writes = [beat("old", 8), beat("new", 6)];
    assert!(Engine::open(&path).unwrap().table().commit(&writes).await.unwrap().applied());
    let engine = Engine::open(&path).unwrap();
    assert_eq!(engine.table().list::<Beat>().await.unwrap().len(), 2);
    engine.sweep().unwrap();
    let left = engine.table().list::<Beat>().await.unwrap();
    assert_eq!(left.iter().map(|beat| beat.id.as_str()).collect::<Vec<_>>(), ["new"]);
}
