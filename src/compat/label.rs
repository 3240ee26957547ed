//! Devices as people type them.

use std::fmt;

use burn::tensor::Device;

use super::remote_address::Address;

/// A device as errors and reports print it.
pub(crate) struct Label<'a>(pub(crate) &'a Device);

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.0.clone().without_autodiff();
        let printed = format!("{:?}", device.as_dispatch());
        f.pad(&entry(&printed).unwrap_or(printed))
    }
}

impl fmt::Debug for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The entry in a list of devices that gives the one which burn prints so.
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

#[cfg(test)]
mod tests {
    #[test]
    fn devices_print_as_they_are_typed() {
        let remote = |host: &str, index: usize| {
            format!(
                "Remote(RemoteDevice {{ endpoint: WebSocket {{ address: Address {{ scheme: \"ws\", \
                 host: \"{host}\", port: Some(3000) }}, .. }}, device_index: {index}, id: 7 }})"
            )
        };
        let wgpu = |kind, api| format!("Cube(Wgpu(WgpuDevice {{ kind: {kind}, backend: {api} }}))");
        for (printed, typed) in [
            ("Cube(Cuda(CudaDevice { index: 1 }))".to_owned(), "cuda:1"),
            ("Cube(Hip(AmdDevice { index: 12 }))".to_owned(), "rocm:12"),
            ("LibTorch(Cuda(2))".to_owned(), "tch-gpu:2"),
            (wgpu("DiscreteGpu(1)", "Auto"), "wgpu:1"),
            (wgpu("Cpu", "Vulkan"), "vulkan:cpu"),
            (remote("me:secret@host", 0), "ws://host:3000"),
            (remote("1f@[::1]", 1), "ws://[::1]:3000 (device 1)"),
        ] {
            assert_eq!(super::entry(&printed).as_deref(), Some(typed));
        }
    }
}
