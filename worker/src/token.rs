//! The token that clients must send. Whoever can connect can run any computation here, and on loopback that would be
//! every user of the machine and every page in a browser.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::path::Path;

use burn::server::TokenAuthorizer;

pub(crate) const VARIABLE: &str = "BURN_REMOTE_TOKEN";

/// The name of the token's file. It is in the user's home folder, where the library looks for it too.
const FILE: &str = ".burn-data-parallel-token";

pub(crate) fn authorizer(
    address: SocketAddr,
    given: Option<String>,
    home: Option<&Path>,
) -> Result<TokenAuthorizer, String> {
    let token = match (given, home) {
        (Some(token), _) => token,
        _ if !address.ip().is_loopback() => {
            return Err(format!("{address} can be reached from other machines; set {VARIABLE} here and on the client"));
        }
        (None, None) => return Err(format!("there is no home folder to keep a token in; set {VARIABLE} here and on the client")),
        (None, Some(home)) => of_user(home).map_err(|error| {
            format!("cannot keep a token in {}: {error}; remove that file, or set {VARIABLE} here and on the client", home.join(FILE).display())
        })?,
    };
    TokenAuthorizer::new(token).map_err(|_| {
        format!("the token is empty; give {VARIABLE} a long random value, or remove ~/{FILE}")
    })
}

/// Reads the token in the user's file, and makes that file if there is none.
fn of_user(home: &Path) -> io::Result<String> {
    let path = home.join(FILE);
    if !path.exists() {
        // A temporary file is private, and gets its name only once it is whole.
        let mut file = tempfile::NamedTempFile::new_in(home)?;
        writeln!(
            file,
            "{:032x}{:032x}",
            rand::random::<u128>(),
            rand::random::<u128>()
        )?;
        match file.persist_noclobber(&path) {
            Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => {
                return Err(failed.error);
            }
            _ => {}
        }
    }
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&path.metadata()?) & 0o077 != 0 {
        return Err(io::Error::other("other users can read it"));
    }
    Ok(std::fs::read_to_string(path)?.trim().to_owned())
}

#[test]
fn there_is_always_a_token_and_only_loopback_takes_the_users_own() {
    let home = tempfile::tempdir().unwrap();
    let check = |address: &str, token: Option<&str>| {
        authorizer(
            address.parse().unwrap(),
            token.map(str::to_owned),
            Some(home.path()),
        )
        .map(drop)
    };
    assert_eq!(check("0.0.0.0:1", Some("secret")), Ok(()));
    assert!(check("0.0.0.0:1", None).unwrap_err().contains(VARIABLE));
    assert!(check("[::]:1", Some("")).unwrap_err().contains("empty"));
    assert!(!home.path().join(FILE).exists());
    assert_eq!(check("127.0.0.1:1", None), Ok(()));
    let first = std::fs::read_to_string(home.path().join(FILE)).unwrap();
    assert_eq!(
        (first.trim().len(), of_user(home.path()).unwrap()),
        (64, first.trim().to_owned())
    );
    #[cfg(unix)]
    {
        let open = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        std::fs::set_permissions(home.path().join(FILE), open).unwrap();
        assert!(check("[::1]:1", None).unwrap_err().contains("other users"));
    }
}
