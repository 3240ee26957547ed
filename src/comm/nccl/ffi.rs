//! The calls to NCCL and to the CUDA driver.
//!
//! The driver is reached through cudarc. cudarc's bindings of NCCL never try `libnccl.so.2`, which is the only name
//! that the runtime packages ship, so NCCL's functions are looked up here. They are declared as in `nccl.h` since 2.14.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use burn::tensor::DType;
use cudarc::driver::{DriverError, result as cuda, sys};
use libloading::Library;

use super::operation::{NcclOp, Operation, Pinned};
use super::{CURE, failure};
use crate::error::Error;

const IN_PROGRESS: c_int = 7;
const SUM: c_int = 0;
const MAX: c_int = 2;

/// Older versions of NCCL refuse a group with more than 2,048 calls on a communicator.
const CALLS_PER_GROUP: usize = 1024;

type Comm = *mut c_void;
type CuStream = sys::CUstream;
/// A pointer into a card's memory, or 0.
type CardPtr = u64;

/// NCCL's `ncclUniqueId`, by which the ranks of a communicator find each other.
#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` as NCCL 2.14 declares it. Later versions read `size` and `version`, and use defaults for their newer
/// fields.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

macro_rules! library {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, reason = "the names are NCCL's")]
        struct Nccl {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: Library,
        }

        fn load() -> Result<Nccl, libloading::Error> {
            // SAFETY: loading NCCL runs nothing that needs care, each function has the type that `nccl.h` gives it, and
            // the library stays loaded for as long as the pointers are kept.
            unsafe {
                let library = Library::new("libnccl.so.2")?;
                Ok(Nccl { $($name: *library.get(stringify!($name))?,)* _library: library })
            }
        }
    };
}

library! {
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> c_int;
    ncclCommGetAsyncError(Comm, *mut c_int) -> c_int;
    ncclCommAbort(Comm) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclReduceScatter(CardPtr, CardPtr, usize, c_int, c_int, Comm, CuStream) -> c_int;
    ncclAllGather(CardPtr, CardPtr, usize, c_int, Comm, CuStream) -> c_int;
    ncclReduce(CardPtr, CardPtr, usize, c_int, c_int, c_int, Comm, CuStream) -> c_int;
    ncclBroadcast(CardPtr, CardPtr, usize, c_int, c_int, Comm, CuStream) -> c_int;
    ncclAllReduce(CardPtr, CardPtr, usize, c_int, c_int, Comm, CuStream) -> c_int;
}

static NCCL: LazyLock<Result<Nccl, libloading::Error>> = LazyLock::new(load);

fn nccl() -> Result<&'static Nccl, Error> {
    NCCL.as_ref().map_err(|error| {
        let cause = std::error::Error::source(error).unwrap_or(error);
        Error::config(format!(
            "NCCL cannot be loaded ({cause}); put `libnccl.so.2` of version 2.14 or later on the library path"
        ))
    })
}

/// Returns an error that says how to provide NCCL, unless its library can be loaded.
pub(super) fn check_library() -> Result<(), Error> {
    nccl().map(drop)
}

