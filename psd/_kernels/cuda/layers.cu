// A network's activations and loss.

// The activation of `(x - center) * scale + shift` or, given a gradient, that times its slope.
template <typename T>
__global__ void __launch_bounds__(THREADS) activation(
    const T* x, int kind, const T* shift, const T* scale, const T* center, const T* gradient,
    T* out, Index size, int channels
) {
    GRID_FOR(at, size) {
        const int channel = int(at % channels);
        const T scaled = (x[at] - (center ? center[channel] : 0)) * (scale ? scale[channel] : 1);
        const Activated<T> result = activated(scaled + (shift ? shift[channel] : 0), kind);
        out[at] = gradient ? gradient[at] * result.slope : result.value;
    }
}

// One warp for each row.
template <typename T>
__global__ void __launch_bounds__(THREADS) cross_entropy(
    const T* logits, const Index* classes, T* losses, T* out, Index rows, Index columns
) {
    WARP_FOR(row, rows) {
        const T* own = logits + row * columns;
        T peak = own[0];
        LANE_FOR(j, columns) peak = Peak()(peak, own[j]);
        peak = T(over_lanes<WARP>(Peak(), peak));
        double total = 0, others = 0;
        LANE_FOR(j, columns) {
            const T weight = exp(own[j] - peak);
            total += weight, others += j == classes[row] ? 0 : weight;
        }
        total = over_lanes<WARP>(Sum(), total), others = over_lanes<WARP>(Sum(), others);
        LANE_FOR(j, columns) {
            out[row * columns + j] = (j == classes[row] ? T(-others) : exp(own[j] - peak)) / T(total);
            if (j == classes[row]) losses[row] = T(log1p(total - 1)) + (peak - own[j]);
        }
    }
}
