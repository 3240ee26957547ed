//! A party's side of iFLearner's protocol, which is plain gRPC.
//!
//! The server never calls a party. In each round a party says that it is ready, polls until all are,
//! posts its tensors, and polls for their mean. The server has no timeout, so every wait here has one.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::TensorData;
use burn_data_parallel::NamedTensors;
use prost::Message;
use tokio::runtime::{Builder, Runtime};
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

use crate::messages::*;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The largest message that iFLearner's server accepts.
const MESSAGE_BYTES: usize = 1 << 30;

pub(crate) struct Federation {
    grpc: Grpc<Channel>,
    runtime: Runtime,
    address: String,
    name: String,
    timeout: Duration,
    round: i32,
}

impl Federation {
    /// Registers with the server at `address`, as a party that has so many `samples`.
    pub(crate) fn join(
        address: &str,
        name: &str,
        samples: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let endpoint = Endpoint::from_shared(format!("http://{address}")).ok();
        let has_port = |endpoint: &Endpoint| endpoint.uri().port().is_some();
        let endpoint = (endpoint.filter(has_port))
            .with_context(|| format!("`{address}` is no address; write it as 127.0.0.1:50001"))?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let channel = runtime.block_on(async { endpoint.connect_lazy() });
        let mut federation = Self {
            grpc: Grpc::new(channel).max_decoding_message_size(MESSAGE_BYTES),
            runtime,
            address: address.to_owned(),
            name: name.to_owned(),
            timeout,
            round: 0,
        };
        let sample_num = samples.try_into()?;
        let answer = federation.call("/Base/send", REGISTER, RegistrationInfo { sample_num })?;
        let strategy = RegistrationResponse::decode(&*answer.data)?.strategy;
        ensure!(
            strategy == "FedAvg",
            "the server uses the strategy `{strategy}`; start it with `--strategy FedAvg`"
        );
        Ok(federation)
    }

    /// One round: the mean of every party's `ours`, which has the same names and shapes.
    pub(crate) fn mean(&mut self, ours: &NamedTensors) -> Result<NamedTensors> {
        self.call("/Base/send", READY, ())?;
        self.poll(TRAIN, "be ready")?;
        self.round += 1;
        let upload = UploadParam {
            epoch: self.round,
            parameters: ours
                .iter()
                .map(|(name, data)| (name.clone(), encode(data)))
                .collect(),
        };
        self.call("/Base/post", UPLOAD, upload)?;
        let result = AggregateResult::decode(&*self.poll(RESULT, "send their tensors")?)?;
        decode(result.parameters, ours)
            .context("the mean does not fit this party's model; give every party the same one")
    }

    /// Ends this party's part. iFLearner's own parties first wait for one more round to begin.
    pub(crate) fn leave(mut self) -> Result<()> {
        self.call("/Base/send", READY, ())?;
        self.call("/Base/send", COMPLETE, ()).map(drop)
    }

    /// Waits for a notice of this `kind`, which comes once the other parties do `what`.
    fn poll(&mut self, kind: &str, what: &str) -> Result<Vec<u8>> {
        let start = Instant::now();
        loop {
            let notice = self.call("/Base/callback", "", ())?;
            if notice.kind == kind {
                return Ok(notice.data);
            }
            ensure!(
                start.elapsed() < self.timeout,
                "the other parties did not {what} within {:?}; see that they all run, or raise --timeout",
                self.timeout
            );
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn call(
        &mut self,
        method: &'static str,
        kind: &str,
        data: impl Message,
    ) -> Result<BaseResponse> {
        let Self {
            grpc,
            address,
            timeout,
            ..
        } = self;
        let request = tonic::Request::new(BaseRequest {
            party_name: self.name.clone(),
            kind: kind.to_owned(),
            data: data.encode_to_vec(),
        });
        let exchange = async {
            grpc.ready().await?;
            let path = PathAndQuery::from_static(method);
            anyhow::Ok(grpc.unary(request, path, ProstCodec::default()).await?)
        };
        let answer: BaseResponse = (self.runtime)
            .block_on(async { tokio::time::timeout(*timeout, exchange).await })
            .map_err(|_| {
                anyhow!("the server at {address} did not answer within {timeout:?}; restart it, or raise --timeout")
            })?
            .map_err(|error| {
                let cause = error.root_cause();
                anyhow!("cannot reach the server at {address} ({cause}); start it, or correct --server")
            })?
            .into_inner();
        ensure!(
            answer.code == 0,
            "the server at {address} refused `{kind}`: {}; see its log, and that it expects this party",
            answer.message
        );
        Ok(answer)
    }
}

fn encode(data: &TensorData) -> Parameter {
    Parameter {
        values: data.iter().collect(),
        shape: data.shape().iter().map(|&size| size as i32).collect(),
    }
}

/// Decodes the server's tensors `theirs`, which must have the names and shapes of `ours`.
fn decode(mut theirs: Parameters, ours: &NamedTensors) -> Result<NamedTensors> {
    let decode = |(name, data): (&String, &TensorData)| {
        let Parameter { values, shape } = theirs
            .remove(name)
            .with_context(|| format!("it lacks `{name}`"))?;
        let expected = data.shape().as_slice();
        ensure!(
            shape
                .iter()
                .map(|&size| size as usize)
                .eq(expected.iter().copied())
                && values.len() == data.num_elements(),
            "`{name}` has shape {shape:?} and {} values, not shape {expected:?}",
            values.len()
        );
        Ok((name.clone(), TensorData::new(values, data.shape().clone())))
    };
    let mean = ours.iter().map(decode).collect::<Result<_>>()?;
    match theirs.keys().next() {
        Some(name) => Err(anyhow!("it also has `{name}`")),
        None => Ok(mean),
    }
}
