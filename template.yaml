# The whole of testbed on AWS. `cargo xtask deploy` builds and deploys it: see docs/deploying.md.
# Intrinsic functions are in their long form, because local mode and the tests read this as plain YAML.
AWSTemplateFormatVersion: "2010-09-09"
# Not AWS::LanguageExtensions: it blanks the references of a resource whose condition is false, and SAM
# then gives the absent fallback an API of its own.
Transform: AWS::Serverless-2016-10-31
Description: testbed runs commands on disposable boxes against the caller's worktree

Parameters:
  AllowedCidrs:
    Type: CommaDelimitedList
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/\d{1,2}'
    Description: The IPv4 ranges from which callers may reach the boxes
  VpcId:
    Type: String
    Default: ""
    AllowedPattern: (vpc-[0-9a-f]+)?
    Description: An existing VPC; without one the stack makes its own
  SubnetIds:
    Type: CommaDelimitedList
    Default: ""
    Description: Subnets of VpcId that reach the internet

  HeavyMin: { Type: Number, Default: 0, MinValue: 0, Description: The fewest on-demand boxes }
  HeavyMax: { Type: Number, Default: 8, MinValue: 0, Description: The most on-demand boxes }
  LightMin: { Type: Number, Default: 0, MinValue: 0, Description: The fewest spot boxes }
  LightMax: { Type: Number, Default: 4, MinValue: 0, Description: The most spot boxes }
  HeavyType:
    Type: String
    Default: c7i.2xlarge
    Description: The x86-64 instance type of on-demand boxes
  LightTypes:
    Type: String
    Default: c7i.2xlarge,c6i.2xlarge,m7i.2xlarge
    AllowedPattern: "[^, ]+,[^, ]+,[^, ]+"
    Description: Three x86-64 instance types for spot boxes
  HeavySlotMiB: { Type: Number, Default: 11264, MinValue: 512, Description: The memory of a heavy slot }
  LightSlotMiB: { Type: Number, Default: 4096, MinValue: 512, Description: The memory of a light slot }
  RootDiskGB: { Type: Number, Default: 40, MinValue: 30, Description: The size of a box's root disk }
  DataDiskGB: { Type: Number, Default: 200, MinValue: 50, Description: The size of a box's /data }

  BusyFor:
    Type: String
    Default: 2m
    AllowedPattern: \d+[smh]
    Description: How long all slots of a kind are busy before a waiting job adds boxes
  IdleFor:
    Type: String
    Default: 60m
    AllowedPattern: \d+[smh]
    Description: How long a box above the minimum may have no job
  BootWithin:
    Type: String
    Default: 10m
    AllowedPattern: \d+[smh]
    Description: How long a new box may take to register
  ReplaceAtOnce:
    Type: Number
    Default: 2
    MinValue: 1
    Description: How many boxes of a group are replaced at a time
  RetentionDays:
    Type: Number
    Default: 14
    AllowedValues: [1, 3, 5, 7, 14, 30, 60, 90]
    Description: How long jobs, their logs and results, and the stack's own logs are kept
  AlarmEmail: { Type: String, Default: "", Description: An address for the alarms }

  ImageSchedule:
    Type: String
    Default: cron(0 3 ? * sun *)
    Description: When the image is rebuilt, in UTC
  PostgresImage:
    Type: String
    Default: postgres:17
    AllowedPattern: "[A-Za-z0-9._/:@-]+"
    Description: The image behind --postgres
  EncoreVersion:
    Type: String
    Default: none
    AllowedPattern: none|\d+\.\d+\.\d+
    Description: The version of the Encore CLI in the job image

  InfisicalUrl:
    Type: String
    Default: https://app.infisical.com
    AllowedPattern: https://.+
    Description: Where Infisical is
  InfisicalIdentity:
    Type: String
    Default: ""
    Description: The Infisical identity that accepts the boxes' AWS login; without one there are no secrets

  GitHubRepository:
    Type: String
    Default: ""
    AllowedPattern: ([\w.-]+/[\w.-]+)?
    Description: The OWNER/NAME whose runners are the fallback; without one there is no fallback
  GitHubSubject:
    Type: String
    Default: ""
    Description: The whole OIDC sub claim of a workflow on that repository's default branch
  CreateGitHubProvider:
    Type: String
    Default: "true"
    AllowedValues: ["true", "false"]
    Description: Whether to make GitHub's OIDC provider, of which an account can have only one
  GitHubInfisicalIdentity:
    Type: String
    Default: ""
    Description: The Infisical identity that accepts the workflow's OIDC login
  FallbackImage:
    Type: String
    Default: node:24-bookworm
    Description: The image of fallback jobs whose testbed.toml names none

  # `cargo xtask deploy` works these out.
  Grants: { Type: String, Default: "[]", Description: The grants as JSON }
  ImageBucket: { Type: String, Description: The bucket that holds the image's inputs }
  ImageVersion:
    Type: String
    AllowedPattern: \d+\.\d+\.\d+
    Description: A hash of the image's inputs, because recipes cannot be changed

Rules:
  SubnetsComeWithVpc:
    RuleCondition: { Fn::Not: [Fn::Equals: [Ref: VpcId, ""]] }
    Assertions:
      - Assert: { Fn::Not: [Fn::Contains: [Ref: SubnetIds, ""]] }
        AssertDescription: VpcId needs SubnetIds
  SubjectComesWithRepository:
    RuleCondition: { Fn::Not: [Fn::Equals: [Ref: GitHubRepository, ""]] }
    Assertions:
      - Assert: { Fn::Not: [Fn::Equals: [Ref: GitHubSubject, ""]] }
        AssertDescription: GitHubRepository needs GitHubSubject

Conditions:
  OwnVpc: { Fn::Equals: [Ref: VpcId, ""] }
  HasEmail: { Fn::Not: [Fn::Equals: [Ref: AlarmEmail, ""]] }
  HasFallback: { Fn::Not: [Fn::Equals: [Ref: GitHubRepository, ""]] }
  OwnGitHubProvider:
    Fn::And: [Condition: HasFallback, Fn::Equals: [Ref: CreateGitHubProvider, "true"]]

# No function reserves concurrency: a new account has so little that it would fail the deploy.
Globals:
  Function:
    Runtime: provided.al2023
    Handler: bootstrap
    Architectures: [x86_64]
    MemorySize: 512
    Environment:
      Variables:
        TESTBED_STACK: { Ref: AWS::StackName }
        TESTBED_TABLE: { Ref: Table }
        TESTBED_BUCKET: { Ref: Bucket }
        TESTBED_BOX_ROLE: { Ref: BoxRole }
        # By name: the groups refer to the API, through the boxes' user data.
        TESTBED_HEAVY_GROUP: { Fn::Sub: "${AWS::StackName}-heavy" }
        TESTBED_LIGHT_GROUP: { Fn::Sub: "${AWS::StackName}-light" }
        TESTBED_IMAGE_PARAMETER: { Fn::Sub: "/imagebuilder/${AWS::StackName}/box" }
        TESTBED_INFISICAL_URL: { Ref: InfisicalUrl }
        TESTBED_INFISICAL_IDENTITY: { Ref: InfisicalIdentity }
        TESTBED_GRANTS: { Ref: Grants }
        TESTBED_BUSY_FOR: { Ref: BusyFor }
        TESTBED_IDLE_FOR: { Ref: IdleFor }
        TESTBED_BOOT_WITHIN: { Ref: BootWithin }
        TESTBED_REPLACE_AT_ONCE: { Ref: ReplaceAtOnce }
        TESTBED_HISTORY: { Fn::Sub: "${RetentionDays}d" }
        TESTBED_HEAVY_MIB: { Ref: HeavySlotMiB }
        TESTBED_LIGHT_MIB: { Ref: LightSlotMiB }

Resources:
  # ---- State

  # Local mode and the tests make their table from this definition, so keep it literal.
  Table:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - { AttributeName: pk, AttributeType: S }
        - { AttributeName: sk, AttributeType: S }
        - { AttributeName: created, AttributeType: "N" }
      KeySchema:
        - { AttributeName: pk, KeyType: HASH }
        - { AttributeName: sk, KeyType: RANGE }
      GlobalSecondaryIndexes:
        - IndexName: recent
          KeySchema:
            - { AttributeName: pk, KeyType: HASH }
            - { AttributeName: created, KeyType: RANGE }
          Projection: { ProjectionType: ALL }
      TimeToLiveSpecification: { AttributeName: expires, Enabled: true }

  Bucket:
    Type: AWS::S3::Bucket
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: { SSEAlgorithm: AES256 }
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - Status: Enabled
            ExpirationInDays: { Ref: RetentionDays }
            AbortIncompleteMultipartUpload: { DaysAfterInitiation: 1 }

  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: { Ref: Bucket }
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [Fn::Sub: "${Bucket.Arn}", Fn::Sub: "${Bucket.Arn}/*"]
            Condition: { Bool: { aws:SecureTransport: "false" } }

  # ---- Control plane

  Api:
    Type: AWS::Serverless::HttpApi
    Properties:
      Auth: { EnableIamAuthorizer: true, DefaultAuthorizer: AWS_IAM }

  # Every function waits for the image (the scaler by way of the groups). So they change together,
  # when boxes of their version can be had, and not at all if the build fails.
  ApiFunction:
    Type: AWS::Serverless::Function
    DependsOn: [Image]
    Metadata: { BuildMethod: rust-cargolambda, BuildProperties: { Binary: api } }
    Properties:
      CodeUri: functions
      Timeout: 15
      Role: { Fn::GetAtt: [ApiRole, Arn] }
      LoggingConfig: { LogGroup: { Ref: Logs } }
      Events:
        Callers:
          Type: HttpApi
          Properties: { ApiId: { Ref: Api }, Method: POST, Path: "/caller/{verb}" }
        Boxes:
          Type: HttpApi
          Properties: { ApiId: { Ref: Api }, Method: POST, Path: "/box/{verb}" }

  ScalerFunction:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda, BuildProperties: { Binary: scaler } }
    Properties:
      CodeUri: functions
      # Below the 60 s of its lease, so that it is never one of two writers.
      Timeout: 50
      Role: { Fn::GetAtt: [ScalerRole, Arn] }
      LoggingConfig: { LogGroup: { Ref: Logs } }
      Events:
        Tick:
          Type: Schedule
          Properties: { Schedule: rate(1 minute) }
        Wake:
          Type: EventBridgeRule
          Properties:
            Pattern:
              source: [testbed]
              detail-type: [Scaler Wake]
              detail: { stack: [Ref: AWS::StackName] }
        SpotNotice:
          Type: EventBridgeRule
          Properties:
            Pattern:
              source: [aws.ec2]
              detail-type:
                - EC2 Spot Instance Interruption Warning
                - EC2 Instance Rebalance Recommendation
        BoxGone:
          Type: EventBridgeRule
          Properties:
            Pattern:
              source: [aws.autoscaling]
              detail-type: [EC2 Instance Terminate Successful]
              detail: { AutoScalingGroupName: [Ref: HeavyGroup, Ref: LightGroup] }
        # To the scaler this is one more tick. ImageBuildAlarm counts the rule's matches.
        ImageFailed:
          Type: EventBridgeRule
          Properties:
            RuleName: { Fn::Sub: "${AWS::StackName}-image-failed" }
            Pattern:
              source: [aws.imagebuilder]
              detail-type: [EC2 Image Builder Image State Change]
              resources:
                - prefix:
                    Fn::Sub: arn:${AWS::Partition}:imagebuilder:${AWS::Region}:${AWS::AccountId}:image/${AWS::StackName}-box/
              detail: { state: { status: [FAILED] } }

  Logs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      LogGroupName: { Fn::Sub: "/testbed/${AWS::StackName}" }
      RetentionInDays: { Ref: RetentionDays }

  # What every function may do.
  ControlPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # A transaction has no action of its own: it needs those of its items.
          - Effect: Allow
            Action: [dynamodb:GetItem, dynamodb:Query, dynamodb:PutItem, dynamodb:DeleteItem]
            Resource: { Fn::GetAtt: [Table, Arn] }
          - Effect: Allow
            Action: dynamodb:Query
            Resource: { Fn::Sub: "${Table.Arn}/index/recent" }
          - Effect: Allow
            Action: autoscaling:DescribeAutoScalingGroups
            Resource: "*"
          - Effect: Allow
            Action: events:PutEvents
            Resource: { Fn::Sub: "arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:event-bus/default" }
            Condition: { "ForAllValues:StringEquals": { events:source: testbed } }
          - Effect: Allow
            Action: [logs:CreateLogStream, logs:PutLogEvents]
            Resource: { Fn::GetAtt: [Logs, Arn] }

  ApiRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: lambda.amazonaws.com }, Action: sts:AssumeRole }
      ManagedPolicyArns: [Ref: ControlPolicy]

  ScalerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: lambda.amazonaws.com }, Action: sts:AssumeRole }
      ManagedPolicyArns: [Ref: ControlPolicy]
      Policies:
        - PolicyName: scale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - autoscaling:SetDesiredCapacity
                  - autoscaling:SuspendProcesses
                  - autoscaling:TerminateInstanceInAutoScalingGroup
                Resource:
                  - Fn::Sub: arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/${HeavyGroup}
                  - Fn::Sub: arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/${LightGroup}
              - Effect: Allow
                Action: ssm:GetParameter
                Resource:
                  Fn::Sub: arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/imagebuilder/${AWS::StackName}/box

  # ---- People

  CallerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: { Fn::Sub: "${AWS::StackName}-${AWS::Region}-caller" }
      Description: Run jobs on testbed and read their logs and results
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: execute-api:Invoke
            Resource:
              - Fn::Sub: arn:${AWS::Partition}:execute-api:${AWS::Region}:${AWS::AccountId}:${Api}/$default/POST/caller/*
              - Fn::Sub: arn:${AWS::Partition}:execute-api:${AWS::Region}:${AWS::AccountId}:${Api}/$default/POST/fallback/*
          - Effect: Allow
            Action: s3:GetObject
            Resource: { Fn::Sub: "${Bucket.Arn}/jobs/*" }
          # Without this S3 answers 403 for a log that is not there.
          - Effect: Allow
            Action: s3:ListBucket
            Resource: { Fn::GetAtt: [Bucket, Arn] }

  # Apart from CallerPolicy, because whoever has a shell on a box can act as that box.
  OperatorPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: { Fn::Sub: "${AWS::StackName}-${AWS::Region}-operator" }
      Description: Open a shell on testbed's boxes
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ssm:StartSession
            Resource: { Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*" }
            Condition: { StringEquals: { "ssm:resourceTag/testbed:stack": { Ref: AWS::StackName } } }
          - Effect: Allow
            Action: ssm:StartSession
            Resource:
              Fn::Sub: arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:document/SSM-SessionManagerRunShell
          - Effect: Allow
            Action: [ssm:ResumeSession, ssm:TerminateSession]
            Resource: { Fn::Sub: "arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:session/*" }
            Condition: { StringLike: { "ssm:resourceTag/aws:ssmmessages:session-id": "${aws:userid}*" } }
          - Effect: Allow
            Action: ssmmessages:OpenDataChannel
            Resource: "*"

  # ---- Boxes

  # Only EC2 may assume it: that is what makes a session's name the proof of a box's id.
  BoxRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }

  BoxPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [Ref: BoxRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: execute-api:Invoke
            Resource:
              Fn::Sub: arn:${AWS::Partition}:execute-api:${AWS::Region}:${AWS::AccountId}:${Api}/$default/POST/box/*
          - Effect: Allow
            Action: [s3:PutObject, s3:AbortMultipartUpload]
            Resource: { Fn::Sub: "${Bucket.Arn}/jobs/*" }
          # For `testbed ssh`. AWS's own policy for this would let a box read every parameter.
          - Effect: Allow
            Action:
              - ssm:UpdateInstanceInformation
              - ssmmessages:CreateControlChannel
              - ssmmessages:CreateDataChannel
              - ssmmessages:OpenControlChannel
              - ssmmessages:OpenDataChannel
            Resource: "*"

  BoxProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { Roles: [Ref: BoxRole] }

  BoxSecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The boxes of testbed
      VpcId: { Fn::If: [OwnVpc, Ref: Vpc, Ref: VpcId] }
      # `cargo xtask deploy` repeats this rule for each further range.
      SecurityGroupIngress:
        - { IpProtocol: tcp, FromPort: 7443, ToPort: 7443, CidrIp: { Fn::Select: [0, Ref: AllowedCidrs] } }

  # It asks for no market: spot comes from the light group's own policy.
  LaunchTemplate:
    Type: AWS::EC2::LaunchTemplate
    # The first build makes the parameter, and a box needs its rights from its first call.
    DependsOn: [Image, BoxPolicy]
    Properties:
      LaunchTemplateData:
        ImageId: { Fn::Sub: "resolve:ssm:/imagebuilder/${AWS::StackName}/box" }
        InstanceType: { Ref: HeavyType }
        IamInstanceProfile: { Arn: { Fn::GetAtt: [BoxProfile, Arn] } }
        SecurityGroupIds: [Fn::GetAtt: [BoxSecurityGroup, GroupId]]
        # With two hops, a container could take the box's role.
        MetadataOptions: { HttpEndpoint: enabled, HttpTokens: required, HttpPutResponseHopLimit: 1 }
        # A region initialises at most 5,000 MiB/s at once: this is 4,800 for 12 boxes.
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs:
              VolumeSize: { Ref: RootDiskGB }
              VolumeType: gp3
              Encrypted: true
              DeleteOnTermination: true
              VolumeInitializationRate: 100
          - DeviceName: /dev/sdf
            Ebs:
              VolumeSize: { Ref: DataDiskGB }
              VolumeType: gp3
              Encrypted: true
              DeleteOnTermination: true
              VolumeInitializationRate: 300
        UserData:
          Fn::Base64:
            Fn::Sub: |
              #!/bin/sh
              cat >/etc/testbed/stack.env <<END
              AWS_REGION=${AWS::Region}
              TESTBED_ENDPOINT=https://${Api}.execute-api.${AWS::Region}.${AWS::URLSuffix}
              END
              systemctl enable --now --no-block testbed-agent

  # The scaler alone sizes the groups. A DesiredCapacity here would be put back at every deploy.
  HeavyGroup:
    Type: AWS::AutoScaling::AutoScalingGroup
    Properties:
      AutoScalingGroupName: { Fn::Sub: "${AWS::StackName}-heavy" }
      MinSize: { Ref: HeavyMin }
      MaxSize: { Ref: HeavyMax }
      NewInstancesProtectedFromScaleIn: true
      VPCZoneIdentifier: { Fn::If: [OwnVpc, [Ref: SubnetA, Ref: SubnetB, Ref: SubnetC], Ref: SubnetIds] }
      LaunchTemplate:
        LaunchTemplateId: { Ref: LaunchTemplate }
        Version: { Fn::GetAtt: [LaunchTemplate, LatestVersionNumber] }
      Tags:
        - { Key: Name, Value: { Fn::Sub: "${AWS::StackName}-heavy" }, PropagateAtLaunch: true }
        - { Key: "testbed:stack", Value: { Ref: AWS::StackName }, PropagateAtLaunch: true }

  LightGroup:
    Type: AWS::AutoScaling::AutoScalingGroup
    Properties:
      AutoScalingGroupName: { Fn::Sub: "${AWS::StackName}-light" }
      MinSize: { Ref: LightMin }
      MaxSize: { Ref: LightMax }
      NewInstancesProtectedFromScaleIn: true
      CapacityRebalance: true
      VPCZoneIdentifier: { Fn::If: [OwnVpc, [Ref: SubnetA, Ref: SubnetB, Ref: SubnetC], Ref: SubnetIds] }
      MixedInstancesPolicy:
        InstancesDistribution:
          OnDemandBaseCapacity: 0
          OnDemandPercentageAboveBaseCapacity: 0
          SpotAllocationStrategy: price-capacity-optimized
        LaunchTemplate:
          LaunchTemplateSpecification:
            LaunchTemplateId: { Ref: LaunchTemplate }
            Version: { Fn::GetAtt: [LaunchTemplate, LatestVersionNumber] }
          Overrides:
            - InstanceType: { Fn::Select: [0, Fn::Split: [",", Ref: LightTypes]] }
            - InstanceType: { Fn::Select: [1, Fn::Split: [",", Ref: LightTypes]] }
            - InstanceType: { Fn::Select: [2, Fn::Split: [",", Ref: LightTypes]] }
      Tags:
        - { Key: Name, Value: { Fn::Sub: "${AWS::StackName}-light" }, PropagateAtLaunch: true }
        - { Key: "testbed:stack", Value: { Ref: AWS::StackName }, PropagateAtLaunch: true }

  # ---- The boxes' image. `cargo xtask deploy` hashes the component and recipe into ImageVersion.

  ImageComponent:
    Type: AWS::ImageBuilder::Component
    Properties:
      Name: { Fn::Sub: "${AWS::StackName}-box" }
      Version: { Ref: ImageVersion }
      Platform: Linux
      Data:
        Fn::Sub: |
          schemaVersion: 1.0
          phases:
            - name: build
              steps:
                - name: Download
                  action: S3Download
                  inputs:
                    - source: s3://${ImageBucket}/images/${ImageVersion}.tar
                      destination: /opt/testbed/inputs.tar
                      expectedBucketOwner: "${AWS::AccountId}"
                - name: Build
                  action: ExecuteBash
                  inputs:
                    commands:
                      - |
                        set -e
                        cd /opt/testbed
                        tar -xf inputs.tar
                        rm inputs.tar
                        POSTGRES_IMAGE=${PostgresImage} ENCORE_VERSION=${EncoreVersion} bash host/build.sh
            - name: test
              steps:
                - name: Check
                  action: ExecuteBash
                  inputs:
                    commands:
                      - bash /opt/testbed/host/test.sh

  ImageRecipe:
    Type: AWS::ImageBuilder::ImageRecipe
    Properties:
      Name: { Fn::Sub: "${AWS::StackName}-box" }
      Version: { Ref: ImageVersion }
      ParentImage:
        Fn::Sub: arn:${AWS::Partition}:imagebuilder:${AWS::Region}:aws:image/ubuntu-server-24-lts-x86/x.x.x
      Components: [ComponentArn: { Ref: ImageComponent }]
      # By these `cargo xtask deploy` finds the AMIs of earlier recipes, those that failed their test too.
      AmiTags: { "testbed:stack": { Ref: AWS::StackName }, "testbed:recipe": { Ref: ImageVersion } }
      AdditionalInstanceConfiguration: { SystemsManagerAgent: { UninstallAfterBuild: false } }
      # The smallest disks that a box may have. Each grows to its volume at boot.
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 30, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true }
        - DeviceName: /dev/sdf
          Ebs: { VolumeSize: 50, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true }

  BuilderRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }
      ManagedPolicyArns:
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/AmazonSSMManagedInstanceCore
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/EC2InstanceProfileForImageBuilder
      Policies:
        - PolicyName: build
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:GetObject
                Resource: { Fn::Sub: "arn:${AWS::Partition}:s3:::${ImageBucket}/images/*" }
              # AmazonSSMManagedInstanceCore allows these on every parameter of the account.
              - Effect: Deny
                Action: [ssm:GetParameter, ssm:GetParameters]
                Resource: "*"

  BuilderProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { Roles: [Ref: BuilderRole] }

  BuilderSecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The image builds of testbed, with no port open
      VpcId: { Fn::If: [OwnVpc, Ref: Vpc, Ref: VpcId] }

  ImageInfrastructure:
    Type: AWS::ImageBuilder::InfrastructureConfiguration
    # The linter tries the empty default of SubnetIds, which a rule above forbids here.
    Metadata: { cfn-lint: { config: { ignore_checks: [W1035] } } }
    Properties:
      Name: { Fn::Sub: "${AWS::StackName}-box" }
      InstanceProfileName: { Ref: BuilderProfile }
      InstanceTypes: [Ref: HeavyType]
      InstanceMetadataOptions: { HttpTokens: required, HttpPutResponseHopLimit: 1 }
      SecurityGroupIds: [Fn::GetAtt: [BuilderSecurityGroup, GroupId]]
      SubnetId: { Fn::If: [OwnVpc, Ref: SubnetA, Fn::Select: [0, Ref: SubnetIds]] }
      TerminateInstanceOnFailure: true
      # DependsOn cannot name a conditional resource, and a build needs its route out.
      Description:
        Fn::If: [OwnVpc, Fn::Sub: "Builds over ${DefaultRoute} and ${SubnetRoutesA}", Ref: AWS::NoValue]

  # Distribution follows the test phase, so a failed build leaves the parameter as it was.
  ImageDistribution:
    Type: AWS::ImageBuilder::DistributionConfiguration
    Properties:
      Name: { Fn::Sub: "${AWS::StackName}-box" }
      Distributions:
        - Region: { Ref: AWS::Region }
          AmiDistributionConfiguration: { AmiTags: { "testbed:stack": { Ref: AWS::StackName } } }
          SsmParameterConfigurations:
            # Image Builder's own role may write only under /imagebuilder/.
            - ParameterName: { Fn::Sub: "/imagebuilder/${AWS::StackName}/box" }
              DataType: aws:ec2:image

  ImageLogs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      LogGroupName: { Fn::Sub: "/aws/imagebuilder/${AWS::StackName}-box" }
      RetentionInDays: { Ref: RetentionDays }

  ImagePipeline:
    Type: AWS::ImageBuilder::ImagePipeline
    Properties:
      Name: { Fn::Sub: "${AWS::StackName}-box" }
      ImageRecipeArn: { Ref: ImageRecipe }
      InfrastructureConfigurationArn: { Ref: ImageInfrastructure }
      DistributionConfigurationArn: { Ref: ImageDistribution }
      EnhancedImageMetadataEnabled: false
      ImageTestsConfiguration: { ImageTestsEnabled: true, TimeoutMinutes: 60 }
      LoggingConfiguration:
        ImageLogGroupName: { Ref: ImageLogs }
        PipelineLogGroupName: { Ref: ImageLogs }
      Schedule:
        ScheduleExpression: { Ref: ImageSchedule }
        # The default would skip a week in which the parent image did not change.
        PipelineExecutionStartCondition: EXPRESSION_MATCH_ONLY
        AutoDisablePolicy: { FailureCount: 10 }

  # Runs the pipeline when the stack is made, and whenever the recipe changes. It has no
  # DeletionSettings, with which a rollback would delete the AMI that the parameter names.
  Image:
    Type: AWS::ImageBuilder::Image
    Properties:
      ImagePipelineExecutionSettings:
        DeploymentId: { Fn::GetAtt: [ImagePipeline, DeploymentId] }
        OnUpdate: true
      Tags: { "testbed:owner": stack }

  ImageLifecycleRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: imagebuilder.amazonaws.com }, Action: sts:AssumeRole }
      ManagedPolicyArns:
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/service-role/EC2ImageBuilderLifecycleExecutionPolicy

  # For the weekly builds. It keeps the newest image of every recipe, so a deploy removes those of
  # earlier ones.
  ImageLifecycle:
    Type: AWS::ImageBuilder::LifecyclePolicy
    Properties:
      Name: { Fn::Sub: "${AWS::StackName}-box" }
      ExecutionRole: { Fn::GetAtt: [ImageLifecycleRole, Arn] }
      ResourceType: AMI_IMAGE
      ResourceSelection:
        Recipes: [{ Name: { Fn::GetAtt: [ImageRecipe, Name] }, SemanticVersion: x.x.x }]
      PolicyDetails:
        - Action: { Type: DELETE, IncludeResources: { Amis: true, Snapshots: true } }
          Filter: { Type: AGE, Value: 14, Unit: DAYS, RetainAtLeast: 1 }
          # The next deploy must still find the image that is a resource of this stack.
          ExclusionRules: { TagMap: { "testbed:owner": stack } }

  # ---- Fallback to GitHub's runners

  FallbackFunction:
    Type: AWS::Serverless::Function
    Condition: HasFallback
    DependsOn: [Image]
    Metadata: { BuildMethod: rust-cargolambda, BuildProperties: { Binary: fallback } }
    Properties:
      CodeUri: functions
      Timeout: 28
      Role: { Fn::GetAtt: [FallbackRole, Arn] }
      LoggingConfig: { LogGroup: { Ref: Logs } }
      Environment:
        Variables:
          TESTBED_GITHUB_REPOSITORY: { Ref: GitHubRepository }
          TESTBED_GITHUB_TOKEN_PARAMETER: { Fn::Sub: "/testbed/${AWS::StackName}/github-token" }
          TESTBED_GITHUB_INFISICAL_IDENTITY: { Ref: GitHubInfisicalIdentity }
          TESTBED_FALLBACK_IMAGE: { Ref: FallbackImage }
          TESTBED_POSTGRES_IMAGE: { Ref: PostgresImage }
      Events:
        Callers:
          Type: HttpApi
          Properties: { ApiId: { Ref: Api }, Method: POST, Path: "/fallback/{verb}" }

  FallbackRole:
    Type: AWS::IAM::Role
    Condition: HasFallback
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: lambda.amazonaws.com }, Action: sts:AssumeRole }
      ManagedPolicyArns: [Ref: ControlPolicy]
      Policies:
        - PolicyName: token
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ssm:GetParameter
                Resource:
                  Fn::Sub: arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/testbed/${AWS::StackName}/github-token

  # Whoever invokes a function writes the whole event, a caller's identity included. So GitHub gets
  # this alias alone, and through it the function answers only the workflow's own calls.
  WorkflowAlias:
    Type: AWS::Lambda::Alias
    Condition: HasFallback
    Properties: { Name: workflow, FunctionName: { Ref: FallbackFunction }, FunctionVersion: $LATEST }

  GitHubProvider:
    Type: AWS::IAM::OIDCProvider
    Condition: OwnGitHubProvider
    Properties:
      Url: https://token.actions.githubusercontent.com
      ClientIdList: [sts.amazonaws.com]

  GitHubRole:
    Type: AWS::IAM::Role
    Condition: HasFallback
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: sts:AssumeRoleWithWebIdentity
            Principal:
              Federated:
                Fn::If:
                  - OwnGitHubProvider
                  - Ref: GitHubProvider
                  - Fn::Sub: arn:${AWS::Partition}:iam::${AWS::AccountId}:oidc-provider/token.actions.githubusercontent.com
            Condition:
              StringEquals:
                token.actions.githubusercontent.com:aud: sts.amazonaws.com
                token.actions.githubusercontent.com:sub: { Ref: GitHubSubject }
      Policies:
        - PolicyName: workflow
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - { Effect: Allow, Action: lambda:InvokeFunction, Resource: { Ref: WorkflowAlias } }

  # ---- Watching. The metrics are embedded in the scaler's log.

  Alarms:
    Type: AWS::SNS::Topic

  AlarmSubscription:
    Type: AWS::SNS::Subscription
    Condition: HasEmail
    Properties: { TopicArn: { Ref: Alarms }, Protocol: email, Endpoint: { Ref: AlarmEmail } }

  QueueWaitAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A job has waited ten minutes for a slot. See `testbed status`.
      Namespace: Testbed
      MetricName: QueueWaitSeconds
      Dimensions: [{ Name: Stack, Value: { Ref: AWS::StackName } }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 600
      TreatMissingData: notBreaching
      AlarmActions: [Ref: Alarms]

  DiskAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A box's disk filled although it cleaned up. Consider a larger DataDiskGB.
      Namespace: Testbed
      MetricName: DiskPercent
      Dimensions: [{ Name: Stack, Value: { Ref: AWS::StackName } }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 85
      TreatMissingData: notBreaching
      AlarmActions: [Ref: Alarms]

  NoHealthyBoxAlarm:
    Type: AWS::CloudWatch::Alarm
    DependsOn: ScalerFunction
    Properties:
      AlarmDescription: No box has been usable for ten minutes, or the scaler has not run.
      Namespace: Testbed
      MetricName: NoHealthyBox
      Dimensions: [{ Name: Stack, Value: { Ref: AWS::StackName } }]
      Statistic: Minimum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: breaching
      AlarmActions: [Ref: Alarms]

  ImageBuildAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: An image build failed. Boxes still start from the last good image.
      Namespace: AWS/Events
      MetricName: TriggeredRules
      Dimensions: [{ Name: RuleName, Value: { Fn::Sub: "${AWS::StackName}-image-failed" } }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [Ref: Alarms]

  Dashboard:
    Type: AWS::CloudWatch::Dashboard
    Properties:
      DashboardName: { Fn::Sub: "${AWS::StackName}-${AWS::Region}" }
      DashboardBody:
        Fn::Sub: |
          {"widgets": [
            {"type": "alarm", "width": 24, "height": 2, "properties": {"alarms": [
              "${QueueWaitAlarm.Arn}", "${DiskAlarm.Arn}", "${NoHealthyBoxAlarm.Arn}", "${ImageBuildAlarm.Arn}"]}},
            {"type": "metric", "width": 12, "properties": {
              "title": "Jobs", "region": "${AWS::Region}", "stat": "Maximum", "metrics": [
                ["Testbed", "RunningJobs", "Stack", "${AWS::StackName}"],
                ["Testbed", "WaitingJobs", "Stack", "${AWS::StackName}"]]}},
            {"type": "metric", "width": 12, "properties": {
              "title": "Longest wait", "region": "${AWS::Region}", "stat": "Maximum", "metrics": [
                ["Testbed", "QueueWaitSeconds", "Stack", "${AWS::StackName}"]]}},
            {"type": "metric", "width": 12, "properties": {
              "title": "Boxes", "region": "${AWS::Region}", "stat": "Maximum", "metrics": [
                ["Testbed", "Boxes", "Stack", "${AWS::StackName}"],
                ["Testbed", "HealthyBoxes", "Stack", "${AWS::StackName}"]]}},
            {"type": "metric", "width": 12, "properties": {
              "title": "Fullest disk", "region": "${AWS::Region}", "stat": "Maximum", "metrics": [
                ["Testbed", "DiskPercent", "Stack", "${AWS::StackName}"]]}}
          ]}

  # ---- The stack's own network: public subnets, so that no NAT gateway is paid for.

  Vpc:
    Type: AWS::EC2::VPC
    Condition: OwnVpc
    Properties:
      CidrBlock: 10.74.0.0/16
      Tags: [{ Key: Name, Value: { Ref: AWS::StackName } }]

  Gateway:
    Type: AWS::EC2::InternetGateway
    Condition: OwnVpc

  GatewayAttachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Condition: OwnVpc
    Properties: { VpcId: { Ref: Vpc }, InternetGatewayId: { Ref: Gateway } }

  Routes:
    Type: AWS::EC2::RouteTable
    Condition: OwnVpc
    Properties: { VpcId: { Ref: Vpc } }

  DefaultRoute:
    Type: AWS::EC2::Route
    Condition: OwnVpc
    DependsOn: GatewayAttachment
    Properties: { RouteTableId: { Ref: Routes }, DestinationCidrBlock: 0.0.0.0/0, GatewayId: { Ref: Gateway } }

  SubnetA:
    Type: AWS::EC2::Subnet
    Condition: OwnVpc
    Properties:
      VpcId: { Ref: Vpc }
      CidrBlock: 10.74.0.0/20
      AvailabilityZone: { Fn::Select: [0, Fn::GetAZs: ""] }
      MapPublicIpOnLaunch: true

  SubnetRoutesA:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: OwnVpc
    Properties: { SubnetId: { Ref: SubnetA }, RouteTableId: { Ref: Routes } }

  SubnetB:
    Type: AWS::EC2::Subnet
    Condition: OwnVpc
    Properties:
      VpcId: { Ref: Vpc }
      CidrBlock: 10.74.16.0/20
      AvailabilityZone: { Fn::Select: [1, Fn::GetAZs: ""] }
      MapPublicIpOnLaunch: true

  SubnetRoutesB:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: OwnVpc
    Properties: { SubnetId: { Ref: SubnetB }, RouteTableId: { Ref: Routes } }

  SubnetC:
    Type: AWS::EC2::Subnet
    Condition: OwnVpc
    Properties:
      VpcId: { Ref: Vpc }
      CidrBlock: 10.74.32.0/20
      AvailabilityZone: { Fn::Select: [2, Fn::GetAZs: ""] }
      MapPublicIpOnLaunch: true

  SubnetRoutesC:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: OwnVpc
    Properties: { SubnetId: { Ref: SubnetC }, RouteTableId: { Ref: Routes } }

Outputs:
  Endpoint:
    Description: The `endpoint` of testbed.toml
    Value: { Fn::Sub: "https://${Api}.execute-api.${AWS::Region}.${AWS::URLSuffix}" }
  CallerPolicy:
    Description: Attach it to whoever runs jobs
    Value: { Ref: CallerPolicy }
  OperatorPolicy:
    Description: Attach it to whoever may use `testbed ssh`
    Value: { Ref: OperatorPolicy }
  BoxRole:
    Description: The principal that Infisical's AWS login must allow
    Value: { Fn::GetAtt: [BoxRole, Arn] }
  Bucket:
    Description: Holds the logs and results of jobs
    Value: { Ref: Bucket }
  AlarmTopic:
    Description: Subscribe to it for the alarms
    Value: { Ref: Alarms }
  FallbackRole:
    Condition: HasFallback
    Description: The repository variable TESTBED_ROLE
    Value: { Fn::GetAtt: [GitHubRole, Arn] }
  FallbackFunction:
    Condition: HasFallback
    Description: The repository variable TESTBED_FUNCTION
    Value: { Ref: WorkflowAlias }
