// What an RBM's training measures on its Markov chains. chains.py has the definitions.

// One warp for each chain. `out` has a row for each of the three changes and the two distances.
template <typename T>
__global__ void __launch_bounds__(THREADS) measure_chains(
    const T* fields, const T* v, const T* h, const T* old_v, const T* old_h, const T* da,
    const T* db, const T* from_nu, const T* from_mu, double* out, Index rows, Index compared,
    Index visible, Index hidden
) {
    WARP_FOR(i, rows) {
        double sums[5] = {};
        LANE_FOR(j, visible) {
            const Index at = i * visible + j;
            const T move = i < compared ? v[at] - old_v[at] : 0;
            sums[0] += v[at] * (fields[at] - from_nu[j]), sums[1] += v[at] * da[j];
            sums[3] += move * move;
        }
        LANE_FOR(j, hidden) {
            const Index at = i * hidden + j;
            const T move = i < compared ? h[at] - old_h[at] : 0;
            sums[0] -= h[at] * from_mu[j], sums[2] += h[at] * db[j];
            sums[4] += move * move;
        }
        UNROLLED_FOR(k, 5) {
            const double total = over_lanes<WARP>(Sum(), sums[k]);
            if (threadIdx.x % WARP == 0) out[k * rows + i] = total;
        }
    }
}

// One block, from the results of `measure_chains`.
template <typename T>
__global__ void __launch_bounds__(THREADS) shortenings(
    const double* measures, double limit, double bias_share, T* out, Index rows, Index compared
) {
    const auto sum = [=](int k, double center, bool squares) {
        double total = 0;
        BLOCK_FOR(i, rows) {
            const double x = measures[k * rows + i] - center;
            total += squares ? x * x : x;
        }
        return over_block(Sum(), total);
    };
    limit *= sqrt((1 + sum(3, 0, false) / compared) * (1 + sum(4, 0, false) / compared));
    ROLLED for (int k = 0; k < 3; ++k) {
        const double spread = sqrt(sum(k, sum(k, 0, false) / rows, true) / rows);
        const double reach = k ? bias_share * limit : limit;
        if (threadIdx.x == 0) out[k] = reach / Peak()(reach, spread);
    }
}

// One warp for each row.
template <typename T>
__global__ void __launch_bounds__(THREADS)
neighbour_weights(const T* products, T falloff, T* out, Index rows) {
    WARP_FOR(i, rows) {
        const auto distance = [=](Index j) {
            return products[i * (rows + 1)] + products[j * (rows + 1)] - 2 * products[i * rows + j];
        };
        double closeness = -1e30, total = 0;
        LANE_FOR(j, rows) if (j != i) closeness = Peak()(closeness, -double(distance(j)));
        const T nearest = fabs(over_lanes<WARP>(Peak(), closeness)) + 0.05;
        LANE_FOR(j, rows) {
            total += out[i * rows + j] = exp(-falloff * Peak()(distance(j) / nearest - 1, T(0)));
        }
        total = over_lanes<WARP>(Sum(), total);
        LANE_FOR(j, rows) out[i * rows + j] /= total;
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS) proposal_inputs(
    const T* fields, const T* bias, const T* chains, T least_gain, T gain_step, T sure, Index shift,
    Index first_guide, Index guides, Index count, T* out, Index targets, Index columns
) {
    GRID_FOR(at, (targets + guides) * columns) {
        const Index i = (at / columns + shift) % (targets + guides), j = at % columns;
        if (i < targets) {
            const T input = (fields[i * columns + j] + bias[j]) * (least_gain + gain_step * i);
            out[at] = input > sure ? sure : input < -sure ? -sure : input;
        } else {
            out[at] = chains[(first_guide + i - targets) % count * columns + j] > 0 ? sure : -sure;
        }
    }
}

// One warp for each chain.
template <typename T>
__global__ void __launch_bounds__(THREADS) accepted(
    const T* both, const double* log_p, const T* terms, const double* log_sums, Index first_guide,
    Index guides, Index count, unsigned key_low, unsigned key_high, Index first_row, T* out,
    Index rows, Index columns, Index components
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
