#[derive(burn_data_parallel::Scatter)]
enum Item {
    Empty,
}

fn main() {}
