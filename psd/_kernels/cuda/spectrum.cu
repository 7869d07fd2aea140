// The twins of ../spectrum.py. Every thread repeats the short sums, which spares it a barrier.

template <typename T>
__global__ void __launch_bounds__(THREADS) drop_noise(
    const T* values, const T* vectors, T relative, T absolute, T* new_values, T* new_vectors,
    Index size, int width
) {
    values = own(values, width), new_values = own(new_values, width);
    vectors = own(vectors, size), new_vectors = own(new_vectors, size);
    const T unit = values[0] > 0 ? values[0] : 1;
    T squares = 0;
    _Pragma("unroll 4") for (int j = 0; j < width; ++j) {
        squares += values[j] / unit * (values[j] / unit);
    }
    const T cutoff = relative * sqrt(squares) + absolute;
    GRID_FOR(at, size) {
        const T value = values[at % width], kept = value / unit > cutoff;
        new_vectors[at] = vectors[at] * kept;
        if (at < width) new_values[at] = value * kept;
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS) low_rank_term(
    const T* left, const T* image, const T* values, const T* residual_norm, T stabilizer, int rank,
    T* result, T* out, Index size, int width
) {
    left = own(left, size), image = own(image, size), out = own(out, size);
    values = own(values, width), residual_norm = own(residual_norm), result = own(result);
    T total = 0;
    for (int j = 0; j < rank; ++j) total += values[j];
    const T weight = total * T(values[rank] > 0) / (*residual_norm + stabilizer * values[0]);
    GRID_FOR(at, size) {
        out[at] = total * left[at] - weight * image[at];
        if (at == 0) *result = weight;
    }
}
