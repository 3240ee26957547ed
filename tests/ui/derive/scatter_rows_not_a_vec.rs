#[derive(burn_data_parallel::Scatter)]
struct Item {
    #[scatter(rows)]
    x: burn::Tensor<2>,
}

fn main() {}
