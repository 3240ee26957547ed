#[derive(burn_data_parallel::Scatter)]
#[scatter(weight = "count")]
struct Item {
    x: burn::Tensor<2>,
}

fn main() {}
