//! A job's networks. Docker keeps its bridges apart; one firewall rule keeps them all from a blocked address.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use tokio::process::Command;

use crate::sandbox::process::run;

const BRIDGE_PREFIX: &str = "tbjob";

/// The options that put the bridge of the network `name` behind the firewall.
pub fn bridge_options(name: &str) -> HashMap<String, String> {
    // An interface's name holds 15 characters.
    let bridge = format!(
        "{BRIDGE_PREFIX}{}",
        &blake3::hash(name.as_bytes()).to_hex()[..10]
    );
    [("com.docker.network.bridge.name".into(), bridge)].into()
}

/// The rules are in the `raw` table, which comes before all of Docker's and which Docker does not reorder.
pub async fn block(addresses: &[Ipv4Addr]) -> Result<()> {
    for address in addresses {
        let iptables = async |action| {
            let rule = format!(
                "--wait 30 --table raw {action} PREROUTING -i {BRIDGE_PREFIX}+ -d {address} -j DROP"
            );
            run(Command::new("iptables").args(rule.split(' '))).await
        };
        if iptables("--check").await.is_err() {
            iptables("--insert")
                .await
                .with_context(|| format!("cannot keep jobs from {address}"))?;
        }
    }
    Ok(())
}
