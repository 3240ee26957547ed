//! Holding LibTorch to a replica's cores.
//!
//! Left alone, LibTorch starts a thread per core in every replica, and burn has no setting for it.

use std::thread;

use parking_lot::Mutex;
use rayon::ThreadPool;

pub(crate) fn limit_torch_threads(pool: &ThreadPool, cores: usize) {
    // LibTorch's thread limit is per thread, but setting it also sets the default, which a thread adopts on its first
    // call. So each thread makes a call first, and the default is put back afterwards.
    static DEFAULT: Mutex<()> = Mutex::new(());
    let limit = || {
        let _changing = DEFAULT.lock();
        let default = tch::get_num_threads();
        pool.install(|| {
            tch::get_num_threads();
            tch::set_num_threads(cores.try_into().unwrap_or(default));
        });
        tch::set_num_threads(default);
    };
    thread::scope(|scope| drop(scope.spawn(limit).join()));
}
