//! The two Auto Scaling groups, and the SSM parameter that names their image.

use anyhow::{Context, Result};
use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_sdk_autoscaling::error::ProvideErrorMetadata;
use aws_sdk_autoscaling::types::{AutoScalingGroup, Instance};
use futures::future::BoxFuture;
use testbed_protocol::BoxId;
use testbed_protocol::api::Group;

use crate::groups::{GroupView, Groups, Terminated};

/// It ends instances to even out the zones, and CloudFormation cannot suspend it.
const ZONE_REBALANCING: &str = "AZRebalance";

pub struct AutoScaling {
    client: aws_sdk_autoscaling::Client,
    ssm: aws_sdk_ssm::Client,
    /// Heavy, then light.
    names: [String; 2],
    image_parameter: Option<String>,
}

impl AutoScaling {
    pub fn new(config: &SdkConfig, names: [String; 2], image_parameter: Option<String>) -> Self {
        let config = config.to_builder().timeout_config(super::timeouts(8)).build();
        let (client, ssm) =
            (aws_sdk_autoscaling::Client::new(&config), aws_sdk_ssm::Client::new(&config));
        Self { client, ssm, names, image_parameter }
    }

    fn name(&self, group: Group) -> &str {
        match group {
            Group::Heavy => &self.names[0],
            Group::Light => &self.names[1],
        }
    }

    async fn both(&self) -> Result<Vec<(Group, AutoScalingGroup)>> {
        let request = self.client.describe_auto_scaling_groups();
        let request = request.set_auto_scaling_group_names(Some(self.names.to_vec()));
        // A page may be short, however few groups there are.
        let all = request.into_paginator().items().send().try_collect().await;
        let all = all.context("cannot describe the groups")?;
        let find = |group| {
            let name = self.name(group);
            let found = all.iter().find(|found| found.auto_scaling_group_name() == Some(name));
            Ok((group, found.with_context(|| format!("there is no group {name}"))?.clone()))
        };
        [Group::Heavy, Group::Light].into_iter().map(find).collect()
    }
}

impl Groups for AutoScaling {
    fn describe(&self) -> BoxFuture<'_, Result<Vec<GroupView>>> {
        Box::pin(async {
            let both = self.both().await?;
            Ok(both.iter().map(|(group, described)| view(*group, described)).collect())
        })
    }

    fn prepare(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            for (group, described) in self.both().await? {
                let mut suspended = described.suspended_processes().iter();
                if !suspended.any(|process| process.process_name() == Some(ZONE_REBALANCING)) {
                    let request =
                        self.client.suspend_processes().auto_scaling_group_name(self.name(group));
                    let reply = request.scaling_processes(ZONE_REBALANCING).send().await;
                    reply.context("cannot suspend zone rebalancing")?;
                }
            }
            Ok(())
        })
    }

    fn image(&self) -> BoxFuture<'_, Result<Option<String>>> {
        Box::pin(async {
            let Some(name) = &self.image_parameter else {
                return Ok(None);
            };
            let reply = self.ssm.get_parameter().name(name).send().await;
            let reply = reply.with_context(|| format!("cannot read {name}"))?;
            Ok(reply.parameter.and_then(|parameter| parameter.value))
        })
    }

    fn grow(&self, group: Group, desired: u32) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let request =
                self.client.set_desired_capacity().auto_scaling_group_name(self.name(group));
            request.desired_capacity(desired.try_into()?).send().await?;
            Ok(())
        })
    }

    fn terminate<'a>(&'a self, id: &'a BoxId, shrink: bool) -> BoxFuture<'a, Result<Terminated>> {
        Box::pin(async move {
            // The call has no token: only a tick that has described the group again may repeat it.
            let once = aws_sdk_autoscaling::Config::builder().retry_config(RetryConfig::disabled());
            let request =
                self.client.terminate_instance_in_auto_scaling_group().instance_id(id.as_str());
            let request =
                request.should_decrement_desired_capacity(shrink).customize().config_override(once);
            match request.send().await {
                Ok(_) => Ok(Terminated::Yes),
                Err(error) if at_minimum(&error) => Ok(Terminated::AtMinimum),
                Err(error) => Err(error.into()),
            }
        })
    }
}

/// The code alone is also that of an instance which is on its way out already.
fn at_minimum(error: &impl ProvideErrorMetadata) -> bool {
    let message = error.message().unwrap_or_default().to_lowercase().replace(' ', "");
    error.code() == Some("ValidationError") && message.contains("minsize")
}

fn view(group: Group, described: &AutoScalingGroup) -> GroupView {
    let count = |count: Option<i32>| count.unwrap_or_default().unsigned_abs();
    let is_live = |instance: &Instance| {
        let state = instance.lifecycle_state().map_or("", |state| state.as_str());
        state == "InService" || state.starts_with("Pending")
    };
    let ids = |live: bool| {
        let instances = described.instances().iter().filter(|instance| is_live(instance) == live);
        instances.filter_map(|instance| instance.instance_id()?.parse().ok()).collect()
    };
    GroupView {
        group,
        min: count(described.min_size()),
        max: count(described.max_size()),
        desired: count(described.desired_capacity()),
        live: ids(true),
        leaving: ids(false),
    }
}
