#[derive(burn_data_parallel::Gather)]
#[gather(mean)]
struct Item {
    x: burn::Tensor<2>,
}

fn main() {}
