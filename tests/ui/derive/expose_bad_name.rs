#[derive(burn_data_parallel::Expose)]
struct Item {
    #[expose(rename = "learning rate")]
    lr: f32,
}

fn main() {}