/// Creates the id for a new communicator. The calling process must take part in that communicator.
pub(super) fn unique_id() -> Result<Vec<u8>, Error> {
    let (nccl, mut id) = (nccl()?, UniqueId([0; 128]));
    // SAFETY: `id` has the size of an `ncclUniqueId`.
    nccl.check(unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
    Ok(id.0.to_vec())
}

impl Nccl {
    /// Reads the `result` code of a call to NCCL: true if the call has ended, false if it goes on in the background,
    /// or else the error.
    fn check(&self, result: c_int) -> Result<bool, Error> {
        if result == 0 || result == IN_PROGRESS {
            return Ok(result == 0);
        }
        // SAFETY: NCCL returns a static C string for any result code.
        let text = unsafe { CStr::from_ptr((self.ncclGetErrorString)(result)) }.to_string_lossy();
        let reason = format!("NCCL has failed with \"{text}\"; {CURE}");
        Err(failure(reason))
    }

    /// Runs `issue` inside an NCCL group, so that its calls all start at once. NCCL requires this of a thread that
    /// drives several cards.
    fn group(&self, issue: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        // SAFETY: `ncclGroupStart` takes no arguments, and affects only this thread's later calls.
        self.check(unsafe { (self.ncclGroupStart)() })?;
        let issued = issue();
        // SAFETY: `ncclGroupEnd` matches this function's `ncclGroupStart`, and each call in `issue` was given valid
        // arguments.
        let ended = self.check(unsafe { (self.ncclGroupEnd)() });
        issued.and(ended).map(drop)
    }
}

fn driver_error(error: DriverError) -> Error {
    failure(format!("the CUDA driver has failed with {error}"))
}

struct Card {
    /// The card's primary context, which CubeCL uses too, and which is never released.
    context: sys::CUcontext,
    stream: CuStream,
    event: sys::CUevent,
    /// The card's NCCL communicator, which is null until `Ranks::connect` has made it.
    comm: Comm,
}

impl Card {
    fn open(ordinal: usize) -> Result<Self, DriverError> {
        let device = cuda::device::get(ordinal as c_int)?;
        // SAFETY: the driver has just given out `device`.
        let context = unsafe { cuda::primary_ctx::retain(device) }?;
        // SAFETY: `context` has just been retained.
        unsafe { cuda::ctx::set_current(context) }?;
        // `Self` is built before the event, so that its `drop` destroys the stream if the event cannot be made.
        let mut card = Self {
            context,
            stream: cuda::stream::create(cuda::stream::StreamKind::NonBlocking)?,
            event: null_mut(),
            comm: null_mut(),
        };
        card.event = cuda::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        Ok(card)
    }

    fn make_current(&self) -> Result<(), Error> {
        // SAFETY: the context is never released.
        unsafe { cuda::ctx::set_current(self.context) }.map_err(driver_error)
    }
}

impl Drop for Card {
    /// Errors are ignored here, since nothing else could free the stream and the event.
    fn drop(&mut self) {
        let _ = self.make_current();
        // SAFETY: this is the last use of the stream and the event. `Ranks` has aborted any communicator, which makes
        // NCCL's kernels end. The driver refuses a null event with an error.
        unsafe {
            let _ = cuda::stream::synchronize(self.stream);
            let _ = cuda::stream::destroy(self.stream);
            let _ = cuda::event::destroy(self.event);
        }
    }
}

/// This process's cards in one non-blocking NCCL communicator. Dropping the value aborts whatever is under way, and may
/// wait until the other NCCL ranks on this machine have aborted too.
pub(super) struct Ranks {
    nccl: &'static Nccl,
    cards: Vec<Card>,
    /// The NCCL rank of the first of `cards`. The other cards follow in order.
    first: usize,
    size: usize,
    /// Each card's operations that may be under way. They hold the memory that NCCL uses.
    running: Vec<Vec<Operation<Pinned>>>,
}

/// What a wait for NCCL does each time that it finds NCCL still busy. If this returns an error, the wait ends with it.
pub(super) type OnBusy<'a> = &'a mut dyn FnMut() -> Result<(), Error>;

impl Ranks {
    /// Opens the cards with these CUDA `ordinals`, which will be the NCCL ranks from `first` on, out of `size` in all
    /// processes.
    pub(super) fn open(ordinals: &[usize], first: usize, size: usize) -> Result<Self, Error> {
        let cards: Result<_, _> = ordinals.iter().copied().map(Card::open).collect();
        Ok(Self {
            nccl: nccl()?,
            cards: cards.map_err(driver_error)?,
            first,
            size,
            running: Vec::new(),
        })
    }

    /// Makes the communicator, and waits for all other NCCL ranks to join. Call this once, before `run`.
    pub(super) fn connect(&mut self, id: &[u8], pause: OnBusy<'_>) -> Result<(), Error> {
        let id = UniqueId(id.try_into().expect("every id has one size"));
        let (nccl, size) = (self.nccl, self.size);
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21400,
            blocking: 0,
        };
        nccl.group(|| {
            for (card, rank) in self.cards.iter_mut().zip(self.first as c_int..) {
                card.make_current()?;
                let init = nccl.ncclCommInitRankConfig;
                // SAFETY: NCCL copies `config` during the call. `card.comm` lies on the heap, and does not move until `drop`.
                nccl.check(unsafe { init(&mut card.comm, size as c_int, id, rank, &mut config) })?;
            }
            Ok(())
        })?;
        self.wait_until(Self::is_ready, pause)
    }

    /// Runs each card's `operations`, and waits for them to end. All cards of all processes must have matching lists.
    /// After an error the operations may still be under way, and the caller must drop `self`.
    pub(super) fn run(
        &mut self,
        operations: Vec<Vec<Operation<Pinned>>>,
        pause: OnBusy<'_>,
    ) -> Result<(), Error> {
        let is_connected = self.cards.iter().all(|card| !card.comm.is_null());
        assert!(is_connected && self.running.is_empty(), "NCCL is not ready");
        self.running = operations;
        let count = self.running[0].len();
        for start in (0..count).step_by(CALLS_PER_GROUP) {
            self.nccl.group(|| {
                for (at, own) in self.running.iter().enumerate() {
                    self.cards[at].make_current()?;
                    let mut calls = own[start..].iter().take(CALLS_PER_GROUP);
                    calls.try_for_each(|operation| self.issue(at, operation))?;
                }
                Ok(())
            })?;
            // A non-blocking communicator has put the group's calls into their streams only once it is ready again.
            self.wait_until(Self::is_ready, pause)?;
        }
        for card in &self.cards {
            card.make_current()?;
            // SAFETY: the event and the stream live until `drop`, and are of one context.
            unsafe { cuda::event::record(card.event, card.stream) }.map_err(driver_error)?;
        }
        self.wait_until(Self::is_idle, pause)?;
        self.running.clear();
        Ok(())
    }

    fn issue(&self, at: usize, operation: &Operation<Pinned>) -> Result<(), Error> {
        let (nccl, len) = (self.nccl, operation.len);
        let Card { comm, stream, .. } = self.cards[at];
        let if_root = |root| usize::from(root == self.first + at) * len;
        let (input_len, output_len) = match operation.kind {
            NcclOp::ReduceScatter => (self.size * len, len),
            NcclOp::AllGather => (len, self.size * len),
            NcclOp::Reduce(root) => (len, if_root(root)),
            NcclOp::Broadcast(root) => (if_root(root), len),
            NcclOp::Sum | NcclOp::Max => (len, len),
        };
        let any = operation.input.as_ref().or(operation.output.as_ref());
        let dtype = any.expect("an operation has a tensor").dtype;
        let address = |place: Option<&Pinned>, len| match place {
            None if len == 0 => 0,
            Some(place) if place.dtype.size() == dtype.size() => place.address(len),
            _ => panic!("an operation lacks a tensor, or mixes types"),
        };
        let from = address(operation.input.as_ref(), input_len);
        let to = address(operation.output.as_ref(), output_len);
        let dtype = match dtype {
            DType::F16 => 6,
            DType::F32 | DType::Flex32 => 7,
            DType::F64 => 8,
            DType::BF16 => 9,
            other => panic!("{other:?} is no plain float"),
        };
        // SAFETY: both addresses have as many elements behind them as this rank's call touches, and `self.running` holds
        // that memory until the stream is idle. `comm` is ready, and only this thread uses it.
        let result = unsafe {
            match operation.kind {
                NcclOp::ReduceScatter => {
                    (nccl.ncclReduceScatter)(from, to, len, dtype, SUM, comm, stream)
                }
                NcclOp::AllGather => (nccl.ncclAllGather)(from, to, len, dtype, comm, stream),
                NcclOp::Reduce(root) => {
                    (nccl.ncclReduce)(from, to, len, dtype, SUM, root as c_int, comm, stream)
                }
                NcclOp::Broadcast(root) => {
                    (nccl.ncclBroadcast)(from, to, len, dtype, root as c_int, comm, stream)
                }
                NcclOp::Sum => (nccl.ncclAllReduce)(from, to, len, dtype, SUM, comm, stream),
                NcclOp::Max => (nccl.ncclAllReduce)(from, to, len, dtype, MAX, comm, stream),
            }
        };
        nccl.check(result).map(drop)
    }

    fn wait_until(
        &self,
        holds: fn(&Self, &Card) -> Result<bool, Error>,
        pause: OnBusy<'_>,
    ) -> Result<(), Error> {
        loop {
            // Every card is polled each time, because one card may be waiting for another that has failed.
            let ask = |all, card| holds(self, card).map(|own| own && all);
            if self.cards.iter().try_fold(true, ask)? {
                return Ok(());
            }
            pause()?;
        }
    }

    /// Whether the communicator of `card` takes further calls. It does not while NCCL is still connecting it, or
    /// still putting the last group of calls into the stream.
    fn is_ready(&self, card: &Card) -> Result<bool, Error> {
        let (nccl, mut state) = (self.nccl, 0);
        // SAFETY: `comm` has not been aborted, and this call is allowed in any state of it.
        nccl.check(unsafe { (nccl.ncclCommGetAsyncError)(card.comm, &mut state) })?;
        nccl.check(state)
    }

    fn is_idle(&self, card: &Card) -> Result<bool, Error> {
        self.is_ready(card)?;
        // SAFETY: the event lives until `drop`.
        match unsafe { cuda::event::query(card.event) } {
            Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            result => result.map(|()| true).map_err(driver_error),
        }
    }
}

impl Drop for Ranks {
    /// Errors are ignored here, since they can only follow from the failure that has led to the abort.
    fn drop(&mut self) {
        for card in self.cards.iter().filter(|card| !card.comm.is_null()) {
            let _ = card.make_current();
            // SAFETY: a communicator may be aborted in any state, and this is its last use.
            unsafe { (self.nccl.ncclCommAbort)(card.comm) };
        }
        // Dropping `cards` synchronizes their CUDA streams, which must be before `running` frees the memory NCCL uses.
        self.cards.clear();
    }
}
