//! What a job left in the bucket. A box stores it just after its report, so a reader may be early.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::TryStreamExt;
use testbed_protocol::backoff::Backoff;
use testbed_protocol::bucket::Bucket;
use testbed_protocol::{JobId, Outcome, Output, Problem, Verdict};

use super::output::Sink;
use crate::ui;

const UPLOAD: Duration = Duration::from_secs(30);

/// Whether a box is sure to store a log: the job started, or its set-up failed.
pub fn has_log(verdict: &Verdict) -> bool {
    verdict.tree.is_some() || matches!(verdict.outcome, Outcome::SetupFailed { .. })
}

/// Passes on the stored log from the sink's cursor.
pub async fn replay(bucket: &Bucket, job: &JobId, sink: &mut Sink) -> Result<()> {
    let mut log = once_stored(job, "log", async || bucket.log(job).await).await?;
    let mut position = 0;
    while let Some(piece) = log.try_next().await?
        && !ui::is_closed()
    {
        let seen = sink.cursor.saturating_sub(position);
        position = piece.len().saturating_add(position);
        if seen < piece.len() {
            Sink::ready().await;
            sink.push(match piece {
                Output::Data(stream, data) => Output::Data(stream, data.slice(seen as usize..)),
                Output::Cut(count) => Output::Cut(count - seen),
            });
        }
    }
    Ok(())
}

/// Fetches the packed results into a file with no name.
pub(super) async fn results(bucket: &Bucket, job: &JobId, folder: &Path) -> Result<File> {
    let mut stored = once_stored(job, "results", async || bucket.results(job).await).await?;
    let mut file = tempfile::tempfile_in(folder)?;
    while let Some(data) = stored.try_next().await? {
        super::results::check_size(file.metadata()?.len())?;
        file.write_all(&data)?;
    }
    Ok(file)
}

async fn once_stored<T>(
    job: &JobId,
    what: &str,
    get: impl AsyncFn() -> Result<Option<T>>,
) -> Result<T> {
    let mut backoff = Backoff::polling();
    while backoff.elapsed() < UPLOAD {
        if let Some(found) = get().await? {
            return Ok(found);
        }
        backoff.pause().await;
    }
    bail!(Problem::new(
        format!("the bucket has no {what} of job {job}"),
        "it has expired, or the box went away before it could store it",
    ))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_late_upload_is_waited_for_but_not_for_ever() {
        let (job, asked) = (JobId::random(), Cell::new(0));
        let late = async || Ok((asked.replace(asked.get() + 1) == 5).then_some("stored"));
        assert_eq!(once_stored(&job, "log", late).await.unwrap(), "stored");

        let began = tokio::time::Instant::now();
        let never = once_stored(&job, "log", async || Ok(None::<()>)).await.unwrap_err();
        assert_eq!(never.to_string(), format!("the bucket has no log of job {job}"));
        assert!((UPLOAD..2 * UPLOAD).contains(&began.elapsed()));
    }
}
