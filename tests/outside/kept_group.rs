//! Keeps its group in a `static`, which is never dropped. Under `mpirun` it must still end with status 0.

use std::sync::LazyLock;

use burn_data_parallel::ProcessGroup;

static GROUP: LazyLock<ProcessGroup> = LazyLock::new(|| ProcessGroup::from_env().unwrap());

fn main() {
    GROUP.barrier().unwrap();
    if !GROUP.is_main() {
        std::process::exit(0);
    }
    println!("{} processes met", GROUP.size());
}
