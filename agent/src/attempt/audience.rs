//! Who is connected to an attempt, and how long it has been left alone.

use std::time::Duration;

use testbed_protocol::channel::Role;
use tokio::sync::watch;
use tokio::time::timeout;

#[derive(Default)]
pub struct Audience(watch::Sender<Present>);

#[derive(Default)]
struct Present {
    /// The number of the latest owner to connect, while it stays.
    owner: Option<u64>,
    arrivals: u64,
    watchers: usize,
    /// An owner has said that it has everything.
    served: bool,
}

/// One connection's place, given up when it is dropped.
pub struct Seat<'a> {
    audience: &'a Audience,
    role: Role,
    number: u64,
}

impl Audience {
    pub fn join(&self, role: Role) -> Seat<'_> {
        let mut number = 0;
        self.0.send_modify(|present| {
            present.arrivals += 1;
            number = present.arrivals;
            match role {
                Role::Owner => present.owner = Some(number),
                Role::Watcher => present.watchers += 1,
            }
        });
        Seat { audience: self, role, number }
    }

    pub fn mark_served(&self) {
        self.0.send_modify(|present| present.served = true);
    }

    pub async fn served(&self) {
        self.until(|present| present.served).await;
    }

    /// Returns once there has been no owner for `patience`.
    pub async fn abandoned(&self, patience: Duration) {
        loop {
            self.until(|present| present.owner.is_none()).await;
            let arrivals = self.0.borrow().arrivals;
            let back = self.until(|present| present.owner.is_some_and(|number| number > arrivals));
            if timeout(patience, back).await.is_err() {
                return;
            }
        }
    }

    pub async fn unwatched(&self) {
        self.until(|present| present.watchers == 0).await;
    }

    async fn until(&self, holds: impl FnMut(&Present) -> bool) {
        self.0.subscribe().wait_for(holds).await.expect("`self` holds the sender");
    }
}

impl Seat<'_> {
    /// Returns when a later owner has taken this one's place.
    pub async fn replaced(&self) {
        let replaced = |now: &Present| self.role == Role::Owner && now.owner != Some(self.number);
        self.audience.until(replaced).await;
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.audience.0.send_modify(|present| match self.role {
            Role::Owner => drop(present.owner.take_if(|owner| *owner == self.number)),
            Role::Watcher => present.watchers -= 1,
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn patience_starts_again_with_each_owner_and_watchers_do_not_count() {
        let (audience, start) = (Audience::default(), Instant::now());
        let _watcher = audience.join(Role::Watcher);
        let visit = async {
            sleep(4 * MINUTE).await;
            let _seat = audience.join(Role::Owner);
            sleep(10 * MINUTE).await;
        };
        tokio::join!(audience.abandoned(5 * MINUTE), visit);
        assert_eq!(start.elapsed(), 19 * MINUTE);
    }

    #[tokio::test(start_paused = true)]
    async fn a_replaced_owner_leaves_without_unseating_the_new_one() {
        let audience = Audience::default();
        let (old, new) = (audience.join(Role::Owner), audience.join(Role::Owner));
        old.replaced().await;
        drop(old);
        assert!(timeout(9 * MINUTE, new.replaced()).await.is_err());
        assert!(timeout(9 * MINUTE, audience.abandoned(MINUTE)).await.is_err());
    }
}
