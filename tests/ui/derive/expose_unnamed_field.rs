#[derive(burn_data_parallel::Expose)]
struct Item(pub f32);

fn main() {}
