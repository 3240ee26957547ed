//! A layer's compute, as a wait on its own device and in that device's order of work.
//!
//! A sleep in the trainer would leave a worker free to transfer meanwhile, which compute does not.

use std::time::Duration;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, unary};
use burn::backend::{Autodiff, Backend, DispatchDevice, Flex, Remote};
use burn::prelude::*;
use burn::remote::CustomOpClient;
use burn::server::CustomOpIr;

pub(crate) const OP: &str = "wait";
pub(crate) const LAYERS: u32 = 16;
pub(crate) const COMPUTE: Duration = Duration::from_millis(600);

/// A third of a layer's time.
pub(crate) fn sleep() {
    std::thread::sleep(COMPUTE / LAYERS / 3);
}

fn wait_on(device: &Device) {
    match device.as_dispatch() {
        DispatchDevice::Remote(server) => {
            CustomOpClient::new(server).register(CustomOpIr::new(OP, &[], &[]));
        }
        _ => sleep(),
    }
}

/// `x`, after a third of a layer's time. Its gradient takes the other two thirds.
pub(crate) fn wait(x: Tensor<2>) -> Tensor<2> {
    let strategy = x
        .device()
        .gradient_checkpointing_strategy()
        .expect("autodiff");
    let (device, x) = (
        x.device().without_autodiff(),
        x.with_gradient_checkpointing_strategy(Default::default()),
    );
    wait_on(&device);
    macro_rules! with_backward {
        ($B:ty) => {{
            let x = x.try_into_primitive::<Autodiff<$B>>().expect("a float");
            let step = Backward::<$B, 1>::prepare::<NoCheckpointing>(Wait, [x.node()]);
            Tensor::from_primitive::<Autodiff<$B>>(match step.compute_bound().stateful() {
                OpsKind::Tracked(step) => step.finish(device, x.into_primitive()),
                OpsKind::UnTracked(step) => step.finish(x.into_primitive()),
            })
        }};
    }
    match device == Device::flex() {
        true => with_backward!(Flex),
        false => with_backward!(Remote),
    }
    .with_gradient_checkpointing_strategy(strategy)
}

#[derive(Debug)]
struct Wait;

impl<B: Backend> Backward<B, 1> for Wait {
    type State = Device;

    fn backward(self, ops: Ops<Device, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        (0..2).for_each(|_| wait_on(&ops.state));
        unary::<B, _>(ops.parents, ops.node, grads, |grad| grad);
    }
}
