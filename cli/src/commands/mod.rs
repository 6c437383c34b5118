//! A file per verb: its flags, and what it prints.

pub mod cancel;
pub mod completions;
pub mod doctor;
pub mod init;
pub mod ip;
pub mod jobs;
pub mod local;
pub mod logs;
pub mod put_env;
pub mod run;
pub mod ssh;
pub mod status;
pub mod sync;
pub mod unlock;
pub mod wait;
