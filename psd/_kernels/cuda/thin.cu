// Factorisations of tall matrices through their Gram matrix, which is kept in float64.

// The Gram matrices of `count` interleaved sets of rows. A block sums one tile of one of them.
template <typename T>
__global__ void __launch_bounds__(THREADS)
gram_parts(Strided<T> tall, Index rows, int size, int count, double* parts) {
    constexpr int WARPS = THREADS / WARP, DOWN = WARP / WARPS;
    __shared__ double lefts[WARP][WARP];
    __shared__ double rights[WARP][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    parts = own(parts, Index(count) * size * size);
    const int tiles = (size + WARP - 1) / WARP;
    for (int task = blockIdx.x; task < count * tiles * tiles; task += gridDim.x) {
        const int part = task % count, tile = task / count;
        const int top = tile / tiles * WARP, column = tile % tiles * WARP + lane;
        double sums[DOWN] = {};
        for (Index first = part * WARP; first < rows; first += count * WARP) {
            UNROLLED_FOR(turn, DOWN) {
                const int k = turn * WARPS + warp;
                const bool is_row = first + k < rows;
                lefts[k][lane] = is_row && top + lane < size ? tall(first + k, top + lane) : 0;
                rights[k][lane] = is_row && column < size ? tall(first + k, column) : 0;
            }
            __syncthreads();
            UNROLLED_FOR(k, WARP) UNROLLED_FOR(i, DOWN) {
                sums[i] += lefts[k][warp * DOWN + i] * rights[k][lane];
            }
            __syncthreads();
        }
        UNROLLED_FOR(i, DOWN) {
            const int row = top + warp * DOWN + i;
            const Index at = (Index(part) * size + row) * size + column;
            if (row < size && column < size) parts[at] = sums[i];
        }
    }
}

__device__ inline Workspace summed(const double* parts, int count, int size, double* spill) {
    parts = own(parts, Index(count) * size * size);
    const Workspace work = workspace(size, spill);
    fill(work, [=](int i, int j) {
        double total = 0;
        _Pragma("unroll 8") for (Index part = 0; part < count; ++part) {
            total += parts[(part * size + i) * size + j];
        }
        return total;
    });
    return work;
}

// `factor = inv(L).T`, for `L L.T = gram + shift * diag(gram)`.
template <typename T>
__global__ void __launch_bounds__(WIDE_THREADS, 1) cholesky_factor(
    const double* parts, int count, int size, double* spill, double shift, double* factor
) {
    const Workspace work = summed(parts, count, size, spill);
    invert_cholesky(work, shift);
    factor = own(factor, size * size);
    BLOCK_FOR(at, size * size) {
        const int i = at / size, j = at % size;
        factor[j * size + i] = work.basis[at] * work.values[i];
    }
}

// Far below the rounding of float32, the only dtype whose Gram matrix is factored.
constexpr double GRAM_TOLERANCE = 1e-9;

// The singular values, falling, and `V` of a matrix with this Gram matrix, and `factor = V / s`.
template <typename T>
__global__ void __launch_bounds__(WIDE_THREADS, 1) gram_factors(
    const double* parts, int count, int size, double* spill, double resolution, double* factor,
    T* values, T* right
) {
    const Workspace work = summed(parts, count, size, spill);
    const double unit = orthogonalize_rows(work, GRAM_TOLERANCE);
    const double least = resolution * sqrt(unit * largest_value(work)) + 1e-300;
    factor = own(factor, size * size), values = own(values, size), right = own(right, size * size);
    BLOCK_FOR(at, size * size) {
        const int i = at / size, j = at % size, place = int(work.places[i]);
        const double value = sqrt(unit * work.values[i]);
        if (j == 0) values[place] = T(value);
        right[j * size + place] = T(propagate_nan(work.basis[at], unit));
        factor[j * size + place] = work.basis[at] / Peak()(least, value);
    }
}

// `square = left diag(values) right.T`, to the precision of float64.
template <typename T>
__global__ void __launch_bounds__(WIDE_THREADS, 1)
square_svd(Strided<T> square, int size, double* spill, T* left, T* values, T* right) {
    constexpr double EPS = 2.220446049250313e-16;
    const Workspace work = workspace(size, spill);
    fill(work, [=](int i, int j) { return double(square(j, i)); });
    // A tighter tolerance could be lost in the rounding of the dot products.
    const double unit = orthogonalize_rows(work, (4 + sqrt(double(size))) * EPS);
    left = own(left, size * size), values = own(values, size), right = own(right, size * size);
    BLOCK_FOR(at, size * size) {
        const int i = at / size, j = at % size, place = int(work.places[i]);
        if (j == 0) values[place] = T(unit * work.values[i]);
        const double entry = propagate_nan(work.matrix[at], unit);
        left[j * size + place] = T(entry / Peak()(EPS, work.values[i]));
        right[j * size + place] = T(propagate_nan(work.basis[at], unit));
    }
}

// `out = tall @ factor`, summed in float64: the factor may be as ill-conditioned as the matrix.
template <typename T>
__global__ void __launch_bounds__(THREADS)
transform(Strided<T> tall, const double* factor, Index rows, int size, T* out) {
    factor = own(factor, size * size), out = own(out, rows * size);
    GRID_FOR(at, rows * size) {
        const Index i = at / size, j = at % size;
        double total = 0;
        _Pragma("unroll 8") for (int k = 0; k < size; ++k) {
            total += tall(i, k) * factor[k * size + j];
        }
        out[at] = T(total);
    }
}
