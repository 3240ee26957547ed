use burn::{nn::LinearConfig, prelude::*};
use burn_data_parallel::DataParallel;

fn main() {
    let layer = LinearConfig::new(2, 2).init(&Device::flex());
    let model = DataParallel::new(layer, [Device::flex()]).unwrap();
    assert!(DataParallel::new(model, [Device::flex()]).is_ok());
}
