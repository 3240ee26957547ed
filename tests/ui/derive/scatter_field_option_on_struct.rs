#[derive(burn_data_parallel::Scatter)]
#[scatter(dim = 1)]
struct Item {
    x: burn::Tensor<2>,
}

fn main() {}
