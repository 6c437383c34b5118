//! The box's record of every attempt and sandbox, in SQLite.
//!
//! A row is committed before anything is made for it, and a row that is not `done` owes a clean-up.
//! Every write names the state and lease that it expects, so a writer that acts on old news is
//! refused. A commit survives a crash of the agent; after a power cut nothing that it names is left.

mod state;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Params, params};
use serde::de::DeserializeOwned;
pub use state::{Move, Run, State};
use testbed_protocol::SandboxId;
use testbed_protocol::api::{Assignment, Ending, Hold};

use crate::crash;

const FORMAT: u32 = 1;
const SCHEMA: &str = "
    CREATE TABLE attempts (
        slot INTEGER NOT NULL, generation INTEGER NOT NULL, job TEXT NOT NULL,
        state TEXT NOT NULL, assignment TEXT NOT NULL, run TEXT, ending TEXT,
        PRIMARY KEY (slot, generation)
    ) STRICT;
    CREATE INDEX owing ON attempts (state);
    -- A spare has no generation yet.
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, slot INTEGER NOT NULL, generation INTEGER) STRICT;
";
/// Finished rows that each slot keeps, for whoever looks into a box.
const HISTORY: u64 = 1000;

/// The answer to a write. Only `Applied` has changed anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Answer {
    Applied,
    Refused,
    Missing,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub assignment: Assignment,
    pub state: State,
    pub run: Option<Run>,
    pub ending: Option<Ending>,
}

pub struct Journal(Mutex<Connection>);

