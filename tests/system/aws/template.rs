//! What the template promises, and the traps of the services that it steers around.

use serde_json::{Value, json};

use super::read_source;
use super::stack::{SUBJECT, Stack, text};

const FUNCTIONS: [&str; 3] = ["ApiFunction", "ScalerFunction", "FallbackFunction"];

fn launch_data(stack: &Stack) -> &Value {
    &stack.get("LaunchTemplate")["LaunchTemplateData"]
}

fn each(list: &Value, pointer: &str) -> Value {
    let items = list.as_array().unwrap().iter();
    items.map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn every_route_needs_iam_and_has_the_prefix_of_who_may_call_it() {
    let stack = Stack::new(&[]);
    assert_eq!(
        stack.get("Api")["Auth"],
        json!({ "EnableIamAuthorizer": true, "DefaultAuthorizer": "AWS_IAM" })
    );
    let events =
        FUNCTIONS.iter().flat_map(|id| stack.get(id)["Events"].as_object().unwrap().values());
    let routes: Vec<_> = events
        .filter(|event| event["Type"] == "HttpApi")
        .map(|event| &event["Properties"])
        .collect();
    let route = |path: &str| json!({ "ApiId": "Api", "Method": "POST", "Path": path });
    assert_eq!(
        routes,
        [&route("/box/{verb}"), &route("/caller/{verb}"), &route("/fallback/{verb}")]
    );
}

#[test]
fn functions_are_built_by_cargo_lambda_and_end_before_whoever_waits_for_them() {
    let stack = Stack::new(&[]);
    assert_eq!(stack.globals()["Runtime"], "provided.al2023");
    // API Gateway cuts a request at 30 s, and the scaler's lease lasts 60.
    for (id, (binary, limit)) in
        FUNCTIONS.into_iter().zip([("api", 30), ("scaler", 60), ("fallback", 30)])
    {
        let build =
            json!({ "BuildMethod": "rust-cargolambda", "BuildProperties": { "Binary": binary } });
        assert_eq!(stack.resources[id]["Metadata"], build);
        assert!(stack.get(id)["Timeout"].as_u64().unwrap() < limit, "{id}");
        assert_eq!(stack.get(id)["LoggingConfig"]["LogGroup"], stack.get("Logs")["LogGroupName"]);
    }
    assert!(!stack.template.to_string().contains("ReservedConcurrentExecutions"));
}

#[test]
fn the_scaler_runs_each_minute_and_sooner_on_events() {
    let stack = Stack::new(&[]);
    let events = &stack.get("ScalerFunction")["Events"];
    assert_eq!(events["Tick"]["Properties"]["Schedule"], "rate(1 minute)");
    assert_eq!(
        events["Wake"]["Properties"]["Pattern"],
        json!({ "source": ["testbed"], "detail-type": ["Scaler Wake"], "detail": { "stack": ["testbed"] } })
    );
    assert_eq!(
        events["SpotNotice"]["Properties"]["Pattern"]["detail-type"],
        json!(["EC2 Spot Instance Interruption Warning", "EC2 Instance Rebalance Recommendation"])
    );
}

#[test]
fn what_is_stored_is_private_encrypted_and_expires() {
    let stack = Stack::new(&[("RetentionDays", "30")]);
    let bucket = stack.get("Bucket");
    let blocks = bucket["PublicAccessBlockConfiguration"].as_object().unwrap();
    assert_eq!(blocks.values().collect::<Vec<_>>(), [true; 4].map(Value::from).each_ref());
    assert!(bucket["BucketEncryption"].to_string().contains("AES256"));
    let rule = &bucket["LifecycleConfiguration"]["Rules"][0];
    assert_eq!((&rule["Status"], &rule["ExpirationInDays"]), (&json!("Enabled"), &json!("30")));
    let plain = &stack.get("BucketPolicy")["PolicyDocument"]["Statement"][0];
    assert_eq!(
        (&plain["Effect"], &plain["Condition"]["Bool"]["aws:SecureTransport"]),
        (&json!("Deny"), &json!("false"))
    );
    assert_eq!(
        stack.get("Table")["TimeToLiveSpecification"],
        json!({ "AttributeName": "expires", "Enabled": true })
    );
    assert_eq!(stack.environment("ApiFunction")["TESTBED_HISTORY"], "30d");
    assert_eq!(each(&json!(stack.all("Logs::LogGroup")), "/RetentionInDays"), json!(["30", "30"]));
}

#[test]
fn a_box_has_two_encrypted_disks_that_die_with_it() {
    let stack = Stack::new(&[]);
    let (disks, baked) = (
        &launch_data(&stack)["BlockDeviceMappings"],
        &stack.get("ImageRecipe")["BlockDeviceMappings"],
    );
    assert_eq!(each(disks, "/Ebs/VolumeSize"), json!([40, 200]));
    assert_eq!(each(disks, "/Ebs/VolumeType"), json!(["gp3", "gp3"]));
    for flag in ["/Ebs/Encrypted", "/Ebs/DeleteOnTermination"] {
        assert_eq!(
            [each(disks, flag), each(baked, flag)],
            [json!([true, true]), json!([true, true])]
        );
    }
    // Under another name a disk would be a third, blank one; and none may be smaller than its snapshot.
    assert_eq!(each(disks, "/DeviceName"), each(baked, "/DeviceName"));
    let smallest =
        ["RootDiskGB", "DataDiskGB"].map(|name| &stack.template["Parameters"][name]["MinValue"]);
    assert_eq!(each(baked, "/Ebs/VolumeSize"), json!(smallest));
    assert_eq!(each(disks, "/Ebs/VolumeInitializationRate"), json!([100, 300]));
}

#[test]
fn no_container_can_reach_an_instances_role() {
    let stack = Stack::new(&[]);
    for options in [
        &launch_data(&stack)["MetadataOptions"],
        &stack.get("ImageInfrastructure")["InstanceMetadataOptions"],
    ] {
        assert_eq!(
            (&options["HttpTokens"], &options["HttpPutResponseHopLimit"]),
            (&json!("required"), &json!(1))
        );
    }
}

#[test]
fn user_data_holds_the_region_and_the_endpoint_and_nothing_else() {
    let stack = Stack::new(&[]);
    let script = text(&launch_data(&stack)["UserData"]);
    assert_eq!(
        script.lines().filter(|line| line.contains('=')).collect::<Vec<_>>(),
        [
            "AWS_REGION=eu-west-1",
            "TESTBED_ENDPOINT=https://Api.execute-api.eu-west-1.amazonaws.com"
        ]
    );
    assert_eq!(script.lines().count(), 6);
}

#[test]
fn only_the_agents_port_is_open_and_only_to_the_listed_ranges() {
    let stack = Stack::new(&[]);
    // The deploy repeats the rule for the other ranges.
    let rule =
        json!({ "IpProtocol": "tcp", "FromPort": 7443, "ToPort": 7443, "CidrIp": "192.0.2.0/24" });
    let groups = json!(stack.all("EC2::SecurityGroup"));
    assert_eq!(each(&groups, "/SecurityGroupIngress"), json!([[rule], null]));
    assert!(stack.all("EC2::SecurityGroupIngress").is_empty());
    assert_eq!(launch_data(&stack)["SecurityGroupIds"], json!(["BoxSecurityGroup.GroupId"]));
    assert!(launch_data(&stack).get("KeyName").is_none());
    assert!(stack.template["Parameters"]["AllowedCidrs"].get("Default").is_none());
    assert!(read_source("agent/src/settings.rs").contains("\"0.0.0.0:7443\""));
}

#[test]
fn only_the_scaler_sizes_the_groups_or_ends_a_box() {
    let stack = Stack::new(&[]);
    for (id, max) in [("HeavyGroup", 8), ("LightGroup", 4)] {
        let group = stack.get(id);
        assert_eq!((&group["MinSize"], &group["MaxSize"]), (&json!(0), &json!(max)));
        assert_eq!(group["NewInstancesProtectedFromScaleIn"], true);
        for key in ["DesiredCapacity", "MaxInstanceLifetime"] {
            assert!(group.get(key).is_none(), "{id} has {key}");
        }
        assert!(stack.resources[id].get("UpdatePolicy").is_none());
    }
    for kind in ["ScalingPolicy", "ScheduledAction", "WarmPool"] {
        assert!(stack.all(&format!("AutoScaling::{kind}")).is_empty());
    }
    let variables = stack.environment("ScalerFunction");
    assert_eq!(variables["TESTBED_HEAVY_GROUP"], stack.get("HeavyGroup")["AutoScalingGroupName"]);
    assert_eq!(variables["TESTBED_LIGHT_GROUP"], stack.get("LightGroup")["AutoScalingGroupName"]);
}

#[test]
fn heavy_is_on_demand_and_light_is_spot_from_one_launch_template() {
    let stack = Stack::new(&[]);
    assert_eq!(stack.all("EC2::LaunchTemplate").len(), 1);
    assert!(launch_data(&stack).get("InstanceMarketOptions").is_none());
    assert_eq!(launch_data(&stack)["InstanceType"], "c7i.2xlarge");
    assert!(stack.get("HeavyGroup").get("MixedInstancesPolicy").is_none());

    let mixed = &stack.get("LightGroup")["MixedInstancesPolicy"];
    assert_eq!(stack.get("LightGroup")["CapacityRebalance"], true);
    assert_eq!(
        mixed["InstancesDistribution"],
        json!({
            "OnDemandBaseCapacity": 0,
            "OnDemandPercentageAboveBaseCapacity": 0,
            "SpotAllocationStrategy": "price-capacity-optimized",
        })
    );
    assert_eq!(
        mixed["LaunchTemplate"]["LaunchTemplateSpecification"],
        stack.get("HeavyGroup")["LaunchTemplate"]
    );
    assert_eq!(
        each(&mixed["LaunchTemplate"]["Overrides"], "/InstanceType"),
        json!(["c7i.2xlarge", "c6i.2xlarge", "m7i.2xlarge"])
    );
}

#[test]
fn an_existing_vpc_takes_the_place_of_the_stacks_own() {
    let stack = Stack::new(&[("VpcId", "vpc-1"), ("SubnetIds", "subnet-1,subnet-2")]);
    assert!(stack.all("EC2::VPC").is_empty() && stack.all("EC2::Subnet").is_empty());
    assert_eq!(each(&json!(stack.all("EC2::SecurityGroup")), "/VpcId"), json!(["vpc-1", "vpc-1"]));
    assert_eq!(stack.get("LightGroup")["VPCZoneIdentifier"], json!(["subnet-1", "subnet-2"]));
    assert_eq!(stack.get("ImageInfrastructure")["SubnetId"], "subnet-1");
}

#[test]
fn boxes_start_from_the_parameter_that_the_first_build_makes() {
    let stack = Stack::new(&[]);
    let name = "/imagebuilder/testbed/box";
    assert_eq!(
        stack.get("ImageDistribution")["Distributions"][0]["SsmParameterConfigurations"],
        json!([{ "ParameterName": name, "DataType": "aws:ec2:image" }])
    );
    assert_eq!(launch_data(&stack)["ImageId"], format!("resolve:ssm:{name}"));
    assert_eq!(stack.environment("ScalerFunction")["TESTBED_IMAGE_PARAMETER"], name);
    assert_eq!(stack.resources["LaunchTemplate"]["DependsOn"], json!(["Image", "BoxPolicy"]));
    // One of the stack's own would be put back over the newest image at a deploy.
    assert!(stack.all("SSM::Parameter").is_empty());
}

#[test]
fn the_image_is_built_and_tested_weekly_and_on_change() {
    let stack = Stack::new(&[]);
    let pipeline = stack.get("ImagePipeline");
    assert_eq!(pipeline["Schedule"]["ScheduleExpression"], "cron(0 3 ? * sun *)");
    assert_eq!(pipeline["Schedule"]["PipelineExecutionStartCondition"], "EXPRESSION_MATCH_ONLY");
    assert_eq!(pipeline["ImageTestsConfiguration"]["ImageTestsEnabled"], true);
    assert_eq!(stack.get("Image")["ImagePipelineExecutionSettings"]["OnUpdate"], true);
    assert_eq!(["ImageComponent", "ImageRecipe"].map(|id| &stack.get(id)["Version"]), ["1.2.3"; 2]);

    let data = text(&stack.get("ImageComponent")["Data"]);
    assert!(data.len() < 16_000);
    let phases = &serde_yaml_ng::from_str::<Value>(&data).unwrap()["phases"];
    assert_eq!(each(phases, "/name"), json!(["build", "test"]));
    assert_eq!(phases[0]["steps"][0]["inputs"][0]["source"], "s3://deploy/images/1.2.3.tar");
    assert_eq!(
        phases[1]["steps"][0]["inputs"]["commands"],
        json!(["bash /opt/testbed/host/test.sh"])
    );
}

#[test]
fn old_images_go_but_never_one_that_is_needed() {
    let stack = Stack::new(&[]);
    let tidy = &stack.get("ImageLifecycle")["PolicyDetails"][0];
    assert_eq!(tidy["Action"]["IncludeResources"], json!({ "Amis": true, "Snapshots": true }));
    assert_eq!(tidy["Filter"]["RetainAtLeast"], 1);
    let owned = json!({ "testbed:owner": "stack" });
    assert_eq!([&tidy["ExclusionRules"]["TagMap"], &stack.get("Image")["Tags"]], [&owned; 2]);
    assert!(stack.get("Image").get("DeletionSettings").is_none());
    assert_eq!(
        stack.get("ImageRecipe")["AmiTags"],
        json!({ "testbed:stack": "testbed", "testbed:recipe": "1.2.3" })
    );
}

#[test]
fn no_function_changes_before_the_new_image_is_there() {
    let stack = Stack::new(&[]);
    for id in ["ApiFunction", "FallbackFunction"] {
        assert_eq!(stack.resources[id]["DependsOn"], json!(["Image"]));
    }
    // The scaler's role names the groups, whose launch template waits for the image.
    assert!(stack.template["Resources"]["ScalerRole"].to_string().contains("${HeavyGroup}"));
}

#[test]
fn only_ec2_becomes_a_box_and_only_one_subject_becomes_the_workflow() {
    let stack = Stack::new(&[]);
    assert_eq!(
        stack.get("BoxRole")["AssumeRolePolicyDocument"]["Statement"],
        json!([{ "Effect": "Allow", "Principal": { "Service": "ec2.amazonaws.com" }, "Action": "sts:AssumeRole" }])
    );
    let trust = &stack.get("GitHubRole")["AssumeRolePolicyDocument"]["Statement"];
    assert_eq!(
        each(trust, "/Condition"),
        json!([{ "StringEquals": {
            "token.actions.githubusercontent.com:aud": "sts.amazonaws.com",
            "token.actions.githubusercontent.com:sub": SUBJECT,
        }}])
    );
}

#[test]
fn the_fallback_and_githubs_provider_are_optional() {
    let without = Stack::new(&[("GitHubRepository", "")]);
    // After AWS::LanguageExtensions, SAM would give the absent function an API of its own.
    assert_eq!(without.template["Transform"], "AWS::Serverless-2016-10-31");
    assert!(!without.resources.keys().any(|id| id.contains("GitHub") || id.contains("Fallback")));
    let shared = Stack::new(&[("CreateGitHubProvider", "false")]);
    assert!(shared.all("IAM::OIDCProvider").is_empty());
    let trust = shared.get("GitHubRole")["AssumeRolePolicyDocument"].to_string();
    assert!(trust.contains(":oidc-provider/token.actions.githubusercontent.com"));
}

#[test]
fn four_alarms_notify_and_are_on_the_dashboard() {
    let stack = Stack::new(&[]);
    let alarms = json!(stack.all("CloudWatch::Alarm"));
    assert_eq!(
        each(&alarms, "/MetricName"),
        json!(["DiskPercent", "TriggeredRules", "NoHealthyBox", "QueueWaitSeconds"])
    );
    assert_eq!(each(&alarms, "/AlarmActions/0"), json!(["Alarms", "Alarms", "Alarms", "Alarms"]));
    let rule = &stack.get("ScalerFunction")["Events"]["ImageFailed"]["Properties"];
    assert_eq!(stack.get("ImageBuildAlarm")["Dimensions"][0]["Value"], rule["RuleName"]);
    let images = format!(":image/{}/", text(&stack.get("ImageRecipe")["Name"]));
    assert!(text(&rule["Pattern"]["resources"][0]["prefix"]).ends_with(&images));
    let dashboard: Value =
        serde_json::from_str(&text(&stack.get("Dashboard")["DashboardBody"])).unwrap();
    assert_eq!(dashboard["widgets"][0]["properties"]["alarms"].as_array().unwrap().len(), 4);
}

#[test]
fn the_manual_names_every_parameter() {
    let manual = read_source("docs/deploying.md");
    let derived = ["Grants", "ImageBucket", "ImageVersion"];
    for name in Stack::new(&[]).template["Parameters"].as_object().unwrap().keys() {
        assert!(
            derived.contains(&name.as_str()) || manual.contains(&format!("`{name}`")),
            "{name}"
        );
    }
}
