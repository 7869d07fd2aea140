// What all kernels share: indices, 16-byte accesses and reductions.
// program.py joins the files into one program, and defines THREADS, WIDE_THREADS and the other
// constants that Python needs too.

typedef long long Index;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

// A grid has a row of blocks for each member of a stack. This is that member's part of an array.
template <typename T>
__device__ T* own(T* stack, Index size = 1) {
    return stack ? stack + blockIdx.y * size : nullptr;
}

// A read-only matrix or stack of any layout, so that a transpose or a slice costs no copy.
template <typename T>
struct Strided {
    const T* data;
    Index member_stride, row_stride, column_stride;

    __device__ T operator()(Index i, Index j) const {
        return data[blockIdx.y * member_stride + i * row_stride + j * column_stride];
    }
};

__device__ inline Index grid_thread() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline Index grid_threads() { return Index(gridDim.x) * blockDim.x; }

// For short loops, whose unrolling would only cost registers and compile time.
#define ROLLED _Pragma("unroll 1")
#define GRID_FOR(i, count) ROLLED for (Index i = grid_thread(); i < (count); i += grid_threads())
#define BLOCK_FOR(i, count) ROLLED for (int i = threadIdx.x; i < (count); i += blockDim.x)
#define WARP_FOR(i, count) \
    ROLLED for (Index i = grid_thread() / WARP; i < (count); i += grid_threads() / WARP)
#define LANE_FOR(i, count) ROLLED for (Index i = threadIdx.x % WARP; i < (count); i += WARP)
#define UNROLLED_FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

template <typename T>
struct alignas(16) Pack {
    static constexpr int SIZE = 16 / sizeof(T);
    T entry[SIZE];
};

// Visits the first index of each of this thread's packs, as one of `blocks` that share an array.
#define SHARED_PACK_FOR(at, size, block, blocks) \
    for (Index at = (Index(block) * blockDim.x + threadIdx.x) * Pack<T>::SIZE; at < (size); \
         at += Index(blocks) * blockDim.x * Pack<T>::SIZE)
#define PACK_FOR(at, size) SHARED_PACK_FOR(at, size, blockIdx.x, gridDim.x)

// A view may start anywhere, and a wide access that is not aligned is a fault.
template <typename T>
__device__ bool is_whole_pack(const T* array, Index at, Index size) {
    return at + Pack<T>::SIZE <= size && reinterpret_cast<unsigned long long>(array) % 16 == 0;
}

// Zeros stand for entries past the end, and for an absent array.
template <typename T>
__device__ Pack<T> load(const T* array, Index at, Index size) {
    Pack<T> pack = {};
    if (!array) return pack;
    if (is_whole_pack(array, at, size)) return *reinterpret_cast<const Pack<T>*>(array + at);
    UNROLLED_FOR(k, Pack<T>::SIZE) if (at + k < size) pack.entry[k] = array[at + k];
    return pack;
}

template <typename T>
__device__ void store(T* array, Index at, Index size, const Pack<T>& pack) {
    if (!array) return;
    if (is_whole_pack(array, at, size)) {
        *reinterpret_cast<Pack<T>*>(array + at) = pack;
    } else {
        UNROLLED_FOR(k, Pack<T>::SIZE) if (at + k < size) array[at + k] = pack.entry[k];
    }
}

// Both reductions start from 0.
struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const { return a + b; }
};

// Unlike fmax, it keeps a NaN.
struct Peak {
    template <typename T>
    __device__ T operator()(T a, T b) const { return b > a || b != b ? b : a; }
};

// Over each aligned group of LANES threads. The whole warp must call it, and all get the result.
template <int LANES, typename Op>
__device__ double over_lanes(Op op, double value) {
    _Pragma("unroll") for (int gap = LANES / 2; gap > 0; gap /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, gap));
    }
    return value;
}

// Every thread must call it, and gets the result. It is a barrier too.
template <typename Op>
__device__ double over_block(Op op, double value) {
    __shared__ double warps[WARP];
    value = over_lanes<WARP>(op, value);
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = 0;
    ROLLED for (int warp = 0; warp < blockDim.x / WARP; ++warp) value = op(value, warps[warp]);
    __syncthreads();
    return value;
}

// The block that finishes last combines the results of all, in a fixed order, so one launch gives
// the same bits every time. `partials` has a row for each result: a counter, which wraps to 0, and
// one number a block. By default, a row of the grid gives a result.
template <typename Op, typename T>
__device__ void over_grid(
    Op op, double value, double* partials, T* results, Index row = blockIdx.y,
    unsigned block = blockIdx.x, unsigned blocks = gridDim.x
) {
    partials += row * (1 + MAX_BLOCKS);
    volatile double* parts = partials + 1;
    value = over_block(op, value);
    bool is_last = false;
    if (threadIdx.x == 0) {
        parts[block] = value;
        __threadfence();
        is_last = atomicInc(reinterpret_cast<unsigned*>(partials), blocks - 1) == blocks - 1;
        __threadfence();
    }
    if (!__syncthreads_or(is_last)) return;
    value = 0;
    _Pragma("unroll 4") for (int other = threadIdx.x; other < blocks; other += blockDim.x) {
        value = op(value, double(parts[other]));
    }
    value = over_block(op, value);
    if (threadIdx.x == 0) results[row] = T(value);
}
