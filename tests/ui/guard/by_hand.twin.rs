use burn::{nn::Linear, prelude::*};
use burn_data_parallel::DataParallel;

#[derive(Module, Debug)]
struct Net {
    layer: Option<Linear>,
}

fn main() {
    assert!(DataParallel::new(Net { layer: None }, [Device::flex()]).is_ok());
}
