// Patches and pooling on images of shape (N, H, W, C). Neighbouring threads take neighbouring
// channels. Both adjoints are gathers, so they need no atomics and sum in a fixed order.

struct Axis {
    int length, size, stride, padding, positions;
};

struct Window {
    Axis rows, columns;
};

struct Range {
    int first, end;
};

// The pixel under tap 0.
__device__ inline int origin(Axis axis, int position) {
    return position * axis.stride - axis.padding;
}

// The taps that fall inside the image.
__device__ inline Range reach(Axis axis, int position) {
    const int start = origin(axis, position);
    return {max(-start, 0), min(axis.size, axis.length - start)};
}

// The positions at which the window covers a pixel.
__device__ inline Range covers(Axis axis, int pixel) {
    const int padded = pixel + axis.padding;
    return {max(padded - axis.size + axis.stride, 0) / axis.stride,
            min(padded / axis.stride + 1, axis.positions)};
}

__device__ inline int real_pixels(Window window, int y, int x) {
    const Range down = reach(window.rows, y), across = reach(window.columns, x);
    return (down.end - down.first) * (across.end - across.first);
}

// An entry's coordinates in an array of shape (N, height, width, channels).
struct Place {
    Index image;
    int y, x, channel;

    __device__ Place(Index at, int height, int width, int channels)
        : image(at / channels / width / height), y(int(at / channels / width % height)),
          x(int(at / channels % width)), channel(int(at % channels)) {}
};

// One warp for each patch. A row of its taps is consecutive in both arrays.
template <typename T>
__global__ void __launch_bounds__(THREADS)
im2col(const T* images, Window window, T* out, Index patches, int channels) {
    const Axis rows = window.rows, columns = window.columns;
    const int run = columns.size * channels, line = columns.length * channels;
    WARP_FOR(patch, patches) {
        const Place place(patch, rows.positions, columns.positions, 1);
        const int top = origin(rows, place.y), left = origin(columns, place.x) * channels;
        for (int row = 0; row < rows.size; ++row) {
            const bool is_row = top + row >= 0 && top + row < rows.length;
            const Index start = (place.image * rows.length + top + row) * line + left;
            _Pragma("unroll 4") for (int j = threadIdx.x % WARP; j < run; j += WARP) {
                const bool is_pixel = is_row && left + j >= 0 && left + j < line;
                out[(patch * rows.size + row) * run + j] = is_pixel ? images[start + j] : 0;
            }
        }
    }
}

// Sets each pixel to the sum of `share(position, tap, channel, y, x)` over the windows on it.
template <typename T, typename Share>
__device__ void gather(Window window, T* out, Index size, int channels, Share share) {
    const Axis rows = window.rows, columns = window.columns;
    GRID_FOR(at, size) {
        const Place pixel(at, rows.length, columns.length, channels);
        const Range down = covers(rows, pixel.y), across = covers(columns, pixel.x);
        T total = 0;
        ROLLED for (int y = down.first; y < down.end; ++y) {
            ROLLED for (int x = across.first; x < across.end; ++x) {
                const Index position = (pixel.image * rows.positions + y) * columns.positions + x;
                const int row = pixel.y - origin(rows, y), column = pixel.x - origin(columns, x);
                total += share(position, row * columns.size + column, pixel.channel, y, x);
            }
        }
        out[at] = total;
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS)
col2im(const T* patches, Window window, T* out, Index size, int channels) {
    const int taps = window.rows.size * window.columns.size;
    gather(window, out, size, channels, [=](Index position, int tap, int channel, int, int) {
        return patches[(position * taps + tap) * channels + channel];
    });
}

// Maxima and their taps or, without `winners`, means. The first of equals wins, and so does a NaN.
// A convolution also leaves its bias and its ReLU to this pass.
template <typename T>
__global__ void __launch_bounds__(THREADS) pool(
    const T* images, Window window, const T* bias, bool rectifies, unsigned* winners, T* out,
    Index size, int channels
) {
    const Axis rows = window.rows, columns = window.columns;
    GRID_FOR(at, size) {
        const Place place(at, rows.positions, columns.positions, channels);
        const Range down = reach(rows, place.y), across = reach(columns, place.x);
        T total = 0, best = 0;
        int winner = -1;
        ROLLED for (int row = down.first; row < down.end; ++row) {
            const Index line = place.image * rows.length + origin(rows, place.y) + row;
            for (int column = across.first; column < across.end; ++column) {
                const Index pixel = line * columns.length + origin(columns, place.x) + column;
                const T entry = images[pixel * channels + place.channel];
                total += entry;
                if (winner < 0 || (best == best && !(entry <= best))) {
                    best = entry, winner = row * columns.size + column;
                }
            }
        }
        T result = winners ? best : total / real_pixels(window, place.y, place.x);
        if (bias) result += bias[place.channel];
        out[at] = rectifies ? gated(result, result) : result;
        if (winners) winners[at] = winner;
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS) unpool(
    const T* gradient, Window window, const unsigned* winners, T* out, Index size, int channels
) {
    gather(window, out, size, channels, [=](Index position, int tap, int channel, int y, int x) {
        const Index at = position * channels + channel;
        if (!winners) return gradient[at] / real_pixels(window, y, x);
        return winners[at] == unsigned(tap) ? gradient[at] : T(0);
    });
}
