use burn::{nn::LinearConfig, prelude::*};
use burn_data_parallel::DataParallel;

fn wrap<M: burn_data_parallel::NotWrapped>(model: M) -> DataParallel<M> {
    DataParallel::new(model, [Device::flex()]).unwrap()
}

fn main() {
    let layer = LinearConfig::new(2, 2).init(&Device::flex());
    assert_eq!(wrap(layer).num_params(), 6);
}
