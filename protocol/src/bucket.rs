//! Where a job's log and results outlast its box: S3, or a folder in local mode.
//!
//! A log is the job's [`Output`] frames as the [channel](crate::channel) encodes them, and results
//! are packed as the snapshot crate does. The name of each object carries its format's version.

use std::sync::Arc;

use anyhow::{Context, bail};
use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use object_store::buffered::BufWriter;
use object_store::{ClientConfigKey, CredentialProvider, ObjectStore, ObjectStoreExt, path::Path};
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio_util::codec::{Encoder, FramedRead};
use tokio_util::io::StreamReader;

use crate::aws::Identity;
use crate::channel::{Codec, ToCaller};
use crate::{JobId, Output};

/// S3's smallest part: an upload holds two of these at a time.
const PART_BYTES: usize = 5 << 20;

#[derive(Clone, Debug)]
pub struct Bucket(Arc<dyn ObjectStore>);

impl Bucket {
    /// Opens `s3://NAME/REGION` or `file:///FOLDER`, as the API names it.
    pub fn open(location: &str, identity: Arc<Identity>) -> anyhow::Result<Self> {
        if let Some(folder) = location.strip_prefix("file://") {
            let store = object_store::local::LocalFileSystem::new_with_prefix(folder)?;
            return Ok(Self(Arc::new(store)));
        }
        let Some((name, region)) = location.strip_prefix("s3://").and_then(|s3| s3.split_once('/'))
        else {
            bail!("{location:?} names no bucket");
        };
        crate::tls::install_provider();
        let store = AmazonS3Builder::from_env()
            .with_bucket_name(name)
            .with_region(region)
            // By default a whole request has 30 s, which is too little for results on a slow link.
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "1h")
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), "30s")
            .with_credentials(Arc::new(Chain(identity)))
            .build()?;
        Ok(Self(Arc::new(store)))
    }

    pub async fn put_log(
        &self,
        job: &JobId,
        output: impl Stream<Item = std::io::Result<Output>>,
    ) -> anyhow::Result<()> {
        let mut codec = Codec::<ToCaller>::default();
        let frames = output.map(|piece| {
            let mut frame = BytesMut::new();
            codec.encode(ToCaller::Output(piece?), &mut frame).map(|()| frame)
        });
        self.put(log(job), StreamReader::new(frames)).await.context("cannot store the log")
    }

    pub async fn put_results(&self, job: &JobId, packed: impl AsyncRead) -> anyhow::Result<()> {
        self.put(results(job), packed).await.context("cannot store the results")
    }

    /// `None` if the box has not stored it, or it has expired.
    pub async fn log(
        &self,
        job: &JobId,
    ) -> anyhow::Result<Option<BoxStream<'static, anyhow::Result<Output>>>> {
        let Some(stored) = self.get(log(job)).await? else {
            return Ok(None);
        };
        let frames = FramedRead::new(StreamReader::new(stored), Codec::default());
        let output = frames.map(|frame| match frame.context("cannot read the stored log")? {
            ToCaller::Output(output) => Ok(output),
            _ => bail!("the stored log is damaged"),
        });
        Ok(Some(output.boxed()))
    }

    /// `None` if the box has not stored them, or they have expired.
    pub async fn results(&self, job: &JobId) -> anyhow::Result<Option<Stored>> {
        self.get(results(job)).await
    }

    async fn put(&self, path: Path, content: impl AsyncRead) -> std::io::Result<()> {
        let writer = BufWriter::with_capacity(self.0.clone(), path, PART_BYTES);
        let mut writer = writer.with_max_concurrency(1);
        tokio::io::copy(&mut std::pin::pin!(content), &mut writer).await?;
        writer.shutdown().await
    }

    async fn get(&self, path: Path) -> anyhow::Result<Option<Stored>> {
        match self.0.get(&path).await {
            Ok(found) => Ok(Some(found.into_stream().map_err(Into::into).boxed())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error).context("cannot read the bucket"),
        }
    }
}

pub type Stored = BoxStream<'static, std::io::Result<Bytes>>;

fn log(job: &JobId) -> Path {
    format!("jobs/{job}/log.v1").into()
}

fn results(job: &JobId) -> Path {
    format!("jobs/{job}/results.v1").into()
}

/// Gives the store the standard chain, which knows SSO where its own does not.
#[derive(Debug)]
struct Chain(Arc<Identity>);

#[async_trait::async_trait]
impl CredentialProvider for Chain {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let found = self.0.credentials().await;
        let found = found
            .map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })?;
        Ok(Arc::new(AwsCredential {
            key_id: found.access_key_id().to_owned(),
            secret_key: found.secret_access_key().to_owned(),
            token: found.session_token().map(str::to_owned),
        }))
    }
}
