#[derive(burn_data_parallel::Expose)]
struct Item {
    #[expose(skip, rename = "rate")]
    pub lr: f32,
}

fn main() {}
