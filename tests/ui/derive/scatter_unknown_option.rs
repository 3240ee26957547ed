#[derive(burn_data_parallel::Scatter)]
struct Item {
    #[scatter(share)]
    x: burn::Tensor<2>,
}

fn main() {}
