use burn::{nn::Linear, prelude::*};
use burn_data_parallel::DataParallel;

#[derive(Module, Debug)]
struct Net {
    layers: Vec<Option<DataParallel<Linear>>>,
}

fn main() {
    assert!(DataParallel::new(Net { layers: vec![] }, [Device::flex()]).is_ok());
}