impl Journal {
    pub fn open(path: &Path) -> Result<Self> {
        let mut db = Connection::open(path)?;
        db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")?;
        let setup = db.transaction()?;
        match setup.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => setup.execute_batch(&format!("{SCHEMA} PRAGMA user_version = {FORMAT};"))?,
            FORMAT => {}
            newer => bail!("{} has format {newer}, which needs a newer testbed", path.display()),
        }
        setup.commit()?;
        Ok(Self(Mutex::new(db)))
    }

    /// Opens an attempt, unless its slot has seen this generation or a later one.
    pub fn admit(&self, assignment: &Assignment) -> Result<Answer> {
        let Hold { job, slot, generation } = &assignment.hold;
        let sql = "INSERT INTO attempts (slot, generation, job, state, assignment)
                   SELECT ?1, ?2, ?3, ?4, ?5
                   WHERE NOT EXISTS (SELECT 1 FROM attempts WHERE slot = ?1 AND generation >= ?2)";
        let (state, assignment) = (json(&State::Admitted), json(assignment));
        let added = self.write(
            "admit",
            sql,
            params![slot.0, generation.0, job.as_str(), state, assignment],
        )?;
        Ok(if added { Answer::Applied } else { Answer::Refused })
    }

    /// The only way that an attempt's state changes.
    pub fn advance(&self, hold: &Hold, expected: State, step: Move) -> Result<Answer> {
        let Some(next) = step.leads_from(expected) else {
            return self.refusal(hold);
        };
        let (run, ending) = match &step {
            Move::Start(run) => (Some(json(run)), None),
            Move::Clean(ending) => (None, Some(json(ending))),
            _ => (None, None),
        };
        let sql =
            "UPDATE attempts SET state = ?5, run = coalesce(?6, run), ending = coalesce(?7, ending)
                   WHERE slot = ?1 AND generation = ?2 AND job = ?3 AND state = ?4";
        let Hold { job, slot, generation } = hold;
        let values =
            params![slot.0, generation.0, job.as_str(), json(&expected), json(&next), run, ending];
        if self.write(&format!("{next:?}"), sql, values)? {
            Ok(Answer::Applied)
        } else {
            self.refusal(hold)
        }
    }

    /// Records a sandbox that is about to be made, as a spare of `slot`.
    pub fn add_sandbox(&self, id: &SandboxId, slot: testbed_protocol::SlotId) -> Result<()> {
        let sql = "INSERT INTO sandboxes (id, slot) VALUES (?1, ?2)";
        self.write("add sandbox", sql, params![id.as_str(), slot.0]).map(drop)
    }

    /// Gives a spare of its slot to an attempt that is preparing, which then owes its removal.
    pub fn take_sandbox(&self, id: &SandboxId, hold: &Hold) -> Result<Answer> {
        let sql = "UPDATE sandboxes SET generation = ?2 WHERE id = ?5 AND slot = ?1 AND generation IS NULL
                   AND EXISTS (SELECT 1 FROM attempts WHERE slot = ?1 AND generation = ?2 AND job = ?3 AND state = ?4)";
        let Hold { job, slot, generation } = hold;
        let values =
            params![slot.0, generation.0, job.as_str(), json(&State::Preparing), id.as_str()];
        if self.write("take sandbox", sql, values)? {
            Ok(Answer::Applied)
        } else {
            self.refusal(hold)
        }
    }

    /// Records that nothing is left of a sandbox.
    pub fn drop_sandbox(&self, id: &SandboxId) -> Result<()> {
        self.write("drop sandbox", "DELETE FROM sandboxes WHERE id = ?1", [id.as_str()]).map(drop)
    }

    /// Forgets the finished attempts of `hold`'s slot that lie far behind it.
    pub fn prune(&self, hold: &Hold) -> Result<()> {
        let sql = "DELETE FROM attempts WHERE slot = ?1 AND generation < ?2 AND state = ?3";
        let oldest = hold.generation.0.saturating_sub(HISTORY);
        self.write("prune", sql, params![hold.slot.0, oldest, json(&State::Done)]).map(drop)
    }

    pub fn row(&self, hold: &Hold) -> Result<Option<Row>> {
        let filter = "slot = ?1 AND generation = ?2 AND job = ?3";
        Ok(self.rows(filter, params![hold.slot.0, hold.generation.0, hold.job.as_str()])?.pop())
    }

    /// Every attempt that is not done.
    pub fn unfinished(&self) -> Result<Vec<Row>> {
        self.rows("state != ?1", [json(&State::Done)])
    }

    pub fn has_quarantined(&self) -> Result<bool> {
        let sql = "SELECT 1 FROM attempts WHERE state = ?1 LIMIT 1";
        Ok(self
            .0
            .lock()
            .query_row(sql, [json(&State::Quarantined)], |_| Ok(()))
            .optional()?
            .is_some())
    }

    pub fn sandboxes_of(&self, hold: &Hold) -> Result<Vec<SandboxId>> {
        self.sandboxes("slot = ?1 AND generation = ?2", params![hold.slot.0, hold.generation.0])
    }

    pub fn spares(&self) -> Result<Vec<SandboxId>> {
        self.sandboxes("generation IS NULL", [])
    }

    pub fn all_sandboxes(&self) -> Result<Vec<SandboxId>> {
        self.sandboxes("true", [])
    }

    /// The one writer. Says whether a row changed.
    fn write(&self, name: &str, sql: &str, values: impl Params) -> Result<bool> {
        crash::point(&format!("before journal {name}"));
        let changed = self.0.lock().prepare_cached(sql)?.execute(values);
        crash::point(&format!("after journal {name}"));
        Ok(changed.context("cannot write the journal")? > 0)
    }

    fn refusal(&self, hold: &Hold) -> Result<Answer> {
        Ok(if self.row(hold)?.is_some() { Answer::Refused } else { Answer::Missing })
    }

    fn rows(&self, filter: &str, values: impl Params) -> Result<Vec<Row>> {
        let sql = format!(
            "SELECT assignment, state, run, ending FROM attempts WHERE {filter} ORDER BY slot, generation"
        );
        let db = self.0.lock();
        let mut query = db.prepare_cached(&sql)?;
        let rows = query.query_and_then(values, |row| {
            Ok(Row {
                assignment: column(row, 0)?,
                state: column(row, 1)?,
                run: column(row, 2)?,
                ending: column(row, 3)?,
            })
        });
        rows?.collect()
    }

    fn sandboxes(&self, filter: &str, values: impl Params) -> Result<Vec<SandboxId>> {
        let db = self.0.lock();
        let mut query =
            db.prepare_cached(&format!("SELECT id FROM sandboxes WHERE {filter} ORDER BY id"))?;
        let ids = query.query_and_then(values, |row| Ok(row.get::<_, String>(0)?.try_into()?));
        ids?.collect()
    }
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("journal values have text keys")
}

fn column<T: DeserializeOwned>(row: &rusqlite::Row<'_>, index: usize) -> Result<T> {
    let text: Option<String> = row.get(index)?;
    serde_json::from_str(text.as_deref().unwrap_or("null")).context("cannot read the journal")
}
