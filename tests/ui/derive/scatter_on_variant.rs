#[derive(burn_data_parallel::Scatter)]
enum Item {
    #[scatter(rows)]
    Lengths(Vec<usize>),
}

fn main() {}
