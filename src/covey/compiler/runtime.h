// What generated kernels are made of. LANES is how many floats the host's vectors hold.
//
// A kernel takes TILE rows at a time through its whole graph. Each element of a tensor is then TILE numbers side by
// side, one for each row, so no shape needs to fit the vectors.

typedef long long Long;
constexpr int TILE = 32;
// A product keeps a block of height by breadth vectors in registers, of which AVX2 has 16 and the others 32. The shape
// does not change the result. Zen 4 is much quicker if it broadcasts within a multiply-add, so uses each number once.
#ifdef __znver4__
constexpr bool NARROW = LANES == 16;
#else
constexpr bool NARROW = false;
#endif
constexpr int TALLEST = NARROW ? 16 : LANES == 16 ? 13 : LANES == 8 ? 6 : 8;
constexpr int divided_up(int a, int b) { return (a + b - 1) / b; }
constexpr int height(int outputs) { return divided_up(outputs, divided_up(outputs, TALLEST)); }  // Blocks are about equal.
constexpr int breadth(int height) { return NARROW && height >= 8 ? 1 : 2; }
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));
typedef Vector<float, LANES> Native;

template <class V> INLINE V load(const void* from) { V v; __builtin_memcpy(&v, from, sizeof v); return v; }
template <class V> INLINE void store(void* to, V v) { __builtin_memcpy(to, &v, sizeof v); }

// The elementwise operators, for N rows at once. A flag is -1 or 0. NaN passes through them as it does in torch.
template <int N> struct Lanes {
    typedef Vector<float, N> F;
    typedef Vector<double, N> D;
    typedef Vector<Long, N> I;
    typedef Vector<int, N> B;

    template <class To, class V> INLINE To convert(V a) { return __builtin_convertvector(a, To); }
    template <class V> INLINE V copy(V a) { return a; }
    template <class V> INLINE V add(V a, V b) { return a + b; }
    template <class V> INLINE V sub(V a, V b) { return a - b; }
    template <class V> INLINE V mul(V a, V b) { return a * b; }
    template <class V> INLINE V div(V a, V b) { return a / b; }
    template <class V> INLINE V neg(V a) { return -a; }
    template <class V> INLINE V abs(V a) { return __builtin_elementwise_abs(a); }
    template <class V> INLINE V sqrt(V a) { return __builtin_elementwise_sqrt(a); }
    template <class V> INLINE B eq(V a, V b) { return convert<B>(a == b); }
    template <class V> INLINE B ne(V a, V b) { return convert<B>(a != b); }
    template <class V> INLINE B lt(V a, V b) { return convert<B>(a < b); }
    template <class V> INLINE B le(V a, V b) { return convert<B>(a <= b); }
    template <class V> INLINE B gt(V a, V b) { return convert<B>(a > b); }
    template <class V> INLINE B ge(V a, V b) { return convert<B>(a >= b); }
    template <class V> INLINE V where(B c, V a, V b) { return convert<decltype(a < b)>(c) ? a : b; }
    template <class V> INLINE V maximum(V a, V b) { return ((a > b) | (a != a)) ? a : b; }
    template <class V> INLINE V minimum(V a, V b) { return ((a < b) | (a != a)) ? a : b; }
    INLINE B bit_and(B a, B b) { return a & b; }
    INLINE B bit_or(B a, B b) { return a | b; }
    INLINE B bit_xor(B a, B b) { return a ^ b; }
    INLINE B bit_not(B a) { return ~a; }

    static constexpr float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f, INFINITE = __builtin_inff();

    // exp(r) - 1 by its Taylor series, for |r| up to ln 2 / 2.
    INLINE F series(F r) {
        return r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
    }
    // x is n ln 2 + r. Adding 1.5 * 2^23 rounds to a whole number.
    INLINE F reduced(F x, B& n) {
        F whole = (x * 1.44269504f + 12582912.f) - 12582912.f;
        n = convert<B>(whole == whole ? whole : F(0.f));
        return (x - whole * LN2_HIGH) - whole * LN2_LOW;
    }
    INLINE F power_of_2(B n) { return __builtin_bit_cast(F, (n + 127) << 23); }
    INLINE F exp(F x) {
        B n, vanishes = x < -104.f;  // Such as a masked logit. Computing an underflow would be slow.
        F r = reduced(vanishes ? F(0.f) : minimum(x, F(89.f)), n);
        return vanishes ? F(0.f) : (1.f + series(r)) * power_of_2(n >> 1) * power_of_2(n - (n >> 1));
    }
    INLINE F expm1(F x) {
        B n;
        F r = reduced(minimum(maximum(x, F(-20.f)), F(89.f)), n), half = power_of_2(n - 1);
        F result = 2.f * (half * series(r) + (half - 0.5f));
        return n == 0 ? series(r) : result;
    }
    // x is 2^n m, with m near 1; and log m is 2 atanh(s), with s = (m - 1) / (m + 1).
    INLINE F log(F x) {
        B tiny = x < 1.17549435e-38f, bits = __builtin_bit_cast(B, tiny ? x * 16777216.f : x) - 0x3f3504f3;
        F n = convert<F>((bits >> 23) - (tiny & 24)), f = __builtin_bit_cast(F, (bits & 0x7fffff) + 0x3f3504f3) - 1.f;
        F s = f / (2.f + f), z = s * s, rest = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
        F result = n * LN2_HIGH + (f + (n * LN2_LOW - s * (f - rest)));
        return ((x > 0.f) & (x < INFINITE)) ? result : x == 0.f ? F(-INFINITE) : x < 0.f ? F(__builtin_nanf("")) : x;
    }
    INLINE F log1p(F x) {
        F sum = 1.f + x;  // The second term makes up for its rounding.
        return log(sum) + (((sum > 0.f) & (sum < INFINITE)) ? (x - (sum - 1.f)) / sum : F(0.f));
    }
    INLINE F tanh(F x) {
        F e = expm1(minimum(2.f * abs(x), F(20.f)));
        return __builtin_elementwise_copysign(e / (e + 2.f), x);
    }
    INLINE F sigmoid(F x) { return 1.f / (1.f + exp(-x)); }
    // Its Taylor series near 0, and beyond that formula 7.1.26 of Abramowitz and Stegun.
    INLINE F erf(F x) {
        F z = x * x, t = 1.f / (1.f + 0.3275911f * abs(x));
        F near = 1.12837917f * x * (1.f + z * (-1.f / 3 + z * (1.f / 10 + z * (-1.f / 42 + z * (1.f / 216 - z * (1.f / 1320))))));
        F tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
        return z < 0.25f ? near : __builtin_elementwise_copysign(1.f - tail * exp(-z), x);
    }
};

