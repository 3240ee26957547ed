#[derive(burn_data_parallel::Gather)]
struct Item {
    #[gather(max)]
    x: burn::Tensor<2>,
}

fn main() {}
