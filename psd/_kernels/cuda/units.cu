// Binary, Gaussian and Potts units, and the counter-based noise that drives them.

// Replaces each entry by `change(entry, column, odd)`, where `odd` is that place's random number.
template <typename T, typename Change>
__device__ void map_with_odds(
    const T* matrix, Index size, Index columns, unsigned key_low, unsigned key_high,
    Index first_row, T* out, Change change
) {
    PACK_FOR(at, size) {
        Pack<T> entries = load(matrix, at, size);
        Index row = first_row + at / columns, column = at % columns;
        UNROLLED_FOR(k, Pack<T>::SIZE) {
            const T odd = random_odd(unsigned(column), row_key(unsigned(row), key_low, key_high));
            entries.entry[k] = change(entries.entry[k], column, odd);
            if (++column == columns) column = 0, ++row;
        }
        store(out, at, size, entries);
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS) add_noise(
    const T* matrix, T amplitude, unsigned key_low, unsigned key_high, Index first_row, T* out,
    Index size, Index columns
) {
    const auto change = [=](T entry, Index, T odd) { return entry + centred(odd, amplitude); };
    map_with_odds(matrix, size, columns, key_low, key_high, first_row, out, change);
}

template <typename T>
__global__ void __launch_bounds__(THREADS) activate(
    const T* field, const T* bias, T gain, T off, bool draws, unsigned key_low, unsigned key_high,
    Index first_row, T* out, Index size, Index columns
) {
    const auto change = [=](T entry, Index column, T odd) {
        const T logit = gain * (entry + bias[column]);
        return draws ? (switches_on(logit, odd) ? 1 : off) : off + (1 - off) * logistic(logit);
    };
    map_with_odds(field, size, columns, key_low, key_high, first_row, out, change);
}

// The first half of a row takes the cosines of its pairs of random numbers, and the second the sines.
template <typename T>
__global__ void __launch_bounds__(THREADS) add_normal(
    const T* field, const T* bias, T gain, unsigned key_low, unsigned key_high, Index first_row,
    T* out, Index size, Index columns
) {
    const Index pairs = (columns + 1) / 2;
    GRID_FOR(at, size) {
        const Index column = at % columns, pair = column % pairs;
        const RowKey key = row_key(unsigned(first_row + at / columns), key_low, key_high);
        const T uniform = centred(T(random_odd(unsigned(pair), key)), T(0.5)) + T(0.5);
        const T turn = centred(T(random_odd(unsigned(pairs + pair), key)), T(1));
        const T radius = sqrt(-2 * log(uniform > 0 ? uniform : T(1) / ODD_RANGE));
        const T noise = radius * (column < pairs ? cospi(turn) : sinpi(turn));
        out[at] = gain * (field[at] + bias[column]) + noise;
    }
}

// One thread for each site.
template <typename T>
__global__ void __launch_bounds__(THREADS) draw_classes(
    const T* field, const T* bias, int q, T gain, unsigned key_low, unsigned key_high,
    Index first_row, int* out, Index size, Index sites
) {
    GRID_FOR(at, size) {
        const Index site = at % sites;
        const auto logit = [=](int k) { return gain * (field[at * q + k] + bias[site * q + k]); };
        T peak = logit(0), total = 0, running = 0;
        ROLLED for (int k = 1; k < q; ++k) peak = Peak()(peak, logit(k));
        ROLLED for (int k = 0; k < q; ++k) total += exp(logit(k) - peak);
        const RowKey key = row_key(unsigned(first_row + at / sites), key_low, key_high);
        const T level = part_of(T(random_odd(unsigned(site), key)), total);
        int chosen = 0;
        while (chosen < q - 1 && (running += exp(logit(chosen) - peak)) < level) ++chosen;
        out[at] = chosen;
    }
}

// One warp for each row.
template <typename T>
__global__ void __launch_bounds__(THREADS) softplus_sums(
    const T* field, const T* bias, T gain, double* out, Index rows, Index columns
) {
    WARP_FOR(row, rows) {
        const T* entries = field + row * columns;
        double total = 0;
        LANE_FOR(j, columns) total += softplus(gain * (entries[j] + bias[j]));
        total = over_lanes<WARP>(Sum(), total);
        if (threadIdx.x % WARP == 0) out[row] = total;
    }
}
