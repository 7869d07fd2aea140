// The power method's work between its products with the matrix. It follows cpu/matvec.py.
//
// The rows of `basis` are `rank` known vectors, then `steps + 1` iterates, then their `steps`
// images. `probe` is the next iterate divided by the guess `values[rank]`, which keeps both
// products within the range of the dtype.

template <typename T>
__device__ T guess_of(const T* values, int rank) {
    return values[rank] > 0 ? values[rank] : 1;
}

template <typename T>
__global__ void __launch_bounds__(THREADS) lanczos_start(
    Strided<T> right, const T* values, int width, int rank, int length, int steps, T* basis,
    T* probe
) {
    values = own(values, width), probe = own(probe, length);
    basis = own(basis, Index(rank + 1 + 2 * steps) * length);
    GRID_FOR(at, Index(rank + 1) * length) {
        const Index row = at / length, j = at % length;
        basis[at] = right(j, row);
        if (row == rank) probe[j] = right(j, row) / guess_of(values, rank);
    }
}

// The whole warp must call it.
template <typename T>
__device__ double warp_dot(const T* first, const T* second, int length) {
    T total = 0;
    _Pragma("unroll 8") for (int j = threadIdx.x % WARP; j < length; j += WARP) {
        total += first[j] * second[j];
    }
    return over_lanes<WARP>(Sum(), total);
}

// `out = vector - rows.T @ (rows @ vector)`, where `out` may be `vector`.
template <typename T>
__device__ void project_out(
    const T* vector, const T* rows, int count, int length, double* overlaps, T* out
) {
    for (Index row = threadIdx.x / WARP; row < count; row += blockDim.x / WARP) {
        const double overlap = warp_dot(vector, rows + row * length, length);
        if (threadIdx.x % WARP == 0) overlaps[row] = overlap;
    }
    __syncthreads();
    BLOCK_FOR(j, length) {
        T entry = vector[j];
        _Pragma("unroll 8") for (Index row = 0; row < count; ++row) {
            entry -= T(overlaps[row]) * rows[row * length + j];
        }
        out[j] = entry;
    }
    __syncthreads();
}

// The largest singular value of a few long rows.
template <typename T>
__device__ double largest_singular_value(const T* rows, int count, int length, double* room) {
    const Workspace work(count, room);
    for (int at = threadIdx.x / WARP; at < count * count; at += blockDim.x / WARP) {
        const Index i = at / count, j = at % count;
        const double product = warp_dot(rows + i * length, rows + j * length, length);
        if (threadIdx.x % WARP == 0) work.matrix[at] = product, work.basis[at] = i == j;
    }
    __syncthreads();
    const double unit = orthogonalize_rows(work, GRAM_TOLERANCE);
    return sqrt(unit * largest_value(work));
}

// Finishes an image from `back`, and makes the next probe or, at the last step, the norm.
// `room` has `rank` entries more than a workspace of side `steps`.
template <typename T>
__global__ void __launch_bounds__(WIDE_THREADS, 1) lanczos_step(
    const T* back, const T* values, int width, int rank, int length, int steps, int step,
    T exhausted, T* basis, double* room, T* probe, T* norm
) {
    back = own(back, length), values = own(values, width), probe = own(probe, length);
    basis = own(basis, Index(rank + 1 + 2 * steps) * length), norm = own(norm);
    room = own(room, rank + 2 * steps * (steps + 1));
    const T guess = guess_of(values, rank);
    T* const images = basis + Index(rank + steps + 1) * length;
    T* const image = images + Index(step) * length;
    BLOCK_FOR(j, length) image[j] = back[j] / guess;
    __syncthreads();
    project_out(image, basis, rank, length, room, image);
    if (step == steps - 1) {
        const double square = largest_singular_value(images, steps, length, room);
        if (threadIdx.x == 0) *norm = values[rank] > 0 ? T(guess * sqrt(square)) : 1;
        return;
    }
    const int recent = step > 0 ? 2 : 1;
    T* const fresh = basis + Index(rank + step + 1) * length;
    project_out(image, fresh - Index(recent) * length, recent, length, room, fresh);
    T square = 0;
    BLOCK_FOR(j, length) square += fresh[j] * fresh[j];
    const T fresh_length = T(sqrt(over_block(Sum(), square)));
    const T scale = fresh_length > exhausted ? 1 / fresh_length : 0;
    BLOCK_FOR(j, length) {
        fresh[j] *= scale;
        probe[j] = fresh[j] / guess;
    }
}
