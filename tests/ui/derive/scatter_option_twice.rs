#[derive(burn_data_parallel::Scatter)]
struct Item {
    #[scatter(dim = 1)]
    #[scatter(dim = 2)]
    x: burn::Tensor<2>,
}

fn main() {}
