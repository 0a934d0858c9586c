// What changes weights in place, which a traced function cannot do. updates.py fills in the structs.

struct Adam {
    float *weights, *mean, *square, *steps;
    const float* gradient;
    Long size;
    double beta1, beta2, epsilon, lr, max_norm, norm;
};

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

// It changes nothing unless the gradient is finite.
extern "C" void adam(Adam* call) {
    const float *__restrict gradient = call->gradient, norm = call->norm = norm_of(gradient, call->size);
    if (!(norm < INFINITE)) return;
    float *__restrict weights = call->weights, *__restrict mean = call->mean, *__restrict square = call->square;
    const Long steps = *call->steps += 1, size = call->size;
    const float scale = norm > call->max_norm ? call->max_norm / norm : 1, epsilon = call->epsilon;
    const float rate1 = 1 - call->beta1, rate2 = 1 - call->beta2, step = call->lr / (1 - power(call->beta1, steps));
    const float unbias = 1 / (1 - power(call->beta2, steps));
    for (Long i = 0; i < size; i++) {
        float g = scale * gradient[i];
        mean[i] = flushed(mean[i] + rate1 * (g - mean[i]));
        square[i] = flushed(square[i] + rate2 * (g * g - square[i]));
        weights[i] -= step * mean[i] / (__builtin_elementwise_sqrt(square[i] * unbias) + epsilon);
    }
}

struct Trailing {
    double share;
    Long count;
    const struct Pair { float* trailing; const float* leading; Long size; }* pairs;
};

extern "C" void follow(const Trailing* call) {
    const float share = call->share;
    for (auto* pair = call->pairs; pair < call->pairs + call->count; pair++) {
        float* __restrict trailing = pair->trailing;
        const float* __restrict leading = pair->leading;
        for (Long i = 0, size = pair->size; i < size; i++) trailing[i] += share * (leading[i] - trailing[i]);
    }
}
