//! Every limit that a user can meet. Past one, testbed refuses quickly and names it.

use std::time::Duration;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

const fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

/// Files in a snapshot.
pub const FILES: u64 = 1_000_000;
/// Bytes in a snapshot, and again in the history of one sync.
pub const TREE_BYTES: u64 = 50 * GIB;
/// Bytes in a path inside the worktree.
pub const PATH_BYTES: usize = 3072;
/// Bytes in a job's arguments and variables together.
pub const ARGV_BYTES: usize = MIB as usize;
/// Bytes of a job's command that the table keeps for listings.
pub const COMMAND_SHOWN_BYTES: usize = 300;
/// Bytes in a job's artifacts and pulled files together.
pub const RESULT_BYTES: u64 = 2 * GIB;
/// Bytes in a lockfile or manifest that a box reads to detect set-up.
pub const LOCKFILE_BYTES: u64 = 64 * MIB;
/// Jobs that wait for a slot of one kind.
pub const QUEUE: usize = 5000;
/// Shards of one run.
pub const SHARDS: u32 = 64;
/// Bytes in the names and values of a job's secrets together.
pub const SECRET_BYTES: usize = 256 * KIB as usize;
/// What a job may have at once through `--docker`.
pub const DOCKER_CONTAINERS: usize = 64;
pub const DOCKER_NETWORKS: usize = 8;
pub const DOCKER_VOLUMES: usize = 256;
/// Processes and threads in a job, with the containers that it starts.
pub const PROCESSES: u64 = 8192;

/// Bytes in one frame of the box channel.
pub const FRAME_BYTES: usize = 8 * MIB as usize;
/// Bytes in the first frame, which a box reads from a stranger.
pub const HELLO_BYTES: usize = 4 * KIB as usize;
/// Bytes of data that a sender puts in one frame.
pub const CHUNK_BYTES: usize = 256 * KIB as usize;
/// Bytes of stdin that a caller may send ahead of what the job has read.
pub const STDIN_WINDOW: u64 = MIB;

/// What a stored log keeps of the start and of the end of the output.
pub const LOG_HEAD_BYTES: u64 = 8 * MIB;
pub const LOG_TAIL_BYTES: u64 = 24 * MIB;
/// Output that an attached caller may leave unacknowledged before the job is held back.
pub const SPOOL_BYTES: u64 = 64 * MIB;

pub const DEFAULT_TIMEOUT: Duration = minutes(60);
pub const LONGEST_TIMEOUT: Duration = minutes(24 * 60);
pub const DEFAULT_QUEUE_TIMEOUT: Duration = minutes(30);
/// For the sync; and for set-up, each lifecycle script and `before`, each.
pub const SYNC_TIMEOUT: Duration = minutes(60);
pub const SETUP_TIMEOUT: Duration = minutes(30);
/// For `--postgres` to accept connections, once its image is there.
pub const POSTGRES_TIMEOUT: Duration = minutes(2);
/// Between the signal that stops a job and the kill.
pub const STOP_GRACE: Duration = Duration::from_secs(10);
/// How long an attached job waits for its caller to come back.
pub const REATTACH: Duration = minutes(5);
/// Each end of the box channel speaks this often, and gives the other up after `CHANNEL_SILENCE`.
pub const CHANNEL_PING: Duration = Duration::from_secs(5);
pub const CHANNEL_SILENCE: Duration = Duration::from_secs(30);

const _: () = {
    // JSON spells a byte of an argument in up to four, and one of a name in up to six.
    assert!(6 * ARGV_BYTES < FRAME_BYTES);
    assert!(CHUNK_BYTES < FRAME_BYTES);
    assert!(CHUNK_BYTES as u64 <= STDIN_WINDOW);
    assert!(3 * CHANNEL_PING.as_secs() < CHANNEL_SILENCE.as_secs());
    assert!(CHANNEL_SILENCE.as_secs() < REATTACH.as_secs());
};
