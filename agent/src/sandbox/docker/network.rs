//! A job's networks. Docker keeps its bridges apart, and the firewall closes the ways around that.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use tokio::process::Command;

use crate::sandbox::Settings;
use crate::sandbox::process::run;

/// The options that put the network `name` behind a box's firewall.
pub fn bridge_options(box_id: &str, name: &str) -> HashMap<String, String> {
    // An interface's name holds 15 characters.
    [(
        "com.docker.network.bridge.name".into(),
        bridge_prefix(box_id) + &blake3::hash(name.as_bytes()).to_hex()[..8],
    )]
    .into()
}

fn bridge_prefix(box_id: &str) -> String {
    format!("tb{}", &blake3::hash(box_id.as_bytes()).to_hex()[..5])
}

/// A box that blocks no address has no firewall, and needs no right to make one.
///
/// The rules are in the `raw` table, which comes before Docker's own and which Docker does not reorder.
pub async fn raise_firewall(settings: &Settings) -> Result<()> {
    let bridges = bridge_prefix(settings.box_id.as_str());
    for destination in forbidden(&settings.blocked) {
        let iptables = async |action| {
            let rule = format!(
                "--wait 30 --table raw {action} PREROUTING -i {bridges}+ {destination} -j DROP"
            );
            run(Command::new("iptables").args(rule.split(' '))).await
        };
        if iptables("--check").await.is_err() {
            iptables("--insert").await.context("cannot raise the jobs' firewall")?;
        }
    }
    Ok(())
}

fn forbidden(blocked: &[Ipv4Addr]) -> impl Iterator<Item = String> {
    // Every address of the box but the job's own gateway: other jobs' ports are published on theirs.
    let other_gateways =
        "-m addrtype --dst-type LOCAL -m addrtype ! --dst-type LOCAL --limit-iface-in";
    let addresses = blocked.iter().map(|address| format!("-d {address}"));
    addresses.chain(blocked.first().map(|_| other_gateways.into()))
}
