//! `template.yaml` as CloudFormation would see it for some parameters: conditions applied, and
//! every reference replaced by a made-up name or ARN.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

pub const NAME: &str = "testbed";
pub const ACCOUNT: &str = "123456789012";
pub const REGION: &str = "eu-west-1";
pub const SUBJECT: &str = "repo:acme@1/shop@2:ref:refs/heads/main";

pub struct Stack {
    pub template: Value,
    parameters: BTreeMap<String, Value>,
    /// By logical id.
    pub resources: Map<String, Value>,
}

pub fn arn(service: &str, resource: &str) -> String {
    format!("arn:aws:{service}:{REGION}:{ACCOUNT}:{resource}")
}

pub fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl Stack {
    /// A stack with a fallback, and otherwise the defaults but for `overrides`.
    pub fn new(overrides: &[(&str, &str)]) -> Self {
        let template: Value =
            serde_yaml_ng::from_str(&super::read_source("template.yaml")).unwrap();
        let usual = [
            ("AllowedCidrs", "192.0.2.0/24,198.51.100.7/32"),
            ("ImageBucket", "deploy"),
            ("ImageVersion", "1.2.3"),
            ("GitHubRepository", "acme/shop"),
            ("GitHubSubject", SUBJECT),
        ];
        let given = BTreeMap::from_iter(usual.iter().chain(overrides).copied());
        let parameters =
            template["Parameters"].as_object().unwrap().iter().map(|(name, declared)| {
                let value = given
                    .get(name.as_str())
                    .map_or(declared["Default"].clone(), |&given| given.into());
                match declared["Type"].as_str().unwrap() {
                    "CommaDelimitedList" => (name.clone(), text(&value).split(',').collect()),
                    _ => (name.clone(), value),
                }
            });
        let mut stack = Self { parameters: parameters.collect(), template, resources: Map::new() };
        let declared = stack.template["Resources"].as_object().unwrap().iter();
        stack.resources = declared
            .filter(|(_, resource)| resource.get("Condition").is_none_or(|name| stack.holds(name)))
            .map(|(id, resource)| (id.clone(), stack.resolve(resource)))
            .collect();
        stack
    }

    /// A resource's properties.
    pub fn get(&self, id: &str) -> &Value {
        &self.resources[id]["Properties"]
    }

    /// The properties of every resource of a type, such as `IAM::Role`.
    pub fn all(&self, kind: &str) -> Vec<&Value> {
        let of_kind =
            self.resources.values().filter(|found| found["Type"] == format!("AWS::{kind}"));
        of_kind.map(|found| &found["Properties"]).collect()
    }

    pub fn globals(&self) -> Value {
        self.resolve(&self.template["Globals"]["Function"])
    }

    pub fn environment(&self, function: &str) -> BTreeMap<String, String> {
        let levels = [self.globals(), self.get(function).clone()];
        let variables =
            levels.iter().filter_map(|level| level["Environment"]["Variables"].as_object());
        variables.flatten().map(|(name, value)| (name.clone(), text(value))).collect()
    }

    /// The policy documents of a role, or the one of a managed policy. AWS's own are left out.
    pub fn policies(&self, id: &str) -> Vec<Value> {
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let own = self.get(id);
        let attached = self.resources.iter().filter(|(other, resource)| {
            *other == id && resource["Type"] == "AWS::IAM::ManagedPolicy"
                || list(&own["ManagedPolicyArns"]).contains(&self.reference(other))
                || list(&resource["Properties"]["Roles"]).contains(&id.into())
        });
        let holders = attached
            .map(|(_, resource)| resource["Properties"].clone())
            .chain(list(&own["Policies"]));
        holders.filter_map(|holder| holder.get("PolicyDocument").cloned()).collect()
    }

    fn holds(&self, condition: &Value) -> bool {
        self.resolve(&self.template["Conditions"][text(condition)]) == true
    }

    fn resolve(&self, value: &Value) -> Value {
        match value {
            Value::Array(items) => items.iter().map(|item| self.resolve(item)).collect(),
            Value::Object(fields) => match fields.iter().next() {
                Some((name, argument))
                    if fields.len() == 1
                        && (name.starts_with("Fn::") || name == "Ref" || name == "Condition") =>
                {
                    self.call(name, argument)
                }
                _ => {
                    fields.iter().map(|(name, field)| (name.clone(), self.resolve(field))).collect()
                }
            },
            _ => value.clone(),
        }
    }

    fn call(&self, function: &str, argument: &Value) -> Value {
        let of = |index: usize| self.resolve(&argument[index]);
        match function {
            "Ref" => self.reference(&text(argument)),
            "Fn::GetAtt" => self.reference(&format!("{}.{}", text(&of(0)), text(&of(1)))),
            "Fn::Sub" => {
                let variable = regex::Regex::new(r"\$\{([^}]+)\}").unwrap();
                variable
                    .replace_all(&text(argument), |found: &regex::Captures| {
                        text(&self.reference(&found[1]))
                    })
                    .into()
            }
            "Fn::If" => of(if self.holds(&argument[0]) { 1 } else { 2 }),
            "Fn::Select" => of(1)[of(0).as_u64().unwrap() as usize].clone(),
            "Fn::Split" => text(&of(1)).split(&text(&of(0))).collect(),
            "Fn::Base64" => self.resolve(argument),
            "Fn::GetAZs" => json!(["a", "b", "c"]),
            "Fn::Equals" => (of(0) == of(1)).into(),
            "Fn::Not" => (of(0) == false).into(),
            "Fn::And" => (of(0) == true && of(1) == true).into(),
            "Condition" => self.holds(argument).into(),
            _ => panic!("teach the tests {function}"),
        }
    }

    /// A resource that no test needs to be more like the real one is named by its logical id.
    fn reference(&self, name: &str) -> Value {
        if let Some(value) = self.parameters.get(name) {
            return value.clone();
        }
        let resource = &self.template["Resources"][name]["Properties"];
        if let Some(named) = resource.get("AutoScalingGroupName").or(resource.get("LogGroupName")) {
            return self.resolve(named);
        }
        match name {
            "AWS::NoValue" => Value::Null,
            "AWS::StackName" => NAME.into(),
            "AWS::AccountId" => ACCOUNT.into(),
            "AWS::Region" => REGION.into(),
            "AWS::Partition" => "aws".into(),
            "AWS::URLSuffix" => "amazonaws.com".into(),
            "Bucket" => "bucket".into(),
            "Bucket.Arn" => "arn:aws:s3:::bucket".into(),
            "Table.Arn" => arn("dynamodb", "table/Table").into(),
            "Logs.Arn" => {
                arn("logs", &format!("log-group:{}:*", text(&self.reference("Logs")))).into()
            }
            "WorkflowAlias" => {
                let alias = self.resolve(resource);
                arn(
                    "lambda",
                    &format!("function:{}:{}", text(&alias["FunctionName"]), text(&alias["Name"])),
                )
                .into()
            }
            _ => name.into(),
        }
    }
}
