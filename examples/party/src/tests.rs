//! Tests against a stand-in for the server. `federate.py` uses the real one.

use std::future::{Ready, ready};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use prost::Message;
use tokio::runtime::Builder;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::{Grpc, UnaryService};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

use super::*;
use crate::messages::*;

/// What the stand-in makes of an upload. With `None` there is never a result.
type Aggregate = fn(Parameters) -> Option<Parameters>;

#[derive(Clone)]
struct StandIn {
    aggregate: Aggregate,
    notice: Arc<Mutex<BaseResponse>>,
}

impl UnaryService<BaseRequest> for StandIn {
    type Response = BaseResponse;
    type Future = Ready<Result<Response<BaseResponse>, Status>>;

    fn call(&mut self, request: Request<BaseRequest>) -> Self::Future {
        let (request, mut answer) = (request.into_inner(), BaseResponse::default());
        let notice = &mut *self.notice.lock().unwrap();
        match &*request.kind {
            REGISTER => {
                answer.data = RegistrationResponse {
                    strategy: "FedAvg".into(),
                }
                .encode_to_vec()
            }
            READY => notice.kind = TRAIN.into(),
            UPLOAD => {
                let upload = UploadParam::decode(&*request.data).unwrap();
                if let Some(parameters) = (self.aggregate)(upload.parameters) {
                    (notice.kind, notice.data) = (
                        RESULT.into(),
                        AggregateResult { parameters }.encode_to_vec(),
                    );
                }
            }
            _ => answer = std::mem::take(notice),
        }
        ready(Ok(Response::new(answer)))
    }
}

impl Service<http::Request<Body>> for StandIn {
    type Response = http::Response<Body>;
    type Error = std::convert::Infallible;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let server = self.clone();
        Box::pin(async {
            Ok(Grpc::new(ProstCodec::default())
                .unary(server, request)
                .await)
        })
    }
}

/// A federation of this party and a stand-in, which runs until the function is called.
fn join(aggregate: Aggregate, timeout: Duration) -> (Federation, impl FnOnce()) {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let incoming = runtime
        .block_on(async { TcpIncoming::bind(([127, 0, 0, 1], 0).into()) })
        .unwrap();
    let address = incoming.local_addr().unwrap().to_string();
    let notice = Arc::default();
    let server = runtime
        .spawn(Server::builder().serve_with_incoming(StandIn { aggregate, notice }, incoming));
    let abort = server.abort_handle();
    let thread = std::thread::spawn(move || drop(runtime.block_on(server)));
    let kill = move || {
        abort.abort();
        thread.join().unwrap();
    };
    (
        Federation::join(&address, "burn", 1, timeout).unwrap(),
        kill,
    )
}

const PATIENT: Duration = Duration::from_secs(60);

fn model() -> Model {
    DataParallel::new(
        Mlp::new(&Device::flex().autodiff()),
        vec![Device::flex(); 2],
    )
    .unwrap()
}

/// Checks that a round fails with these `words`, whatever is shared, and changes nothing.
#[track_caller]
fn assert_fails(federation: &mut Federation, words: &str) {
    let (mut model, digits) = (model(), load_digits().0);
    let before = model.named_parameters().unwrap();
    for share in [Share::Weights, Share::Gradients] {
        let error = round(&mut model, &digits[..4], share, |ours| {
            federation.mean(&ours)
        })
        .unwrap_err();
        assert!(format!("{error:#}").contains(words), "{error:#}");
        assert_eq!(model.named_parameters().unwrap(), before);
    }
}

#[test]
fn a_party_alone_makes_the_bare_models_step() {
    let ((mut federation, kill), digits) = (join(Some, PATIENT), &load_digits().0[..5]);
    for (share, rate) in [
        (Share::Weights, LOCAL_RATE),
        (Share::Gradients, SHARED_RATE),
    ] {
        let mut model = model();
        let (bare, batch) = (Mlp::clone(&model), Batch::new(digits, &model.devices()[0]));
        let loss = burn::nn::loss::CrossEntropyLossConfig::new()
            .init(&batch.labels.device())
            .forward(bare.forward(batch.images), batch.labels);
        let grads = GradientsParams::from_grads(loss.backward(), &bare);
        let oracle = SgdConfig::new()
            .init()
            .step(rate, bare, grads)
            .named_parameters()
            .unwrap();
        round(&mut model, digits, share, |ours| federation.mean(&ours)).unwrap();
        for (name, data) in model.named_parameters().unwrap() {
            let mut pairs = data.iter::<f32>().zip(oracle[&*name].iter::<f32>());
            assert!(pairs.all(|(a, b)| (a - b).abs() < 1e-6), "{name}");
        }
    }
    kill();
}

#[test]
fn a_result_that_does_not_fit_changes_nothing() {
    fn with(mut all: Parameters, change: fn(&mut Parameters)) -> Option<Parameters> {
        change(&mut all);
        Some(all)
    }
    fn bias(all: &mut Parameters) -> &mut Parameter {
        all.get_mut("head.bias").unwrap()
    }
    let cases: [(Aggregate, _); 5] = [
        (
            |all| with(all, |all| drop(all.remove("head.bias"))),
            "lacks `head.bias`",
        ),
        (
            |all| {
                with(all, |all| {
                    drop(all.insert("extra".into(), Parameter::default()))
                })
            },
            "also has `extra`",
        ),
        (
            |all| with(all, |all| bias(all).shape = vec![5, 2]),
            "has shape [5, 2]",
        ),
        (
            |all| with(all, |all| bias(all).values.truncate(3)),
            "3 values",
        ),
        (|all| with(all, |all| bias(all).values[0] = f64::NAN), "NaN"),
    ];
    for (aggregate, words) in cases {
        let (mut federation, kill) = join(aggregate, PATIENT);
        assert_fails(&mut federation, words);
        kill();
    }
}

#[test]
fn a_server_that_gives_no_result_or_dies_changes_nothing() {
    let (mut federation, kill) = join(|_| None, Duration::from_secs(2));
    assert_fails(&mut federation, "did not send their tensors within 2s");
    kill();
    assert_fails(&mut federation, "cannot reach the server");
}

#[test]
fn a_server_that_is_silent_missing_or_misspelt_is_named() {
    let fail = |address: &str, words: &str| {
        let error = Federation::join(address, "burn", 1, Duration::from_secs(1))
            .err()
            .unwrap()
            .to_string();
        assert!(error.contains(address) && error.contains(words), "{error}");
    };
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    fail(&address, "did not answer within 1s");
    drop(silent);
    fail(&address, "cannot reach");
    fail("127.0.0.1", "is no address");
}
