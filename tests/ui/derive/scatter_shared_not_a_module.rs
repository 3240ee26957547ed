#[derive(burn_data_parallel::Scatter)]
struct Item {
    #[scatter(shared)]
    path: std::path::PathBuf,
}

fn main() {}
