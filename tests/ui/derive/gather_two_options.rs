#[derive(burn_data_parallel::Gather)]
struct Item {
    #[gather(sum, pad)]
    x: burn::Tensor<2>,
}

fn main() {}
