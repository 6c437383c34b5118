//! What the instance metadata service (IMDSv2) knows about this box.

use std::net::IpAddr;

use anyhow::Context;
use reqwest::StatusCode;
use testbed_protocol::client::http_client;

pub struct Instance {
    pub address: IpAddr,
    pub ami: String,
    pub id: testbed_protocol::BoxId,
}

pub async fn instance(endpoint: &str) -> anyhow::Result<Instance> {
    let http = http_client().no_proxy().build()?;
    let login = http.put(format!("{endpoint}/latest/api/token"));
    let login = login.header("x-aws-ec2-metadata-token-ttl-seconds", "60").send().await?;
    let token = login.error_for_status()?.text().await?;
    let read = async |name: &str| {
        let request = http.get(format!("{endpoint}/latest/meta-data/{name}"));
        let response = request.header("x-aws-ec2-metadata-token", &token).send().await?;
        response.error_for_status()?.text().await
    };
    // A box in a private subnet has no public address, and is reached over a VPN.
    let address = match read("public-ipv4").await {
        Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => read("local-ipv4").await?,
        public => public?,
    };
    Ok(Instance {
        address: address.parse().context("the instance's address")?,
        ami: read("ami-id").await?,
        id: read("instance-id").await?.parse()?,
    })
}
