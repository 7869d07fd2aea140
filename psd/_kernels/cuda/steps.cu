// The passes of an optimizer step, on flat arrays. An absent array is a null pointer, and a
// `size` is that of one member of a stack.

template <typename T>
__global__ void __launch_bounds__(THREADS)
largest_magnitude(const T* x, Index size, double* partials, T* result) {
    x = own(x, size);
    T peak = 0;
    PACK_FOR(at, size) {
        const Pack<T> entries = load(x, at, size);
        UNROLLED_FOR(k, Pack<T>::SIZE) peak = Peak()(peak, fabs(entries.entry[k]));
    }
    over_grid(Peak(), peak, partials, result);
}

// The arrays to join, and where each starts in the result. A last one has only its start.
template <typename T>
struct Parts {
    struct {
        const T* data;
        Index start;
    } part[PARTS + 1];
};

template <typename T>
__global__ void __launch_bounds__(THREADS) concatenate(Parts<T> parts, T* out) {
    const auto part = parts.part[blockIdx.y];
    const Index size = parts.part[blockIdx.y + 1].start - part.start;
    PACK_FOR(at, size) store(out + part.start, at, size, load(part.data, at, size));
}

// Updates one pack of both moments. Gives the blend, and the damped root mean square if any.
template <typename T>
__device__ void push(
    Index at, Index size, const T* gradient, const T* momentum, const T* square,
    const History<T>& history, T* new_momentum, T* new_square, Pack<T>& blend, Pack<T>& divisor
) {
    const Pack<T> gradients = load(gradient, at, size);
    Pack<T> momenta = load(momentum, at, size), squares = load(square, at, size);
    UNROLLED_FOR(k, Pack<T>::SIZE) {
        const T entry = gradients.entry[k];
        blend.entry[k] = momentum ? push_momentum(entry, momenta.entry[k], history) : entry;
        if (square) {
            squares.entry[k] = push_square(entry, squares.entry[k], history);
            blend.entry[k] = propagate_nan(blend.entry[k], squares.entry[k]);
            divisor.entry[k] = damped_rms(squares.entry[k], history);
            if (history.relative_damping && !history.damping) {
                const T rms = divisor.entry[k] / history.gradient_scale;
                blend.entry[k] = without_stale(blend.entry[k], entry, rms);
            }
        }
    }
    store(new_momentum, at, size, momenta);
    store(new_square, at, size, squares);
}

// One parameter's arrays, and the blocks that serve them.
template <typename T>
struct Row {
    const T *gradient, *param, *momentum, *square;
    T *out, *new_momentum, *new_square;
    Index size, first_block, blocks;
};

// It travels among a kernel's arguments, so nothing is uploaded.
template <typename T>
struct Table {
    Row<T> rows[TABLE_ROWS];
};

template <typename T>
__global__ void __launch_bounds__(THREADS) diagonal_step(
    Table<T> table, History<T> history, T keep, T rate, double* partials, T* peaks
) {
    int number = 0;
    while (table.rows[number].first_block + table.rows[number].blocks <= blockIdx.x) ++number;
    const Row<T> row = table.rows[number];
    const Index size = row.size, block = blockIdx.x - row.first_block;
    T peak = 0;
    SHARED_PACK_FOR(at, size, block, row.blocks) {
        Pack<T> entries = load(row.param, at, size), blend, divisor = {};
        push(at, size, row.gradient, row.momentum, row.square, history, row.new_momentum,
             row.new_square, blend, divisor);
        UNROLLED_FOR(k, Pack<T>::SIZE) {
            if (row.square) blend.entry[k] *= reciprocal(divisor.entry[k]);
            entries.entry[k] = moved(entries.entry[k], blend.entry[k], keep, rate);
            peak = Peak()(peak, fabs(entries.entry[k]));
        }
        store(row.out, at, size, entries);
    }
    over_grid(Peak(), peak, partials, peaks, number, block, row.blocks);
}

