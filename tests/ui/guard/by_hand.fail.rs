use burn::{nn::Linear, prelude::*};
use burn_data_parallel::{DataParallel, NotWrapped};

#[derive(Module, Debug)]
struct Net {
    layer: Option<DataParallel<Linear>>,
}

impl NotWrapped for Net {}

fn main() {
    assert!(DataParallel::new(Net { layer: None }, [Device::flex()]).is_ok());
}
