#[derive(burn_data_parallel::Gather)]
struct Item {
    #[gather(mean)]
    hits: usize,
}

fn main() {}
