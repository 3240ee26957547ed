#[derive(burn_data_parallel::Scatter)]
struct Item {
    #[scatter]
    x: burn::Tensor<2>,
}

fn main() {}
