//! Who calls. A box is known by its IAM identity alone, so it can act for no other.

use testbed_protocol::{BoxId, Problem};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    Caller(Caller),
    Box(BoxId),
}

/// A member of the team: an ARN, or in local mode the user's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller(pub String);

impl Identity {
    /// Only EC2 can assume `box_role`, and it names each session for its instance.
    pub fn from_arn(arn: &str, box_role: &str) -> Option<Self> {
        let resource = arn.strip_prefix("arn:")?.splitn(5, ':').nth(4)?;
        match resource.strip_prefix("assumed-role/").and_then(|rest| rest.split_once('/')) {
            Some((role, session)) if role == box_role => session.parse().ok().map(Self::Box),
            Some(_) => Some(Self::Caller(Caller(without_timestamp(arn).to_owned()))),
            None => Some(Self::Caller(Caller(arn.to_owned()))),
        }
    }
}

/// The SDKs end a session's default name with the time, which would make each process of one person
/// another caller, who could not follow the jobs of the last.
fn without_timestamp(arn: &str) -> &str {
    match arn.rsplit_once('-') {
        Some((name, time))
            if time.len() >= 10 && time.bytes().all(|byte| byte.is_ascii_digit()) =>
        {
            name
        }
        _ => arn,
    }
}

impl TryFrom<Identity> for Caller {
    type Error = Problem;

    fn try_from(identity: Identity) -> Result<Self, Problem> {
        match identity {
            Identity::Caller(caller) => Ok(caller),
            Identity::Box(id) => Err(Problem::new(
                format!("box {id} may not make a caller's call"),
                "use credentials with the callers' policy",
            )),
        }
    }
}

impl TryFrom<Identity> for BoxId {
    type Error = Problem;

    fn try_from(identity: Identity) -> Result<Self, Problem> {
        match identity {
            Identity::Box(id) => Ok(id),
            Identity::Caller(Caller(name)) => Err(Problem::new(
                format!("{name} is not a box"),
                "only an instance with the stack's box role can make this call",
            )),
        }
    }
}
