//! Serves this machine's devices to a `DataParallel` on another.
//!
//! Install it as `burn-data-parallel-worker`, or in a checkout of the library run
//! `cargo run --release --features remote --example worker`.
//!
//! WebSocket is not encrypted: weights, data and the token cross the network in the clear.

mod clients;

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

const TOKEN: &str = "BURN_REMOTE_TOKEN";

/// What a trainer puts after its token to knock, before it opens its first session.
const KNOCK: &[u8] = b"\0knock";

/// Serves this machine's devices. Clients must send the token in BURN_REMOTE_TOKEN, if it is set.
///
/// It logs connections and faults to standard error, as far as RUST_LOG says, and ends on SIGTERM.
#[derive(Parser)]
#[command(version)]
pub(crate) struct Args {
    /// The address to listen on. Any but loopback needs a token; port 0 picks a free one
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,

    /// The devices to serve, such as cuda:0,cuda:1 [default: every GPU, or the CPU as one device]
    #[arg(long)]
    devices: Option<String>,
}

/// Whoever can connect can run any computation here, so only loopback may go without a token.
fn authorizer(
    address: SocketAddr,
    token: Option<String>,
) -> Result<Option<TokenAuthorizer>, String> {
    match token {
        Some(token) => TokenAuthorizer::new(token)
            .map(Some)
            .map_err(|_| format!("{TOKEN} is empty; give it a long random value, or unset it")),
        None if address.ip().is_loopback() => Ok(None),
        None => Err(format!(
            "{address} can be reached from other machines; set {TOKEN} here and on the client"
        )),
    }
}

fn is_knock(credential: &Credential) -> bool {
    credential.as_bytes().ends_with(KNOCK)
}

/// A client opens further sessions for transfers, with a zero byte and a number after its token.
fn admit(token: Option<&TokenAuthorizer>, request: AuthorizationRequest<'_>) -> Result<(), String> {
    let mut parts = request.credential.as_bytes().splitn(2, |byte| *byte == 0);
    let credential = &Credential::from(parts.next().unwrap_or_default());
    let AuthorizationRequest {
        client,
        device_index,
        ..
    } = request;
    token.map_or(Ok(()), |token| {
        token.authorize(AuthorizationRequest {
            credential,
            ..request
        })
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
    token: Option<TokenAuthorizer>,
    port: u16,
    renew: UnboundedSender<SyncSender<()>>,
) -> impl PeerAuthorizer {
    let clients = Clients::default();
    move |request: AuthorizationRequest<'_>| {
        let (client, is_knock) = (request.client, is_knock(request.credential));
        admit(token.as_ref(), request)?;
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
    token: Option<TokenAuthorizer>,
    listener: TcpListener,
) -> Result<(), Box<dyn Error>> {
    let port = listener.local_addr()?.port();
    loop {
        let (renew, mut renewals) = unbounded_channel();
        let server =
            RemoteServer::new(devices.clone()).with_authorizer(gate(token.clone(), port, renew));
        tokio::select! {
            served = server.serve_async(WebSocketTransport::from_listener(listener.try_clone()?)) => return Ok(served?),
            _message = renewals.recv() => {}
        }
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
    let authorizer = authorizer(args.listen, std::env::var(TOKEN).ok())?;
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

    tokio::runtime::Runtime::new()?.block_on(async {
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
fn only_loopback_goes_without_a_token() {
    let check = |address: &str, token: Option<&str>| {
        let authorizer = authorizer(address.parse().unwrap(), token.map(str::to_owned));
        authorizer.map(|authorizer| authorizer.is_some())
    };
    assert!(Args::parse_from(["worker"]).listen.ip().is_loopback());
    assert_eq!(check("127.0.0.1:1", None), Ok(false));
    assert_eq!(check("[::1]:1", Some("secret")), Ok(true));
    assert_eq!(check("0.0.0.0:1", Some("secret")), Ok(true));
    assert!(check("0.0.0.0:1", None).unwrap_err().contains(TOKEN));
    assert!(check("[::]:1", Some("")).unwrap_err().contains("empty"));
}

#[test]
fn a_session_for_transfers_needs_the_token_too() {
    let token = TokenAuthorizer::new("secret").unwrap();
    let is_let_in = |credential: &str| {
        let request = AuthorizationRequest {
            client: ClientId::WebSocket(([127, 0, 0, 1], 1).into()),
            device_index: 0,
            credential: &credential.into(),
        };
        admit(Some(&token), request).is_ok()
    };
    assert!(is_let_in("secret") && is_let_in("secret\x007"));
    assert!(
        !["", "\x007", "secre\0t", "secret7", "\0secret"]
            .into_iter()
            .any(is_let_in)
    );
}
