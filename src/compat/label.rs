//! Printing a device in the syntax of `parse_devices`, such as `cuda:1`.

use burn::tensor::Device;

use super::device_kind::printed_name;
use super::remote_address::Address;

/// Prints a device for errors and reports, such as `cuda:1`. A device that `parse_devices` cannot name keeps burn's
/// text.
#[derive(derive_more::Debug, derive_more::Display)]
#[display("{}", label(_0))]
#[debug("{}", label(_0))]
pub(crate) struct Label<'a>(pub(crate) &'a Device);

fn label(device: &Device) -> String {
    let printed = printed_name(device);
    entry(&printed).unwrap_or(printed)
}

/// Translates burn's printed name of a device into the syntax of `parse_devices`, if that can name the device.
fn entry(printed: &str) -> Option<String> {
    if let Some((worker, index)) = Address::in_printed(printed) {
        let which = (index > 0).then(|| format!(" (device {index})"));
        return Some(format!("{worker}{}", which.unwrap_or_default()));
    }
    let words: Vec<_> = (printed.split(|c: char| !c.is_alphanumeric()))
        .filter(|word| !word.is_empty())
        .collect();
    Some(match words[..] {
        ["Flex", ..] => "cpu (Flex)".to_owned(),
        ["LibTorch", "Cpu"] => "tch-cpu".to_owned(),
        ["LibTorch", "Cuda", index] => format!("tch-gpu:{index}"),
        ["LibTorch", "Mps"] => "tch-gpu".to_owned(),
        ["Cube", "Cuda", .., index] => format!("cuda:{index}"),
        ["Cube", "Hip", .., index] => format!("rocm:{index}"),
        ["Cube", "Wgpu", _, "kind", ref kind @ .., "backend", api] => {
            let which = match *kind {
                ["Cpu"] => "cpu",
                ["DefaultDevice"] => "default",
                ["DiscreteGpu" | "IntegratedGpu", index] => index,
                _ => return None,
            };
            match api {
                "Auto" => format!("wgpu:{which}"),
                "Vulkan" | "Metal" => format!("{}:{which}", api.to_lowercase()),
                _ => format!("wgpu:{which} ({api})"),
            }
        }
        _ => return None,
    })
}
