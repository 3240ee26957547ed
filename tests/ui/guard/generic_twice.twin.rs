use burn::{nn::LinearConfig, prelude::*};
use burn_data_parallel::{DataParallel, NotWrapped};

fn wrap<M: NotWrapped>(model: M) -> DataParallel<M> {
    DataParallel::new(model, [Device::flex()]).unwrap()
}

fn main() {
    let layer = LinearConfig::new(2, 2).init(&Device::flex());
    assert_eq!(wrap(layer).num_params(), 6);
}