// `sums` gets each member's sum of roots, and its count of zeros in the gradient.
template <typename T>
__global__ void __launch_bounds__(THREADS) sum_roots(
    const T* gradient, const T* square, const T* unit, const T* gradient_peak, History<T> history,
    Index size, double* partials, T* sums
) {
    gradient = own(gradient, size), square = own(square, size);
    if (unit) in_new_unit(*own(unit), *own(gradient_peak), history);
    T roots = 0, zeros = 0;
    PACK_FOR(at, size) {
        const Pack<T> entries = load(gradient, at, size), squares = load(square, at, size);
        UNROLLED_FOR(k, Pack<T>::SIZE) if (at + k < size) {
            const T pushed = push_square(entries.entry[k], squares.entry[k], history);
            roots += sqrt(damped_rms(pushed, history));
            zeros += entries.entry[k] == 0;
        }
    }
    over_grid(Sum(), roots, partials, sums, 2 * blockIdx.y);
    over_grid(Sum(), zeros, partials, sums, 2 * blockIdx.y + 1);
}

template <typename T>
__global__ void __launch_bounds__(THREADS) precondition(
    const T* gradient, const T* momentum, const T* square, const T* unit, const T* gradient_peak,
    History<T> history, const T* sums, T* scaled, T* scale, T* new_momentum, T* new_square,
    T* new_unit, Index size, double* partials, T* result
) {
    gradient = own(gradient, size), momentum = own(momentum, size), square = own(square, size);
    new_momentum = own(new_momentum, size), new_square = own(new_square, size);
    scaled = own(scaled, size), scale = own(scale, size), sums = own(sums, 2);
    if (unit) {
        const T next = in_new_unit(*own(unit), *own(gradient_peak), history);
        if (blockIdx.x == 0 && threadIdx.x == 0) *own(new_unit) = next;
    }
    const T root_scale = sqrt(history.gradient_scale);
    const T least = sums ? least_root(sums[0] / size, sums[1] / size, history) : 0;
    T peak = 0;
    PACK_FOR(at, size) {
        Pack<T> blend, factor = {};
        push(at, size, gradient, momentum, square, history, new_momentum, new_square,
             blend, factor);
        UNROLLED_FOR(k, Pack<T>::SIZE) {
            if (square) {
                factor.entry[k] = root_scale * reciprocal(sqrt(factor.entry[k]) + least);
                blend.entry[k] *= factor.entry[k];
            }
            peak = Peak()(peak, fabs(blend.entry[k]));
        }
        store(scale, at, size, factor);
        store(scaled, at, size, blend);
    }
    over_grid(Peak(), peak, partials, result);
}

// The end of a descent, entry by entry. With a parameter it moves that and keeps the peak; without
// one it gives the direction itself and keeps the sum of squares, which needs float64's range.
template <typename T>
struct Descent {
    bool has_param, has_scale;
    T factor, keep, rate, peak = 0;
    double total = 0;

    __device__ T operator()(T param, T direction, T scale) {
        if (has_scale) direction *= scale;
        const T entry = has_param ? moved(param, factor * direction, keep, rate) : direction;
        if (has_param) peak = Peak()(peak, fabs(entry));
        else total += double(entry) * entry;
        return entry;
    }

    __device__ void report(double* new_squares, double* partials, T* result) const {
        if (has_param) over_grid(Peak(), peak, partials, result);
        else over_grid(Sum(), total, partials, new_squares);
    }
};

template <typename T>
__device__ T own_factor(const T* fade, const double* squares) {
    return T(step_factor(fade ? *own(fade) : 1, squares ? *own(squares) : 1));
}

// A weight that was computed on the device stays there, in `device_weight`. `out` may be an input.
template <typename T>
__global__ void __launch_bounds__(THREADS) descend(
    const T* param, const T* dense, const T* scale, T weight, const T* device_weight, const T* fade,
    const double* squares, T keep, T rate, T* out, double* new_squares, Index size,
    double* partials, T* result
) {
    param = own(param, size), dense = own(dense, size);
    scale = own(scale, size), out = own(out, size);
    if (device_weight) weight = *own(device_weight);
    Descent<T> descent = {param != nullptr, scale != nullptr, own_factor(fade, squares), keep, rate};
    PACK_FOR(at, size) {
        const Pack<T> params = load(param, at, size), scales = load(scale, at, size);
        Pack<T> entries = load(dense, at, size);
        UNROLLED_FOR(k, Pack<T>::SIZE) {
            entries.entry[k] = descent(params.entry[k], weight * entries.entry[k], scales.entry[k]);
        }
        store(out, at, size, entries);
    }
    descent.report(new_squares, partials, result);
}

