// Makes one card pose as POSED_CARDS of them, so that the crate's way between cards runs on real CubeCL and real streams.
//
// It is loaded as `libcuda.so`, in front of the driver, and as `libnccl.so`, since NCCL refuses two ranks on one card.
// The cards share their memory, so this cannot show a tensor that is on the wrong one.
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

constexpr int MOST_CARDS = 16;

struct Buffers {
    const void *terms[MOST_CARDS];
    void *sums[MOST_CARDS];
};

struct Communicator {
    std::mutex lock;
    std::condition_variable issued;
    int ranks = 0, arrived = 0, dtype = 0;
    size_t len = 0, calls = 0;
    Buffers buffers;
    cudaStream_t streams[MOST_CARDS];
};

struct Member {
    Communicator *communicator;
    int rank;
};

struct UniqueId {
    char bytes[128];
};

static void require(bool holds, const char *otherwise) {
    if (holds) return;
    fprintf(stderr, "posed cards: %s\n", otherwise);
    abort();
}

static void check(cudaError_t result) { require(result == cudaSuccess, cudaGetErrorString(result)); }

// A slow link, so that a kernel which does not wait for a sum reads a wrong one.
__global__ void delay() { __nanosleep(500000); }

template <typename T> __global__ void add(Buffers buffers, int ranks, size_t len) {
    size_t at = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (at >= len) return;
    T sum = static_cast<const T *>(buffers.terms[0])[at];
    for (int rank = 1; rank < ranks; rank++) sum = sum + static_cast<const T *>(buffers.terms[rank])[at];
    for (int rank = 0; rank < ranks; rank++) static_cast<T *>(buffers.sums[rank])[at] = sum;
}

static void follow(cudaStream_t stream, cudaStream_t leader) {
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    check(cudaEventRecord(event, leader));
    check(cudaStreamWaitEvent(stream, event));
    check(cudaEventDestroy(event));
}

static void issue(Communicator &all) {
    // By the numbers of `ncclDataType_t`.
    const std::map<int, void (*)(Buffers, int, size_t)> kernels = {
        {6, add<__half>}, {7, add<float>}, {8, add<double>}, {9, add<__nv_bfloat16>}};
    require(kernels.count(all.dtype), "an all-reduce of something other than floats");
    for (int rank = 1; rank < all.ranks; rank++) follow(all.streams[0], all.streams[rank]);
    delay<<<1, 1, 0, all.streams[0]>>>();
    kernels.at(all.dtype)<<<all.len / 256 + 1, 256, 0, all.streams[0]>>>(all.buffers, all.ranks, all.len);
    check(cudaGetLastError());
    for (int rank = 1; rank < all.ranks; rank++) follow(all.streams[rank], all.streams[0]);
    all.calls++;
    if ((all.calls & (all.calls - 1)) == 0) fprintf(stderr, "posed cards: all-reduce %zu among %d\n", all.calls, all.ranks);
}

extern "C" {

int cuDeviceGetCount(int *count) {
    *count = atoi(getenv("POSED_CARDS"));
    require(*count <= MOST_CARDS, "too many cards");
    return 0;
}

int cuDeviceGet(int *device, int) { return *device = 0; }

int ncclGetUniqueId(UniqueId *id) {
    auto *communicator = new Communicator;
    memcpy(id->bytes, &communicator, sizeof communicator);
    return 0;
}

int ncclCommInitRank(Member **member, int ranks, UniqueId id, int rank) {
    *member = new Member{nullptr, rank};
    memcpy(&(*member)->communicator, id.bytes, sizeof(Communicator *));
    // As in NCCL, it returns when all have joined.
    Communicator &all = *(*member)->communicator;
    std::unique_lock<std::mutex> lock(all.lock);
    all.ranks++;
    all.issued.notify_all();
    all.issued.wait(lock, [&] { return all.ranks == ranks; });
    return 0;
}

// It blocks until all have called, as NCCL may, and does not wait for the card.
int ncclAllReduce(const void *term, void *sum, size_t len, int dtype, int operation, Member *member, cudaStream_t stream) {
    Communicator &all = *member->communicator;
    std::unique_lock<std::mutex> lock(all.lock);
    require(operation == 0, "an all-reduce that is no sum");
    require(all.arrived == 0 || (all.len == len && all.dtype == dtype), "the cards have made different calls");
    all.len = len, all.dtype = dtype, all.streams[member->rank] = stream;
    all.buffers.terms[member->rank] = term, all.buffers.sums[member->rank] = sum;
    if (++all.arrived < all.ranks) {
        all.issued.wait(lock, [&, before = all.calls] { return all.calls > before; });
        return 0;
    }
    issue(all);
    all.arrived = 0;
    all.issued.notify_all();
    return 0;
}
}
