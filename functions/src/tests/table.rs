//! Each condition of the table, with what it must refuse.

use serde::{Deserialize, Serialize};

use super::world::World;
use super::world::wire::Fault;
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
            world.wire.state().next_write = Some(fault);
            let writes: Vec<_> = keys.iter().map(|key| Write::create(&note(key, 1))).collect();
            assert_eq!(
                world.control.table.commit(&writes).await.unwrap(),
                Commit::Applied,
                "{fault:?}"
            );
            assert_eq!(
                (notes(&world).await.len(), world.wire.state().next_write),
                (keys.len(), None)
            );
        }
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
    let beat = |id: &str, at| {
        Write::overwrite(&Beat::new(id.parse().unwrap(), Default::default(), &[], at))
    };
    let writes = [
        beat("old", jiff::Timestamp::now() - jiff::SignedDuration::from_hours(8 * 24)),
        beat("new", jiff::Timestamp::now()),
    ];
    assert!(Engine::open(&path).unwrap().table().commit(&writes).await.unwrap().applied());
    let engine = Engine::open(&path).unwrap();
    assert_eq!(engine.table().list::<Beat>().await.unwrap().len(), 2);
    engine.sweep().unwrap();
    let left = engine.table().list::<Beat>().await.unwrap();
    assert_eq!(left.iter().map(|beat| beat.id.as_str()).collect::<Vec<_>>(), ["new"]);
}
