// Enough of CUDA to run the kernels on the host. Each thread of a block is a fiber.
//
// A warp runs as far as it can before the next one starts, so a missing barrier gives a wrong
// result; and shared memory starts as NaN in every block. Blocks run one after another.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(...)

struct Dimension {
    unsigned x, y;
};
static Dimension threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

enum State { AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
    jmp_buf context;
    State state;
    int line;  // of the barrier or shuffle at which it waits
    double mail[2];
    unsigned shuffles;
};

constexpr int MAX_THREADS = 1024, STACK_BYTES = 65536 + 256;
static Fiber fibers[MAX_THREADS];
static jmp_buf scheduler;
static void (*body)(void**);
static void** arguments;
static unsigned started;
static long block_number;
static bool votes, outcome;

// Unlike swapcontext, these make no system call.
__attribute__((noinline)) static void wait(State state, int line) {
    Fiber& self = fibers[threadIdx.x];
    self.state = state, self.line = line;
    if (!_setjmp(self.context)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].context, 1);
}

static void live() {
    for (;;) wait(DONE, 0), body(arguments);
}

__attribute__((noinline)) static void start(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES), context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, live, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static bool agree(unsigned first, unsigned count) {
    for (unsigned i = first; i < first + count; ++i) {
        const Fiber &one = fibers[first], &other = fibers[i];
        if (one.state != other.state || one.line != other.line) return false;
    }
    return true;
}

// False if threads wait at different places, which a GPU does not define.
static bool run_block(bool backwards) {
    ++block_number;
    for (unsigned i = 0; i < blockDim.x; ++i) fibers[i].shuffles = 0;
    do {
        for (unsigned turn = 0; turn < blockDim.x; turn += 32) {
            const unsigned first = backwards ? blockDim.x - 32 - turn : turn;
            do {
                for (unsigned i = 0; i < 32; ++i) resume(first + (backwards ? 31 - i : i));
                if (!agree(first, 32)) return false;
            } while (fibers[first].state == AT_SHUFFLE);
        }
        if (!agree(0, blockDim.x)) return false;
        outcome = votes, votes = false;
    } while (fibers[0].state != DONE);
    return true;
}

static bool barrier(bool vote, int line) {
    votes |= vote;
    wait(AT_BARRIER, line);
    return outcome;
}

static double shuffle(double value, int gap, int line) {
    Fiber& self = fibers[threadIdx.x];
    const unsigned slot = self.shuffles++ % 2;
    self.mail[slot] = value;
    wait(AT_SHUFFLE, line);
    return fibers[threadIdx.x ^ gap].mail[slot];
}

static void poison(void* memory, size_t bytes, long& stamp) {
    if (stamp != block_number) memset(memory, 0xFF, bytes);
    stamp = block_number;
}

template <auto kernel>
struct Entry;

// What the compiler says a kernel takes, to hold against what the launch helper passes.
template <typename... Parameters, void (*kernel)(Parameters...)>
struct Entry<kernel> {
    template <size_t... I>
    static void unpack(void** values, std::index_sequence<I...>) {
        kernel(*static_cast<Parameters*>(values[I])...);
    }

    static void call(void** values) { unpack(values, std::index_sequence_for<Parameters...>()); }

    // The number of parameters, then the size of each: negative for floats.
    static constexpr int layout[] = {
        sizeof...(Parameters),
        (std::is_floating_point_v<Parameters> ? -1 : 1) * int(sizeof(Parameters))...
    };
};

}  // namespace shim

extern "C" bool
run(void (*body)(void**), void** arguments, int blocks, int members, int threads, bool backwards) {
    shim::body = body, shim::arguments = arguments;
    gridDim.x = blocks, blockDim.x = threads;
    while (shim::started < blockDim.x) shim::start(shim::started++);
    for (int turn = 0; turn < blocks * members; ++turn) {
        // Members take turns, so that any scratch space that they share would show.
        const int block = backwards ? blocks * members - 1 - turn : turn;
        blockIdx.x = block / members, blockIdx.y = block % members;
        if (!shim::run_block(backwards)) {
            shim::started = 0;
            return false;
        }
    }
    return true;
}

#define SHARED(type, name, extents) \
    static type name extents;       \
    static long name##_stamp;       \
    shim::poison(name, sizeof(name), name##_stamp)
#define EXPORT(name, kernel)                                 \
    extern "C" const auto name##_call = shim::Entry<kernel>::call; \
    extern "C" const int* const name##_layout = shim::Entry<kernel>::layout

#define __syncthreads() shim::barrier(false, __LINE__)
#define __syncthreads_or(vote) shim::barrier(vote, __LINE__)
#define __shfl_xor_sync(lanes, value, gap) shim::shuffle(value, gap, __LINE__)
#define __threadfence()

static unsigned atomicInc(unsigned* counter, unsigned last) {
    return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}

#define BOTH_PRECISIONS(name)                                              \
    static inline float device_##name(float x) { return __builtin_##name##f(x); } \
    static inline double device_##name(double x) { return __builtin_##name(x); }
BOTH_PRECISIONS(tanh)
BOTH_PRECISIONS(sqrt) BOTH_PRECISIONS(fabs) BOTH_PRECISIONS(exp) BOTH_PRECISIONS(log1p)
BOTH_PRECISIONS(erfc) BOTH_PRECISIONS(log)
#define log device_log
#define erfc device_erfc
#define sqrt device_sqrt
#define fabs device_fabs
#define exp device_exp
#define log1p device_log1p
#define tanh device_tanh
#define copysign __builtin_copysign
static inline double rsqrt(double x) { return 1 / sqrt(x); }
#define cospi(x) __builtin_cos(3.141592653589793 * (x))
#define sinpi(x) __builtin_sin(3.141592653589793 * (x))
static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
