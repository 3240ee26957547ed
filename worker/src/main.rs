//! Serves this machine's devices to a `DataParallel` on another.
//!
//! Install it as `burn-data-parallel-worker`, or in a checkout of the library run
//! `cargo run --release --features remote --example worker`.
//!
//! WebSocket is not encrypted: weights, data and the token cross the network in the clear.

mod clients;
mod token;

use std::error::Error;
use std::io::IsTerminal;
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;
use std::sync::mpsc::{SyncSender, sync_channel};

use burn::server::{
    AuthorizationRequest, ClientId, Credential, PeerAuthorizer, RemoteServer, TokenAuthorizer,
    WebSocketTransport,
};
use burn::tensor::Device;
use burn_data_parallel::{available_devices, parse_devices};
use clap::Parser;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tracing_subscriber::EnvFilter;

use self::clients::Clients;

/// What a trainer puts after its token to knock, before it opens its first session.
const KNOCK: &[u8] = b"\0knock";

/// Serves this machine's devices. Clients must send the token in BURN_REMOTE_TOKEN. If that is not set, it listens on
/// loopback alone, for programs of the same user, who share a token in ~/.burn-data-parallel-token.
///
/// It logs connections and faults to standard error, as far as RUST_LOG says, and ends on SIGTERM.
#[derive(Parser)]
#[command(version)]
pub(crate) struct Args {
    /// The address to listen on. Any but loopback needs BURN_REMOTE_TOKEN; port 0 picks a free one
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,

    /// The devices to serve, such as cuda:0,cuda:1 [default: every GPU, or the CPU as one device]
    #[arg(long)]
    devices: Option<String>,
}

fn is_knock(credential: &Credential) -> bool {
    credential.as_bytes().ends_with(KNOCK)
}

/// A client opens further sessions for transfers, with a zero byte and a number after its token.
fn admit(token: &TokenAuthorizer, request: AuthorizationRequest<'_>) -> Result<(), String> {
    let mut parts = request.credential.as_bytes().splitn(2, |byte| *byte == 0);
    let credential = &Credential::from(parts.next().unwrap_or_default());
    let AuthorizationRequest {
        client,
        device_index,
        ..
    } = request;
    token.authorize(AuthorizationRequest {
        credential,
        ..request
    })?;
    let purpose = parts.next().map_or("", |_| ", for transfers");
    if !is_knock(request.credential) {
        tracing::info!(target: "worker", "{client} has connected to device {device_index}{purpose}");
    }
    Ok(())
}

/// The authorizer of one server. It asks for the next server through `renew`, and holds the knock
/// until `serve` has taken that message and dropped it.
fn gate(
    token: TokenAuthorizer,
    port: u16,
    renew: UnboundedSender<SyncSender<()>>,
) -> impl PeerAuthorizer {
    let clients = Clients::default();
    move |request: AuthorizationRequest<'_>| {
        let (client, is_knock) = (request.client, is_knock(request.credential));
        admit(&token, request)?;
        if is_knock && clients.have_all_left(port) {
            let (message, dropped) = sync_channel(0);
            drop(renew.send(message));
            let _ = tokio::task::block_in_place(|| dropped.recv());
        } else if let (false, ClientId::WebSocket(address)) = (is_knock, client) {
            clients.add(address.port());
        }
        Ok(())
    }
}

/// Runs one server after another on `listener`; `clients` says why.
async fn serve(
    devices: Vec<Device>,
    token: TokenAuthorizer,
    listener: TcpListener,
) -> Result<(), Box<dyn Error>> {
    let port = listener.local_addr()?.port();
    loop {
        let (renew, mut renewals) = unbounded_channel();
        let server =
            RemoteServer::new(devices.clone()).with_authorizer(gate(token.clone(), port, renew));
        let transport = WebSocketTransport::from_listener(listener.try_clone()?);
        let runtime = Detached(Some(tokio::runtime::Runtime::new()?));
        let served = runtime
            .0
            .as_ref()
            .expect("it is new")
            .spawn(async move { server.serve_async(transport).await });
        tokio::select! {
            served = served => return Ok(served??),
            _message = renewals.recv() => drop(runtime),
        }
    }
}

/// The runtime of one server. burn never ends the tasks that hold its channels to other workers, so they go with this.
struct Detached(Option<tokio::runtime::Runtime>);

impl Drop for Detached {
    fn drop(&mut self) {
        self.0
            .take()
            .into_iter()
            .for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

async fn stop_signal() -> std::io::Result<()> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            interrupted = tokio::signal::ctrl_c() => interrupted,
        }
    }
    #[cfg(not(unix))]
    tokio::signal::ctrl_c().await
}

pub(crate) fn run(args: &Args) -> Result<(), Box<dyn Error>> {
    let authorizer = token::authorizer(
        args.listen,
        std::env::var(token::VARIABLE).ok(),
        std::env::home_dir().as_deref(),
    )?;
    let devices = match &args.devices {
        Some(list) => parse_devices(list)?,
        None => {
            // A server does not divide the cores, so the CPU is one device that uses them all.
            let mut devices = available_devices();
            devices.dedup();
            devices
        }
    };
    let listener = TcpListener::bind(args.listen)
        .map_err(|error| format!("cannot listen on {}: {error}", args.listen))?;
    println!("serving {devices:?} at ws://{}", listener.local_addr()?);

    // burn's own choice would log every transfer.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,worker=info".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr);
    let _ = log.with_ansi(std::io::stderr().is_terminal()).try_init();

    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            tokio::select! {
            served = serve(devices, authorizer, listener) => served,
            stopped = stop_signal() => Ok(stopped?),
            }
        })?;
    tracing::info!(target: "worker", "stopped");
    Ok(())
}

fn main() -> ExitCode {
    let outcome = run(&Args::parse()).inspect_err(|error| eprintln!("error: {error}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[test]
fn a_session_for_transfers_needs_the_token_too() {
    assert!(Args::parse_from(["worker"]).listen.ip().is_loopback());
    let token = TokenAuthorizer::new("secret").unwrap();
    let is_let_in = |credential: &str| {
        let request = AuthorizationRequest {
            client: ClientId::WebSocket(([127, 0, 0, 1], 1).into()),
            device_index: 0,
            credential: &credential.into(),
        };
        admit(&token, request).is_ok()
    };
    assert!(is_let_in("secret") && is_let_in("secret\x007"));
    assert!(
        !["", "\x007", "secre\0t", "secret7", "\0secret"]
            .into_iter()
            .any(is_let_in)
    );
}
