//! `testbed status`. All text in it comes from other people, and passes through the table's escaping.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use testbed_protocol::api::{BoxStatus, DiskUse, FleetStatus, JobSummary, Status};

use super::jobs::{caller, command};
use crate::context::Context;
use crate::ui::{self, text};

const REFRESH: Duration = Duration::from_secs(2);
/// A box whose heartbeat is this late gets no job.
const SILENT_SECONDS: i64 = 30;
const QUEUE_SHOWN: usize = 15;
const DECISIONS_SHOWN: usize = 5;
const BAR_CELLS: u64 = 10;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON; with --watch, one line each time
    #[arg(long)]
    json: bool,

    /// Keep it live until Ctrl-C
    #[arg(short, long)]
    watch: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let fleet = context.fleet().await?;
    let mut status = Some(fleet.call(&Status {}).await?);
    let is_screen = args.watch && std::io::stdout().is_terminal();
    while !ui::is_closed() {
        match status {
            None => ui::warn("the API does not answer, so what is shown is old"),
            Some(status) if args.json && args.watch => {
                ui::print(text::inert_json(&serde_json::to_string(&status)?))
            }
            Some(status) if args.json => ui::print_json(&status)?,
            Some(status) if is_screen => ui::print(format!("{CLEAR_SCREEN}{}", render(&status))),
            Some(status) if args.watch => ui::print(format!("{}\n", render(&status))),
            Some(status) => ui::print(render(&status)),
        }
        if !args.watch {
            break;
        }
        tokio::join!(tokio::time::sleep(REFRESH), ui::drained());
        status = fleet.ask_again(&Status {}).await?;
    }
    Ok(0)
}

fn render(status: &FleetStatus) -> String {
    let FleetStatus { now, boxes, queue, decisions } = status;
    let mut sections = Vec::new();
    if boxes.is_empty() {
        sections.push("No box is up. The next job starts one.".to_owned());
    } else {
        let header = ["BOX", "GROUP", "IMAGE AGE", "DISKS", "STATE"];
        sections.push(text::table(header, boxes.iter().map(|found| box_row(found, *now))));
        let slots = boxes.iter().flat_map(|found| {
            found.slots.iter().map(|slot| {
                let place = format!("{} {}", found.box_id, slot.slot);
                job_row(place, slot.kind.to_string(), slot.job.as_ref(), *now)
            })
        });
        let header = ["SLOT", "KIND", "JOB", "PROJECT", "CALLER", "FOR", "COMMAND"];
        sections.push(text::table(header, slots));
    }
    if !queue.is_empty() {
        let first = queue.iter().zip(1..=QUEUE_SHOWN);
        let rows =
            first.map(|(job, n)| job_row(n.to_string(), job.kind.to_string(), Some(job), *now));
        let header = ["QUEUE", "KIND", "JOB", "PROJECT", "CALLER", "FOR", "COMMAND"];
        let mut table = text::table(header, rows);
        if queue.len() > QUEUE_SHOWN {
            table += &format!("\nand {} more", queue.len() - QUEUE_SHOWN);
        }
        sections.push(table);
    }
    if !decisions.is_empty() {
        let rows = decisions.iter().take(DECISIONS_SHOWN).map(|decision| {
            let when = format!("{} ago", text::between(decision.at, *now));
            [when, decision.action.clone(), decision.reason.clone()]
        });
        sections.push(text::table(["SCALED", "ACTION", "REASON"], rows));
    }
    sections.join("\n\n")
}

fn box_row(found: &BoxStatus, now: Timestamp) -> [String; 5] {
    let state = if let Some(why) = &found.vitals.unhealthy {
        format!("unhealthy: {why}")
    } else if let Some(why) = &found.draining {
        format!("draining: {why}")
    } else if now.duration_since(found.seen_at).as_secs() >= SILENT_SECONDS {
        format!("silent for {}", text::between(found.seen_at, now))
    } else {
        "ready".to_owned()
    };
    let image_age = found.vitals.image_built_at.map(|built| text::between(built, now));
    let disks: Vec<String> = found.vitals.disks.iter().map(disk_bar).collect();
    [
        found.box_id.to_string(),
        found.group.to_string(),
        image_age.unwrap_or("-".into()),
        disks.join("  "),
        state,
    ]
}

