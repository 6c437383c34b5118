//! The box's end of the channel to callers.

mod door;
mod session;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinHandle;

pub use self::door::Door;
use crate::agent::Agent;

/// Connections that have shown no ticket yet. One more closes the oldest, so that idle strangers
/// can use up neither the box's files nor a real caller's turn.
const STRANGERS: usize = 256;

pub async fn serve(agent: Arc<Agent>, listener: TcpListener) -> std::convert::Infallible {
    let mut strangers = VecDeque::<JoinHandle<()>>::new();
    loop {
        let tcp = match listener.accept().await {
            Ok((tcp, _)) => tcp,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        strangers.retain(|greeting| !greeting.is_finished());
        if strangers.len() == STRANGERS {
            strangers.pop_front().inspect(|oldest| oldest.abort());
        }
        let agent = agent.clone();
        strangers.push_back(tokio::spawn(async move {
            match door::greet(&agent, tcp).await {
                Ok(guest) => drop(tokio::spawn(session::serve(agent, guest))),
                Err(error) => tracing::debug!("turned a connection away: {error:#}"),
            }
        }));
    }
}
