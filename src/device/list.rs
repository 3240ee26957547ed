//! Parsing a list of devices from text, such as `cuda:0,cuda:1`.

use burn::tensor::Device;
#[cfg(feature = "wgpu")]
use burn::tensor::DeviceKind;

use crate::compat::{Address, host, refuse_opengl};
use crate::device::{GPU_BACKENDS, available_devices, collect, cores, torch_cpu};
use crate::error::{Error, MAX_REPLICAS};

/// Reads a comma-separated list of devices, such as the value of a `--devices` flag.
///
/// | Entry | Devices | Feature |
/// |---|---|---|
/// | `auto` | those of [`available_devices`] | |
/// | `cpu`, `cpu:4` | one CPU replica per core, or four | `flex` |
/// | `cuda`, `cuda:1` | every CUDA card, or the second | `cuda` |
/// | `rocm`, `rocm:1` | every AMD card, or the second | `rocm` |
/// | `wgpu`, `wgpu:1` | every GPU, or the second | `wgpu` |
/// | `wgpu:cpu`, `wgpu:default` | the software renderer; the adapter that wgpu prefers | `wgpu` |
/// | `metal`, `vulkan`, with the same endings | as for `wgpu`, through that API alone | `metal`, `vulkan` |
/// | `tch-cpu`, `tch-cpu:4` | LibTorch on the CPU, counted as `cpu` is | `tch` |
/// | `tch-gpu`, `tch-gpu:1` | LibTorch on every card, or the second | `tch` |
/// | `ws://host:port`, `ws://host:port/1` | every device of that worker, or the second | `remote` |
///
/// A worker is sent the token in the environment variable `BURN_REMOTE_TOKEN`. If that is not set, one on
/// loopback is sent the token that the user's own workers keep in `~/.burn-data-parallel-token`. Its
/// devices are the same every time, until it has been restarted; then they are new ones that work.
///
/// ```
/// assert_eq!(burn_data_parallel::parse_devices("cpu:3")?.len(), 3);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// # Errors
///
/// If an entry is malformed, needs a feature that is off, or names a device that is missing, one
/// that only OpenGL can reach, or a worker that refuses. No entry is ever skipped.
///
/// # Panics
///
/// For `auto`, where [`available_devices`] does.
pub fn parse_devices(list: &str) -> Result<Vec<Device>, Error> {
    let mut devices = Vec::new();
    for entry in list.split(',').map(str::trim).filter(|e| !e.is_empty()) {
        devices.extend(parse_entry(entry).map_err(|reason| {
            // The error shows only a URL's scheme, host and port, because the rest may hold a token.
            let shown = match entry.split_once("://") {
                Some((scheme, _)) => format!("{scheme}://{}", Address::split(entry).0.authority),
                None => entry.to_owned(),
            };
            Error::config(format!("cannot use device `{shown}`: {reason}"))
        })?);
    }
    collect(devices)
}

fn parse_entry(entry: &str) -> Result<Vec<Device>, String> {
    let (kind, argument) = match entry.split_once(':') {
        Some((kind, argument)) => (kind, Some(argument)),
        None => (entry, None),
    };
    match (kind.to_ascii_lowercase().as_str(), argument) {
        ("auto", None) => Ok(available_devices()),
        ("cpu", count) => repeat(host().ok_or_else(|| needs("flex"))?, count),
        ("tch-cpu", count) => repeat(torch_cpu().ok_or_else(|| needs("tch"))?, count),
        #[cfg(feature = "wgpu")]
        ("wgpu", Some(which @ ("cpu" | "default"))) => adapter(Device::wgpu, which),
        #[cfg(feature = "metal")]
        ("metal", Some(which @ ("cpu" | "default"))) => adapter(Device::metal, which),
        #[cfg(feature = "vulkan")]
        ("vulkan", Some(which @ ("cpu" | "default"))) => adapter(Device::vulkan, which),
        #[cfg(feature = "remote")]
        ("ws", Some(_)) => of_worker(entry),
        ("ws", _) if !cfg!(feature = "remote") => Err(needs("remote")),
        (name, index) => {
            let backend = GPU_BACKENDS.iter().find(|backend| backend.name == name);
            let backend = backend.ok_or(
                "write auto, cpu:COUNT, cuda:INDEX, rocm:INDEX, metal:INDEX, vulkan:INDEX, \
                 wgpu:INDEX, tch-cpu:COUNT, tch-gpu:INDEX or ws://HOST:PORT",
            )?;
            let cards = backend.cards.ok_or_else(|| needs(backend.feature))?;
            pick(cards(), index)
        }
    }
}

#[cfg(feature = "remote")]
fn of_worker(url: &str) -> Result<Vec<Device>, String> {
    let (address, path) = Address::split(url);
    let path = path.trim_end_matches('/');
    let index: Option<usize> = path.strip_prefix('/').and_then(|index| index.parse().ok());
    if index.is_none() && !path.is_empty() {
        return Err(
            "only the number of a device may follow the port, as in ws://HOST:PORT/1".to_owned(),
        );
    }
    let all = crate::device::remote::Worker::connect(&address)?;
    match index {
        None => Ok(all),
        Some(index) if index < all.len() => Ok(vec![all[index].clone()]),
        Some(_) => Err(format!("its devices are numbered 0 to {}", all.len() - 1)),
    }
}

fn needs(feature: &str) -> String {
    format!("build with the `{feature}` feature of burn-data-parallel")
}

fn repeat(device: Device, count: Option<&str>) -> Result<Vec<Device>, String> {
    match count.map_or(Ok(cores().min(MAX_REPLICAS)), str::parse) {
        Ok(count @ 1..=MAX_REPLICAS) => Ok(vec![device; count]),
        _ => Err(format!(
            "the number after the colon counts replicas, from 1 to {MAX_REPLICAS}"
        )),
    }
}

fn pick(cards: Vec<Device>, index: Option<&str>) -> Result<Vec<Device>, String> {
    if cards.is_empty() {
        return Err("this back end finds no GPU; check the driver".to_owned());
    }
    cards.iter().try_for_each(refuse_opengl)?;
    let Some(index) = index else { return Ok(cards) };
    let card = index.parse().ok().and_then(|index: usize| cards.get(index));
    card.map(|card| vec![card.clone()])
        .ok_or_else(|| format!("the cards are numbered 0 to {}", cards.len() - 1))
}

#[cfg(feature = "wgpu")]
fn adapter(open: fn(DeviceKind) -> Device, which: &str) -> Result<Vec<Device>, String> {
    let device = open(match which {
        "cpu" => DeviceKind::Cpu,
        _ => DeviceKind::DefaultDevice,
    });
    refuse_opengl(&device)?;
    // wgpu looks for the adapter on first use and panics if there is none, so that use is made here.
    crate::util::panics::catch(|| device.identity()).map_err(|panic| {
        format!("wgpu finds no such adapter; install a Vulkan, Metal or DX12 driver ({panic})")
    })?;
    Ok(vec![device])
}