struct Buffer {
    char* data;
    Long indexed;  // Whether its rows are picked by the call's index.
};

// kernel.py fills this in.
struct Call {
    Long rows, chunks, threads;
    const Long* index;  // If there is none, the rows begin at `first`.
    Long first;
    char *shared, *partial, *scratch;
    void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
    int (*thread)(), (*team)();
    Buffer buffers[1];
    const Buffer& buffer(int i) const { const Buffer* all = buffers; return all[i]; }
};

// The lanes past the last row repeat it. They are left out of sums and outputs.
struct Tile {
    Long first;
    int count;
    Long rows[2][TILE];  // in a buffer that is not indexed, and in one that is
};

// Interleaving the two halves log2(LANES) times transposes a square.
template <class, int... I> struct Interleave {
    template <int HALF> INLINE Native of(Native a, Native b) {
        return __builtin_shufflevector(a, b, (HALF * LANES / 2 + I / 2 + I % 2 * LANES)...);
    }
};
INLINE void transpose(Native* square) {
    typedef __make_integer_seq<Interleave, int, LANES> Zip;
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        Native next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = Zip::of<0>(square[i], square[i + LANES / 2]);
            next[2 * i + 1] = Zip::of<1>(square[i], square[i + LANES / 2]);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

// For rows of at least LANES floats. The last square may overlap the one before.
static __attribute__((noinline)) void read_squares(float* to, const float* from, const Long* rows, int size) {
    for (int lane = 0; lane < TILE; lane += LANES)
        for (int next = 0; next < size; next += LANES) {
            int first = next + LANES > size ? size - LANES : next;
            Native square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = load<Native>(from + rows[lane + i] * size + first);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) store(to + (first + i) * TILE + lane, square[i]);
        }
}

template <class Lane, class T, int SIZE> void read_rows(char* to, const Buffer& from, const Tile& tile) {
    const Long* rows = tile.rows[from.indexed];
    if constexpr (__is_same(T, float) && SIZE >= LANES) return read_squares((float*)to, (const float*)from.data, rows, SIZE);
    for (int lane = 0; lane < TILE; lane++) {
        const T* row = (const T*)from.data + rows[lane] * SIZE;
        _Pragma("unroll 8") for (int i = 0; i < SIZE; i++)
            ((Lane*)to)[i * TILE + lane] = __is_same(T, bool) ? -Lane(row[i]) : Lane(row[i]);
    }
}

