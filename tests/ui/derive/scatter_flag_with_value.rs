#[derive(burn_data_parallel::Scatter)]
struct Item {
    #[scatter(shared = true)]
    x: burn::Tensor<2>,
}

fn main() {}
