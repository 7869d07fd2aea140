// The twins of chains.py. A warp fills each row of `out`.

// A chain's three changes of energy, and its two layers' squared distances from the last step.
template <typename T>
__global__ void __launch_bounds__(THREADS) measure_chains(
    const T* fields, const T* v, const T* h, const T* old_v, const T* old_h, const T* da,
    const T* db, const T* from_nu, const T* from_mu, Index compared, Index hidden, Index visible,
    T* out, Index rows, Index columns
) {
    WARP_FOR(i, rows) {
        T sums[5] = {};
        LANE_FOR(j, visible) {
            const T state = v[i * visible + j];
            const T move = i < compared ? state - old_v[i * visible + j] : 0;
            sums[0] += state * (fields[i * visible + j] - from_nu[j]);
            sums[1] += state * da[j], sums[3] += move * move;
        }
        LANE_FOR(j, hidden) {
            const T state = h[i * hidden + j];
            const T move = i < compared ? state - old_h[i * hidden + j] : 0;
            sums[0] -= state * from_mu[j];
            sums[2] += state * db[j], sums[4] += move * move;
        }
        UNROLLED_FOR(k, 5) {
            const T total = over_lanes<WARP>(Sum(), sums[k]);
            if (threadIdx.x % WARP == 0) out[i * columns + k] = total;
        }
    }
}

// The whole block fills the one row, from the results of `measure_chains`.
template <typename T>
__global__ void __launch_bounds__(THREADS) shortenings(
    const T* measures, Index chains, Index compared, double limit, double bias_share, T* out,
    Index rows, Index columns
) {
    const auto sum = [=](int k, double center = 0, bool squares = false) {
        double total = 0;
        BLOCK_FOR(i, chains) {
            const double x = measures[5 * i + k] - center;
            total += squares ? x * x : x;
        }
        return over_block(Sum(), total);
    };
    limit *= sqrt((1 + sum(3) / compared) * (1 + sum(4) / compared));
    ROLLED for (int k = 0; k < rows * columns; ++k) {
        const double spread = sqrt(sum(k, sum(k) / chains, true) / chains);
        const double reach = k ? bias_share * limit : limit;
        if (threadIdx.x == 0) out[k] = reach / Peak()(reach, spread);
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS)
neighbour_weights(const T* products, T falloff, T* out, Index rows, Index columns) {
    WARP_FOR(i, rows) {
        const auto distance = [=](Index j) {
            return products[i * (rows + 1)] + products[j * (rows + 1)] - 2 * products[i * rows + j];
        };
        double closeness = -1e30, total = 0;
        LANE_FOR(j, columns) if (j != i) closeness = Peak()(closeness, -double(distance(j)));
        const T nearest = fabs(over_lanes<WARP>(Peak(), closeness)) + 0.05;
        LANE_FOR(j, columns) {
            total += out[i * columns + j] = exp(-falloff * Peak()(distance(j) / nearest - 1, T(0)));
        }
        total = over_lanes<WARP>(Sum(), total);
        LANE_FOR(j, columns) out[i * columns + j] /= total;
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS) proposal_inputs(
    const T* fields, const T* bias, const T* chains, Index first_guide, Index guides, Index count,
    T least_gain, T gain_step, T sure, Index shift, T* out, Index rows, Index columns
) {
    WARP_FOR(row, rows) {
        const Index i = (row + shift) % rows, guide = i - (rows - guides);
        LANE_FOR(j, columns) {
            const T input = guide < 0
                ? (fields[i * columns + j] + bias[j]) * (least_gain + gain_step * i)
                : chains[(first_guide + guide) % count * columns + j] > 0 ? sure : -sure;
            out[row * columns + j] = input > sure ? sure : input < -sure ? -sure : input;
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS) accepted(
    const T* both, const double* log_p, const T* terms, const double* log_sums, Index components,
    Index first_guide, Index guides, Index count, unsigned key_low, unsigned key_high,
    Index first_row, T* out, Index rows, Index columns
) {
    const auto log_ratio = [=](Index i) {
        const auto term = [=](Index k) { return terms[i * components + k] - T(log_sums[k]); };
        T peak = term(0);
        LANE_FOR(k, components) peak = Peak()(peak, term(k));
        peak = over_lanes<WARP>(Peak(), peak);
        double total = 0;
        LANE_FOR(k, components) total += exp(term(k) - peak);
        return log_p[i] - peak - log(over_lanes<WARP>(Sum(), total));
    };
    WARP_FOR(i, rows) {
        const double odd = random_odd(0, row_key(unsigned(first_row + i), key_low, key_high));
        const double log_odds = log_ratio(rows + i) - log_ratio(i);
        const bool is_free = (first_row + i + count - first_guide) % count >= guides;
        const Index source = is_free && switches_on(log_odds, odd) ? rows + i : i;
        LANE_FOR(j, columns) out[i * columns + j] = both[source * columns + j];
    }
}