template <class Lane, class T> void write_rows(const Buffer& to, const char* from, const Tile& tile, int size) {
    for (int lane = 0; lane < tile.count; lane++)
        for (int i = 0; i < size; i++) ((T*)to.data)[(tile.first + lane) * size + i] = T(((const Lane*)from)[i * TILE + lane]);
}

INLINE float sum_of_rows(Lanes<TILE>::F x, const Tile& tile) {
    typedef Lanes<TILE>::B B;
    const B lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
    x = lanes < tile.count ? x : Lanes<TILE>::F(0.f);
    auto x16 = x.lo + x.hi;
    auto x8 = x16.lo + x16.hi;
    auto x4 = x8.lo + x8.hi;
    auto x2 = x4.lo + x4.hi;
    return x2.x + x2.y;
}

// y[n] = the sum over k of x[k] w[k, n], for OUTPUTS of them and BREADTH vectors of rows, all in registers.
template <int OUTPUTS, int BREADTH, int K, int X_K, int W_K, int W_N> INLINE void dense_block(float* y, const float* x, const float* w) {
    for (int lane = 0; lane < TILE; lane += BREADTH * LANES) {
        Native sums[OUTPUTS][BREADTH] = {};
        for (int k = 0; k < K; k++)
            UNROLL for (int n = 0; n < OUTPUTS; n++)
                UNROLL for (int v = 0; v < BREADTH; v++) sums[n][v] += w[k * W_K + n * W_N] * load<Native>(x + k * X_K * TILE + lane + v * LANES);
        UNROLL for (int n = 0; n < OUTPUTS; n++) UNROLL for (int v = 0; v < BREADTH; v++) store(y + n * TILE + lane + v * LANES, sums[n][v]);
    }
}

// y[m, n] = the sum over k of x[m, k] w[k, n]. The other parameters are strides.
template <int M, int K, int N, int X_M, int X_K, int W_K, int W_N>
__attribute__((noinline)) void dense(float* __restrict y, const float* __restrict x, const float* __restrict w) {
    constexpr int HEIGHT = height(N), REST = N % HEIGHT;
    for (int m = 0; m < M; m++) {
        const float* from = x + m * X_M * TILE;
        float* to = y + m * N * TILE;
        for (int n = 0; n < N - REST; n += HEIGHT) dense_block<HEIGHT, breadth(HEIGHT), K, X_K, W_K, W_N>(to + n * TILE, from, w + n * W_N);
        if constexpr (REST > 0) dense_block<REST, breadth(REST), K, X_K, W_K, W_N>(to + (N - REST) * TILE, from, w + (N - REST) * W_N);
    }
}

// From `count` elements of TILE rows each, to TILE rows of `width` floats.
static __attribute__((noinline)) void rows_of(float* to, int width, const float* from, int count, int stride) {
    for (int q = 0; q < width; q += LANES)
        for (int lane = 0; lane < TILE; lane += LANES) {
            Native square[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                square[i] = load<Native>(from + (q + i < count ? q + i : q) * stride * TILE + lane);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) store(to + (lane + i) * width + q, square[i]);
        }
}

template <int P, int BREADTH, int WIDTH, int A_P> INLINE void outer_block(float* sums, const float* a, const float* b, int rows) {
    Native block[P][BREADTH];
    UNROLL for (int p = 0; p < P; p++) UNROLL for (int q = 0; q < BREADTH; q++) block[p][q] = load<Native>(sums + p * WIDTH + q * LANES);
    for (int row = 0; row < rows; row++)
        UNROLL for (int p = 0; p < P; p++)
            UNROLL for (int q = 0; q < BREADTH; q++) block[p][q] += a[p * A_P * TILE + row] * load<Native>(b + row * WIDTH + q * LANES);
    UNROLL for (int p = 0; p < P; p++) UNROLL for (int q = 0; q < BREADTH; q++) store(sums + p * WIDTH + q * LANES, block[p][q]);
}

template <int P, int WIDTH, int A_P> INLINE void outer_strip(float* sums, const float* a, const float* b, int rows) {
    constexpr int BREADTH = P <= 3 ? 4 : breadth(P), REST = WIDTH / LANES % BREADTH, WHOLE = WIDTH - REST * LANES;
    for (int q = 0; q < WHOLE; q += BREADTH * LANES) outer_block<P, BREADTH, WIDTH, A_P>(sums + q, a, b + q, rows);
    if constexpr (REST > 0) outer_block<P, REST, WIDTH, A_P>(sums + WHOLE, a, b + WHOLE, rows);
}

