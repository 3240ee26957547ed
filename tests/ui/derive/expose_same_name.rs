#[derive(burn_data_parallel::Expose)]
struct Item {
    pub rate: f32,
    #[expose(rename = "rate")]
    lr: f32,
}

fn main() {}