/// Shows bytes or inodes, whichever will run out first.
fn disk_bar(disk: &DiskUse) -> String {
    let percent =
        |used: u64, total| used.saturating_mul(100).checked_div(total).unwrap_or(0).min(100);
    let bytes = percent(disk.bytes_used, disk.bytes_total);
    let inodes = percent(disk.inodes_used, disk.inodes_total);
    let (percent, of) = if inodes > bytes { (inodes, " of inodes") } else { (bytes, "") };
    let bar = "#".repeat((percent * BAR_CELLS).div_ceil(100) as usize);
    format!("{} [{bar:.<width$}] {percent}%{of}", disk.name, width = BAR_CELLS as usize)
}

fn job_row(place: String, kind: String, job: Option<&JobSummary>, now: Timestamp) -> [String; 7] {
    let Some(job) = job else {
        return [&place, &kind, "free", "", "", "", ""].map(str::to_owned);
    };
    let since = text::between(job.started_at.unwrap_or(job.claimed_at), now);
    [place, kind, job.job.to_string(), job.project.to_string(), caller(job), since, command(job)]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_busy_fleet_fits_one_screen_and_cannot_steer_the_terminal() {
        let job = |id: &str, command: &str| {
            json!({"job": id, "kind": "heavy", "project": "shop", "command": command,
                "caller": "arn:aws:sts::1:assumed-role/dev/ana", "claimed_at": "2027-01-09T11:56:40Z"})
        };
        let disk = |name: &str, bytes: u64, inodes: u64| json!({"name": name, "bytes_used": bytes, "bytes_total": 100, "inodes_used": inodes, "inodes_total": 100});
        let found = |id: &str, seen_at: &str, draining: Option<&str>, job| {
            json!({"box_id": id, "group": "heavy", "address": "192.0.2.1:1", "certificate": "00".repeat(32),
                "registered_at": seen_at, "seen_at": seen_at, "draining": draining,
                "vitals": {"image_built_at": "2027-01-06T12:00:00Z", "disks": [disk("/data", 41, 3), disk("/", 5, 90)]},
                "slots": [{"slot": 0, "kind": "heavy", "job": job}]})
        };
        let now = "2027-01-09T12:00:00Z";
        let status = json!({
            "now": now,
            "boxes": [
                found("i-1", now, None, Some(job("a1", "pnpm e2e"))),
                found("i-2", "2027-01-09T11:59:15Z", None, None),
                found("i-3", now, Some("old \x1b[2Jimage"), None),
            ],
            "queue": [job("b2", "echo \x1b]0;title\x07\nnext")],
            "decisions": [{"at": "2027-01-09T11:59:00Z", "action": "add 1 heavy box", "reason": "1 job waits"}],
        });
        insta::assert_snapshot!(render(&serde_json::from_value(status).unwrap()), @r"
        BOX  GROUP  IMAGE AGE  DISKS                                                 STATE
        i-1  heavy  3d         /data [#####.....] 41%  / [#########.] 90% of inodes  ready
        i-2  heavy  3d         /data [#####.....] 41%  / [#########.] 90% of inodes  silent for 45s
        i-3  heavy  3d         /data [#####.....] 41%  / [#########.] 90% of inodes  draining: old \u{1b}[2Jimage

        SLOT   KIND   JOB   PROJECT  CALLER  FOR     COMMAND
        i-1 0  heavy  a1    shop     ana     3m 20s  pnpm e2e
        i-2 0  heavy  free
        i-3 0  heavy  free

        QUEUE  KIND   JOB  PROJECT  CALLER  FOR     COMMAND
        1      heavy  b2   shop     ana     3m 20s  echo \u{1b}]0;title\u{7}\nnext

        SCALED  ACTION           REASON
        1m ago  add 1 heavy box  1 job waits
        ");
    }
}