// sums[p, q] += the sum over the rows and m of a[m, p] b[m, q], with q padded to whole vectors.
template <int M, int P, int Q, int A_M, int A_P, int B_M, int B_Q>
__attribute__((noinline)) void outer(float* __restrict sums, const float* a, const float* b, int rows) {
    constexpr int WIDTH = divided_up(Q, LANES) * LANES, HEIGHT = height(P), REST = P % HEIGHT, WHOLE = P - REST;
    alignas(64) float by_row[TILE * WIDTH];
    for (int m = 0; m < M; m++, a += A_M * TILE) {
        rows_of(by_row, WIDTH, b + m * B_M * TILE, Q, B_Q);
        for (int p = 0; p < WHOLE; p += HEIGHT) outer_strip<HEIGHT, WIDTH, A_P>(sums + p * WIDTH, a + p * A_P * TILE, by_row, rows);
        if constexpr (REST > 0) outer_strip<REST, WIDTH, A_P>(sums + WHOLE * WIDTH, a + WHOLE * A_P * TILE, by_row, rows);
    }
}

// An index that is out of range is flagged elsewhere. Here it must only stay within the table.
INLINE Long within(Long index, int length) { return index < 0 || index >= length ? 0 : index; }

template <int COUNT, int LENGTH, int WIDTH, int T_ENTRY, int T_W> void lookup(float* y, const float* table, const Long* index) {
    for (int i = 0; i < COUNT; i++)
        for (int lane = 0; lane < TILE; lane++) {
            const float* entry = table + within(index[i * TILE + lane], LENGTH) * T_ENTRY;
            _Pragma("unroll 4") for (int w = 0; w < WIDTH; w++) y[(i * WIDTH + w) * TILE + lane] = entry[w * T_W];
        }
}

template <int COUNT, int LENGTH, int WIDTH> void scatter_rows(float* sums, const float* gradient, const Long* index, int rows) {
    for (int i = 0; i < COUNT; i++)
        for (int lane = 0; lane < rows; lane++) {
            float* entry = sums + within(index[i * TILE + lane], LENGTH) * WIDTH;
            _Pragma("unroll 4") for (int w = 0; w < WIDTH; w++) entry[w] += gradient[(i * WIDTH + w) * TILE + lane];
        }
}

// One pass over the rows. They are cut into chunks by their number alone, each chunk has its own sums, and those are
// added in order. So the result does not depend on the threads.
struct Pass {
    const Call* call;
    void (*tile)(const Call&, const Tile&, char* scratch, char* sums);
    char* sums;  // The first chunk's, and in the end the total.
    Long sum_bytes, scratch_bytes;

    char* sums_of(Long chunk) const { return chunk ? call->partial + (chunk - 1) * sum_bytes : sums; }

    void share(int thread, int threads) const {
        Long tiles = (call->rows + TILE - 1) / TILE;
        for (Long chunk = thread * call->chunks / threads; chunk < (thread + 1) * call->chunks / threads; chunk++) {
            __builtin_memset(sums_of(chunk), 0, sum_bytes);
            for (Long t = chunk * tiles / call->chunks; t < (chunk + 1) * tiles / call->chunks; t++) {
                Tile rows;
                rows.first = t * TILE;
                rows.count = call->rows - rows.first < TILE ? call->rows - rows.first : TILE;
                for (int lane = 0; lane < TILE; lane++) {
                    Long row = rows.rows[0][lane] = rows.first + (lane < rows.count ? lane : rows.count - 1);
                    rows.rows[1][lane] = call->index ? call->index[row] : call->first + row;
                }
                tile(*call, rows, call->scratch + thread * scratch_bytes, sums_of(chunk));
            }
        }
    }

    void run(bool worth_sharing) const {
        if (worth_sharing && call->threads > 1 && call->chunks > 1)
            call->parallel([](void* pass) {
                const Call* call = ((Pass*)pass)->call;
                ((Pass*)pass)->share(call->thread(), call->team());
            }, (void*)this, call->threads, 0);
        else
            share(0, 1);
        for (Long chunk = 1; chunk < call->chunks; chunk++)
            for (Long i = 0; i < sum_bytes; i += sizeof(Native))
                store(sums + i, load<Native>(sums + i) + load<Native>(sums_of(chunk) + i));
    }
};
