#[derive(burn_data_parallel::Expose)]
struct Item {
    #[expose(rename = rate)]
    lr: f32,
}

fn main() {}
