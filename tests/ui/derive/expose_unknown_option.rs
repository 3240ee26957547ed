#[derive(burn_data_parallel::Expose)]
struct Item {
    #[expose(hide)]
    lr: f32,
}

fn main() {}
