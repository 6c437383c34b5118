//! The account and region of a stack, through the `aws` program, and the bucket it is deployed from.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::config::{Config, text};
use crate::process::{Run, command};

pub struct Account<'a> {
    pub config: &'a Config,
    pub id: String,
}

impl<'a> Account<'a> {
    pub fn sign_in(config: &'a Config) -> Result<Self> {
        let identity = aws(config, &["sts", "get-caller-identity"])
            .context("no AWS credentials; run `aws sso login`, or set AWS_PROFILE")?;
        Ok(Self { config, id: text(&identity["Account"]) })
    }

    /// What the program prints, or null if that is not JSON.
    pub fn aws(&self, args: &[&str]) -> Result<Value> {
        aws(self.config, args)
    }

    /// It is outside the stack, which is made from it, and it must stay: each weekly image build
    /// reads it.
    pub fn bucket(&self) -> String {
        format!("{}-deploy-{}-{}", self.config.name, self.id, self.config.region)
    }

    pub fn ensure_bucket(&self) -> Result<()> {
        if self.s3api(&["head-bucket"]).is_err() {
            self.aws(&["s3", "mb", &format!("s3://{}", self.bucket())])?;
        }
        Ok(())
    }

    /// A key names its content, so one that exists is not sent again.
    pub fn upload(&self, key: &str, file: &Path) -> Result<String> {
        if self.s3api(&["head-object", "--key", key]).is_err() {
            eprintln!("uploading {key}");
            let body = std::path::absolute(file)?;
            self.s3api(&["put-object", "--key", key, "--body", &body.to_string_lossy()])?;
        }
        Ok(format!("s3://{}/{key}", self.bucket()))
    }

    /// Bucket names are global: should a stranger hold ours, nothing is sent to it.
    fn s3api(&self, args: &[&str]) -> Result<Value> {
        let bucket = ["--bucket", &self.bucket(), "--expected-bucket-owner", &self.id];
        self.aws(&[&["s3api"], args, &bucket].concat())
    }
}

fn aws(config: &Config, args: &[&str]) -> Result<Value> {
    let printed =
        command("aws", &["--output=json", "--region", &config.region]).args(args).read()?;
    Ok(serde_json::from_str(&printed).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::deploy::config::NAME_BYTES;

    #[test]
    fn the_longest_name_still_gives_a_buckets_name() {
        let text = format!("name = '{}'\nregion = 'ap-southeast-1'", "a".repeat(NAME_BYTES));
        let account = Account { config: &toml::from_str(&text).unwrap(), id: "1".repeat(12) };
        assert_eq!(account.bucket().len(), 63);
    }
}
