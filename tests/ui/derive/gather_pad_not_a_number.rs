#[derive(burn_data_parallel::Gather)]
struct Item {
    #[gather(pad = "end")]
    x: burn::Tensor<2>,
}

fn main() {}
