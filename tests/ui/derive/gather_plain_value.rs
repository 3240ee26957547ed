#[derive(burn_data_parallel::Gather)]
struct Item {
    accuracy: f32,
}

fn main() {}
