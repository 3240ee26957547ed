#[derive(burn_data_parallel::Scatter)]
struct Item {
    #[scatter(weight = count)]
    x: burn::Tensor<2>,
}

fn main() {}
