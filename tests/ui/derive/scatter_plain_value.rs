#[derive(burn_data_parallel::Scatter)]
struct Item {
    lengths: Vec<usize>,
}

fn main() {}
