// What writes in place. Each is called as a kernel is, and so can be linked with those. updates.py fills in the calls.

#define LINKED(name) \
    extern "C" void name(const Call* call) { \
        if (!call->flags[0]) name##_(*call); \
        if (call->next && !call->flags[0]) call->next->run(call->next); \
    }
template <class T> INLINE T* at(const Call& call, int i) { return (T*)buffer(call, i).data; }

static double power(double base, Long exponent) {
    double result = 1;
    for (; exponent; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
    return result;
}

static float norm_of(const float* x, Long size) {
    typedef Vector<float, 64> Wide;
    Wide squares = 0.f;
    Long i = 0;
    for (; i + 64 <= size; i += 64) squares += load<Wide>(x + i) * load<Wide>(x + i);
    float total = 0;
    for (int lane = 0; lane < 64; lane++) total += squares[lane];
    for (; i < size; i++) total += x[i] * x[i];
    return __builtin_elementwise_sqrt(total);
}

// The moments of a dead unit decay for ever, and subnormal numbers are slow.
INLINE float flushed(float x) { return __builtin_fabsf(x) < 1e-30f ? 0.f : x; }

// `latest` gets the gradient's norm and the loss. Once a norm is not finite, that stays there, and nothing changes.
static void adam_(const Call& call) {
    float *__restrict weights = at<float>(call, 0), *__restrict mean = at<float>(call, 1), *__restrict square = at<float>(call, 2);
    float *count = at<float>(call, 3), *latest = at<float>(call, 4), lr = *at<float>(call, 5);
    const struct Settings { double beta1, beta2, epsilon, max_norm; } settings = *at<Settings>(call, 6);
    const float* __restrict gradient = at<float>(call, 7);
    if (!(latest[0] < INFINITE)) return;
    const float norm = latest[0] = norm_of(gradient, call.rows);
    latest[1] = *at<float>(call, 8);
    if (!(norm < INFINITE)) return;
    const Long steps = *count += 1, size = call.rows;
    const float scale = norm > settings.max_norm ? settings.max_norm / norm : 1, epsilon = settings.epsilon;
    const float rate1 = 1 - settings.beta1, rate2 = 1 - settings.beta2, step = lr / (1 - power(settings.beta1, steps));
    const float unbias = 1 / (1 - power(settings.beta2, steps));
    for (Long i = 0; i < size; i++) {
        float g = scale * gradient[i];
        mean[i] = flushed(mean[i] + rate1 * (g - mean[i]));
        square[i] = flushed(square[i] + rate2 * (g * g - square[i]));
        weights[i] -= step * mean[i] / (__builtin_elementwise_sqrt(square[i] * unbias) + epsilon);
    }
}
LINKED(adam)

static void follow_(const Call& call) {
    float* __restrict trailing = at<float>(call, 0);
    const float *__restrict leading = at<float>(call, 1), share = *at<float>(call, 2);
    for (Long i = 0, size = call.rows; i < size; i++) trailing[i] += share * (leading[i] - trailing[i]);
}
LINKED(follow)

static void copy_(const Call& call) { __builtin_memcpy(at<char>(call, 0), at<char>(call, 1), call.rows); }
LINKED(copy)

static void count_(const Call& call) { *at<Long>(call, 0) += call.rows; }
LINKED(count)

constexpr int AHEAD = 24;  // rows that are on their way from memory

// The table has `chunks` rows of `first` bytes.
template <bool GATHERS, int BYTES = 0> static void move_rows(const Call& call) {
    const Long bytes = BYTES ? BYTES : call.first, *index = at<Long>(call, 2);
    if constexpr (!BYTES) {
        if (bytes == 4) return move_rows<GATHERS, 4>(call);
        if (bytes == 8) return move_rows<GATHERS, 8>(call);
    }
    char *to = at<char>(call, 0), *from = at<char>(call, 1);
    for (Long i = 0, rows = call.rows, length = call.chunks; i < rows; i++) {
        if (SELDOM(index[i] < 0 || index[i] >= length)) { call.flags[0] = call.mark; return; }
        if (GATHERS && i + AHEAD < rows)
            for (Long at = 0; at < bytes && at < 512; at += 64) __builtin_prefetch(from + index[i + AHEAD] * bytes + at);
        __builtin_memcpy(to + (GATHERS ? i : index[i]) * bytes, from + (GATHERS ? index[i] : i) * bytes, bytes);
    }
}
static void gather_(const Call& call) { move_rows<true>(call); }
LINKED(gather)
static void scatter_(const Call& call) { move_rows<false>(call); }
LINKED(scatter)