template <typename T>
__global__ void __launch_bounds__(THREADS) fading(
    const T* gradient_peak, const T* peaks, T decay, T hold, T fall, T least, T* out, T* new_peaks
) {
    if (threadIdx.x) return;
    gradient_peak = own(gradient_peak), peaks = own(peaks, 2), new_peaks = own(new_peaks, 2);
    const T recent = decay * peaks[0] + (1 - decay) * *gradient_peak;
    const T reference = Peak()(recent, hold * peaks[1] - fall * *gradient_peak);
    const T fade = 2 * recent < reference ? 2 * recent / reference : 1;
    *own(out) = fade > least ? fade : 0;
    new_peaks[0] = recent;
    new_peaks[1] = reference;
}

// Copies ROWS rows of a factor from `top`, and DEPTH columns from `first`, padded with zeros.
template <int ROWS, int DEPTH, typename T>
__device__ void stage(
    T (*tile)[DEPTH + 1], Strided<T> factor, Index top, Index rows, int first, int rank
) {
    UNROLLED_FOR(turn, ROWS * DEPTH / THREADS) {
        const int at = turn * THREADS + threadIdx.x, i = at / DEPTH, k = at % DEPTH;
        tile[i][k] = top + i < rows && first + k < rank ? factor(top + i, first + k) : 0;
    }
}

// As `descend`, with `left @ right.T` added in registers, so that it never passes through memory.
// A warp owns some rows of a tile, and its lanes run along them.
template <typename T>
__global__ void __launch_bounds__(THREADS) descend_low_rank(
    const T* param, const T* dense, const T* scale, T weight, const T* device_weight, const T* fade,
    const double* squares, T keep, T rate, T* out, double* new_squares, Strided<T> left,
    Strided<T> right, Index rows, Index columns, int rank, double* partials, T* result
) {
    constexpr int DEPTH = 128 / sizeof(T);
    constexpr int DOWN = TILE_ROWS / (THREADS / WARP), ACROSS = TILE_COLUMNS / WARP;
    // The spare column puts consecutive rows in different banks.
    __shared__ T lefts[TILE_ROWS][DEPTH + 1];
    __shared__ T rights[TILE_COLUMNS][DEPTH + 1];
    param = own(param, rows * columns), dense = own(dense, rows * columns);
    scale = own(scale, rows * columns), out = own(out, rows * columns);
    if (device_weight) weight = *own(device_weight);
    Descent<T> descent = {param != nullptr, scale != nullptr, own_factor(fade, squares), keep, rate};
    const int lane = threadIdx.x % WARP, own_row = threadIdx.x / WARP * DOWN;
    const Index per_row = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
    for (Index tile = blockIdx.x; tile / per_row * TILE_ROWS < rows; tile += gridDim.x) {
        const Index top = tile / per_row * TILE_ROWS, start = tile % per_row * TILE_COLUMNS;
        T sums[DOWN][ACROSS] = {};
        for (int first = 0; first < rank; first += DEPTH) {
            stage<TILE_ROWS, DEPTH>(lefts, left, top, rows, first, rank);
            stage<TILE_COLUMNS, DEPTH>(rights, right, start, columns, first, rank);
            __syncthreads();
            _Pragma("unroll 4") for (int k = 0; k < DEPTH; ++k) {
                UNROLLED_FOR(i, DOWN) UNROLLED_FOR(j, ACROSS) {
                    sums[i][j] += lefts[own_row + i][k] * rights[j * WARP + lane][k];
                }
            }
            __syncthreads();
        }
        UNROLLED_FOR(i, DOWN) {
            const Index row = top + own_row + i, at = row * columns + start + lane;
            const Index count = row < rows ? columns - start - lane : 0;
            // All loads come before the first store, so that they are in flight together.
            T params[ACROSS] = {}, entries[ACROSS] = {}, scales[ACROSS] = {};
            UNROLLED_FOR(j, ACROSS) if (j * WARP < count) {
                entries[j] = dense[at + j * WARP];
                if (param) params[j] = param[at + j * WARP];
                if (scale) scales[j] = scale[at + j * WARP];
            }
            UNROLLED_FOR(j, ACROSS) if (j * WARP < count) {
                const T direction = weight * entries[j] + sums[i][j];
                out[at + j * WARP] = descent(params[j], direction, scales[j]);
            }
        }
    }
    descent.report(new_squares, partials, result);
}
