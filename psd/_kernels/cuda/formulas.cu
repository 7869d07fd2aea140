// The twins of formulas.py, name for name.

template <typename T>
struct History {
    T momentum_decay, from_momentum, from_gradient;
    T square_decay, square_gain, square_correction, damping, relative_damping;
    T gradient_scale, smallest;
};

constexpr float ODD_RANGE = 2147483648.0f;
constexpr double STALE = 0.06;

template <typename T>
__device__ T flushed(T moment, const History<T>& history) {
    return fabs(moment) <= history.smallest ? 0 : moment;
}

// Updates `momentum`, and returns the blend.
template <typename T>
__device__ T push_momentum(T gradient, T& momentum, const History<T>& history) {
    momentum = flushed(history.momentum_decay * momentum + gradient, history);
    return history.from_momentum * momentum + history.from_gradient * gradient;
}

template <typename T>
__device__ T push_square(T gradient, T square, const History<T>& history) {
    const T scaled = history.gradient_scale * gradient;
    return flushed(history.square_decay * square + history.square_gain * scaled * scaled, history);
}

// Changes `history`, and returns the new unit.
template <typename T>
__device__ T in_new_unit(T unit, T gradient_peak, History<T>& history) {
    const T carried = sqrt(history.square_decay) * unit;
    unit = Peak()(Peak()(gradient_peak, carried), history.smallest);
    history.square_decay = (carried / unit) * (carried / unit);
    history.gradient_scale = 1 / unit;
    return unit;
}

template <typename T>
__device__ T damped_rms(T square, const History<T>& history) {
    return history.damping + sqrt(history.square_correction * square);
}

template <typename T>
__device__ T least_root(T mean_root, T idle, const History<T>& history) {
    const T square = idle * idle, tenth = square * square * square * square * square;
    return history.relative_damping * (mean_root + (history.damping ? 0 : 2) * tenth);
}

template <typename T>
__device__ T without_stale(T blend, T gradient, T rms) {
    return gradient == 0 && fabs(blend) <= T(STALE) * rms ? 0 : blend;
}

template <typename T>
__device__ T reciprocal(T divisor) {
    return divisor > 0 ? 1 / divisor : 0;
}

template <typename T>
__device__ T propagate_nan(T value, T source) {
    return value + 0 * source;
}

__device__ inline double step_factor(double fade, double squares) {
    return propagate_nan(fade * reciprocal(sqrt(squares)), squares);
}

template <typename T>
__device__ T moved(T param, T direction, T keep, T rate) {
    return keep * param - rate * direction;
}

template <typename T>
__device__ T gated(T value, T gate) {
    return gate <= 0 ? 0 : value;
}

enum Kind { IDENTITY, RELU, GELU, SILU, LOGISTIC, TANH };

template <typename T>
struct Activated {
    T value, slope;
};

template <typename T>
__device__ Activated<T> activated(T x, int kind) {
    if (kind == IDENTITY) return {x, 1};
    if (kind == RELU) return {gated(x, x), gated(T(1), x)};
    if (kind == TANH) return {tanh(x), 4 / (2 + exp(2 * x) + exp(-2 * x))};
    T below, density;
    if (kind == GELU) {
        below = erfc(T(-0.7071067811865476) * x) / 2;
        density = exp(-x * x / 2) * T(0.3989422804014327);
    } else {
        below = 1 / (1 + exp(-x));
        density = below / (1 + exp(x));
    }
    if (kind == LOGISTIC) return {below, density};
    return {x * below, below + x * density};
}

__device__ inline unsigned scramble(unsigned counter, unsigned salt) {
    unsigned bits = (counter ^ counter >> 16) * 0x21F0AAADu;
    bits = (bits ^ bits >> 15 ^ salt) * 0x735A2D97u;
    return bits ^ bits >> 15;
}

struct RowKey {
    unsigned offset, salt;
};

__device__ inline RowKey row_key(unsigned row, unsigned key_low, unsigned key_high) {
    return {scramble(row + key_low, key_high), scramble(row + key_high, key_low)};
}

__device__ inline unsigned random_odd(unsigned column, RowKey key) {
    return scramble(column + key.offset, key.salt) >> 1 | 1;
}

template <typename T>
__device__ T centred(T odd, T amplitude) {
    return odd * (2 * amplitude / ODD_RANGE) - amplitude;
}

template <typename T>
__device__ T part_of(T odd, T total) {
    return odd / ODD_RANGE * total;
}

template <typename T>
__device__ T logistic(T logit) {
    return 1 / (1 + exp(-logit));
}

template <typename T>
__device__ bool switches_on(T logit, T odd) {
    return odd * (1 + exp(-logit)) <= ODD_RANGE;
}

// The two parts, joined: here a logarithm is cheap.
template <typename T>
__device__ T softplus(T logit) {
    return (logit > 0 ? logit : 0) + log1p(exp(-fabs(logit)));
}
