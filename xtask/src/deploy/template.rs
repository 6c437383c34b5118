//! `template.yaml`, and the two things in it that the deploy fills in.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::account::Account;
use super::config::Parameters;
use crate::process::root;

pub fn load() -> Result<Value> {
    let text = fs::read_to_string(root().join("template.yaml"))?;
    serde_yaml_ng::from_str(&text).context("cannot read template.yaml")
}

/// Repeats the boxes' one ingress rule for each of `AllowedCidrs`.
pub fn admit_callers(template: &mut Value, parameters: &Parameters) {
    let rules =
        &mut template["Resources"]["BoxSecurityGroup"]["Properties"]["SecurityGroupIngress"];
    let for_range = |index: usize| {
        let mut rule = rules[0].clone();
        rule["CidrIp"]["Fn::Select"][0] = index.into();
        rule
    };
    *rules = (0..parameters["AllowedCidrs"].split(',').count()).map(for_range).collect();
}

/// Points each function at its uploaded code, in place of the source that `sam build` would use.
pub fn upload_functions(template: &mut Value, account: &Account, programs: &Path) -> Result<()> {
    let resources =
        template["Resources"].as_object_mut().context("the template has no resources")?;
    for resource in resources.values_mut() {
        let Some(name) = resource["Metadata"]["BuildProperties"]["Binary"].as_str() else {
            continue;
        };
        // The program and not its zip, which holds a time.
        let program = programs.join(name).join("bootstrap");
        let bytes =
            fs::read(&program).with_context(|| format!("cannot read {}", program.display()))?;
        let key = format!("functions/{name}-{}.zip", blake3::hash(&bytes));
        resource["Properties"]["CodeUri"] =
            account.upload(&key, &program.with_extension("zip"))?.into();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::deploy::config::tests::example;

    #[test]
    fn each_range_gets_the_agents_port() {
        let mut template = load().unwrap();
        admit_callers(&mut template, &example("AllowedCidrs", "10.1.11.0/24,10.11.1.0/24"));
        let rule = |index: usize| {
            let range = json!({ "Fn::Select": [index, { "Ref": "AllowedCidrs" }] });
            json!({ "IpProtocol": "tcp", "FromPort": 7443, "ToPort": 7443, "CidrIp": range })
        };
        let group = &template["Resources"]["BoxSecurityGroup"]["Properties"];
        assert_eq!(group["SecurityGroupIngress"], json!([rule(0), rule(1)]));
    }

    #[test]
    fn it_fits_in_a_request_with_as_many_rules_as_a_group_may_have() {
        let mut template = load().unwrap();
        admit_callers(&mut template, &example("AllowedCidrs", &["10.0.0.0/8"; 60].join(",")));
        assert!(template.to_string().len() < 51_200);
    }
}
