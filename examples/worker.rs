//! Serves this machine's devices to a `DataParallel` on another.
//!
//! `cargo run --release --features remote --example worker`
//!
//! WebSocket is not encrypted: weights, data and the token cross the network in the clear.

use std::error::Error;
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;

use burn::server::{RemoteServer, TokenAuthorizer, WebSocketTransport};
use burn_data_parallel::{available_devices, parse_devices};
use clap::Parser;

const TOKEN: &str = "BURN_REMOTE_TOKEN";

/// Serves this machine's devices. Clients must send the token in BURN_REMOTE_TOKEN, if it is set.
#[derive(Parser)]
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

    let mut server = RemoteServer::new(devices);
    if let Some(authorizer) = authorizer {
        server = server.with_authorizer(authorizer);
    }
    Ok(server.serve(WebSocketTransport::from_listener(listener))?)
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
