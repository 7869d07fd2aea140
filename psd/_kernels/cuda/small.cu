// Dense float64 algebra on small square matrices, by one block. At these sizes cuSOLVER is slower
// than the products around it, and reports a failure only to a host that waits for it.

// Two matrices and two vectors. They live in shared memory or, if they do not fit, in `spill`.
struct Workspace {
    int size;
    double *matrix, *basis, *values, *places;

    __device__ Workspace(int size, double* room)
        : size(size), matrix(room), basis(matrix + size * size), values(basis + size * size),
          places(values + size) {}
};

__device__ inline Workspace workspace(int size, double* spill) {
    __shared__ double room[SHARED_DOUBLES];
    return Workspace(size, spill ? own(spill, 2 * size * (size + 1)) : room);
}

// Sets the matrix to `entry(i, j)`, and the basis to the identity.
template <typename Entry>
__device__ void fill(const Workspace& work, Entry entry) {
    BLOCK_FOR(at, work.size * work.size) {
        const int i = at / work.size, j = at % work.size;
        work.matrix[at] = entry(i, j);
        work.basis[at] = i == j;
    }
    __syncthreads();
}

// Gaussian elimination on `gram + shift * diag(gram)` and on the identity. Row `i` of the basis,
// times `values[i]`, becomes row `i` of the inverse Cholesky factor; zeros for a lost pivot.
__device__ inline void invert_cholesky(const Workspace& work, double shift) {
    const int size = work.size;
    double* const least = work.places;
    BLOCK_FOR(i, size) {
        least[i] = shift * work.matrix[i * size + i];
        work.matrix[i * size + i] += least[i];
    }
    __syncthreads();
    for (int i = 0; i < size; ++i) {
        // Only later rows change, so one barrier for each pivot is enough.
        const double pivot = work.matrix[i * size + i];
        const double scale = pivot <= 0.5 * least[i] ? 0 : rsqrt(pivot);
        if (threadIdx.x == 0) work.values[i] = scale;
        BLOCK_FOR(at, (size - 1 - i) * size) {
            const int row = i + 1 + at / size, j = at % size;
            double* const target = j > i ? work.matrix : work.basis;
            const double weight = work.matrix[i * size + row] * scale * scale;
            target[row * size + j] -= weight * target[i * size + j];
        }
        __syncthreads();
    }
}

// Few threads for each pair of rows: all of them repeat the slow arithmetic of the angle.
constexpr int TEAM = 8;
constexpr int MAX_SWEEPS = 60;
// The squared length, beside entries of size 1, of a row that is no more than rounding noise.
constexpr double NEGLIGIBLE = 1e-36;

__device__ inline void rotate(double& p, double& q, double cosine, double sine) {
    const double turned = cosine * p - sine * q;
    q = sine * p + cosine * q;
    p = turned;
}

// Makes rows `p` and `q` orthogonal, and says whether they were not. The whole warp must call it.
__device__ inline bool orthogonalize_pair(
    const Workspace& work, bool is_pair, int p, int q, double tolerance
) {
    const int size = work.size, first = is_pair ? threadIdx.x % TEAM : size;
    double pp = 0, qq = 0, pq = 0;
    for (int j = first; j < size; j += TEAM) {
        const double a = work.matrix[p * size + j], b = work.matrix[q * size + j];
        pp += a * a, qq += b * b, pq += a * b;
    }
    pp = over_lanes<TEAM>(Sum(), pp);
    qq = over_lanes<TEAM>(Sum(), qq);
    pq = over_lanes<TEAM>(Sum(), pq);
    // False for NaN too, so a matrix that is not finite ends the sweeps at once.
    if (!(pq * pq > tolerance * tolerance * pp * qq && pp > NEGLIGIBLE && qq > NEGLIGIBLE)) {
        return false;
    }
    const double gap = (qq - pp) / 2;
    const double tangent = pq / (gap + copysign(sqrt(gap * gap + pq * pq), gap));
    const double cosine = rsqrt(1 + tangent * tangent), sine = cosine * tangent;
    for (int j = first; j < size; j += TEAM) {
        rotate(work.matrix[p * size + j], work.matrix[q * size + j], cosine, sine);
        rotate(work.basis[p * size + j], work.basis[q * size + j], cosine, sine);
    }
    return true;
}

// Every pair of rows once, as the rounds of a tournament. Says whether any row turned.
__device__ inline bool sweep(const Workspace& work, double tolerance) {
    const int pairs = (work.size + 1) / 2, rounds = 2 * pairs - 1;
    const int warp_start = threadIdx.x / WARP * (WARP / TEAM), team = threadIdx.x % WARP / TEAM;
    bool turned = false;
    for (int round = 0; round < rounds; ++round) {
        for (int first = warp_start; first < pairs; first += blockDim.x / TEAM) {
            const int pair = first + team, p = (round + pair) % rounds;
            const int q = pair == 0 ? rounds : (round + rounds - pair) % rounds;
            turned |= orthogonalize_pair(work, pair < pairs && q < work.size, p, q, tolerance);
        }
        __syncthreads();
    }
    return __syncthreads_or(turned);
}

// Hestenes's one-sided Jacobi method. The rows of the matrix turn until no cosine between them is
// above `tolerance`, and the basis turns along. `values` gets their lengths, and `places` each
// one's place in falling order. Returns the unit that the matrix and the values are now in, which
// is NaN if the matrix was not finite or the sweeps did not converge.
__device__ inline double orthogonalize_rows(const Workspace& work, double tolerance) {
    const int size = work.size;
    double peak = 0;
    BLOCK_FOR(at, size * size) peak = Peak()(peak, fabs(work.matrix[at]));
    peak = over_block(Peak(), peak);
    if (peak > 0) BLOCK_FOR(at, size * size) work.matrix[at] /= peak;
    __syncthreads();
    int sweeps = 0;
    while (sweeps < MAX_SWEEPS && sweep(work, tolerance)) ++sweeps;
    BLOCK_FOR(i, size) {
        double square = 0;
        const double* const row = work.matrix + i * size;
        for (int j = 0; j < size; ++j) square += row[j] * row[j];
        // A NaN has no place in an order, and the unit reports it.
        work.values[i] = square > 0 ? sqrt(square) : 0;
    }
    __syncthreads();
    BLOCK_FOR(i, size) {
        int place = 0;
        for (int j = 0; j < size; ++j) {
            place += work.values[j] > work.values[i] || (work.values[j] == work.values[i] && j < i);
        }
        work.places[i] = place;
    }
    __syncthreads();
    return propagate_nan(peak, sweeps < MAX_SWEEPS ? peak : sqrt(-1 - peak));
}

__device__ inline double largest_value(const Workspace& work) {
    double largest = 0;
    for (int i = 0; i < work.size; ++i) largest = Peak()(largest, work.values[i]);
    return largest;
}
