#[derive(burn_data_parallel::Scatter)]
union Item {
    bits: u32,
}

fn main() {}
