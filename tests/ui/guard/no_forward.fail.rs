use burn::{nn::LinearConfig, prelude::*};
use burn_data_parallel::DataParallel;

fn main() {
    let layer = LinearConfig::new(2, 2).init(&Device::flex());
    let model = DataParallel::new(layer, [Device::flex()]).unwrap();
    let x = Tensor::<2>::ones([3, 2], &Device::flex());
    let y: Tensor<2> = model.forward(x);
    assert_eq!(y.dims(), [3, 2]);
}
