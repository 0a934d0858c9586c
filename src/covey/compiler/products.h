// Matrix products, table lookups and sums over the rows.

// A product keeps a block of height by breadth vectors in registers, of which AVX2 has 16 and the others 32. The shape
// does not change the result. Zen 4 is much quicker if it broadcasts within a multiply-add, so uses each number once.
#ifdef __znver4__
constexpr bool NARROW = LANES == 16;
#else
constexpr bool NARROW = false;
#endif
constexpr int TALLEST = NARROW ? 16 : LANES == 16 ? 13 : LANES == 8 ? 6 : 8;
INLINE constexpr int divided_up(int a, int b) { return (a + b - 1) / b; }
INLINE constexpr int height(int outputs) { return divided_up(outputs, divided_up(outputs, TALLEST)); }  // Blocks are about equal.
INLINE constexpr int breadth(int height) { return TILE == LANES || (NARROW && height >= 8) ? 1 : 2; }

typedef Vector<float, LANES> Native;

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
OUTLINE void dense(float* __restrict y, const float* __restrict x, const float* __restrict w) {
    constexpr int HEIGHT = height(N), REST = N % HEIGHT;
    for (int m = 0; m < M; m++) {
        const float* from = x + m * X_M * TILE;
        float* to = y + m * N * TILE;
        for (int n = 0; n < N - REST; n += HEIGHT) dense_block<HEIGHT, breadth(HEIGHT), K, X_K, W_K, W_N>(to + n * TILE, from, w + n * W_N);
        if constexpr (REST > 0) dense_block<REST, breadth(REST), K, X_K, W_K, W_N>(to + (N - REST) * TILE, from, w + (N - REST) * W_N);
    }
}

template <int COUNT, int LENGTH, int WIDTH, int T_ENTRY, int T_W> INLINE void lookup(float* y, const float* table, const Long* index) {
    for (int i = 0; i < COUNT; i++)
        for (int lane = 0; lane < TILE; lane++) {
            const float* entry = table + within(index[i * TILE + lane], LENGTH) * T_ENTRY;
            _Pragma("unroll 4") for (int w = 0; w < WIDTH; w++) y[(i * WIDTH + w) * TILE + lane] = entry[w * T_W];
        }
}

#if TILE == 32  // Only the learner sums over rows.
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

template <int COUNT, int LENGTH, int WIDTH> void scatter_rows(float* sums, const float* gradient, const Long* index, int rows) {
    for (int i = 0; i < COUNT; i++)
        for (int lane = 0; lane < rows; lane++) {
            float* entry = sums + within(index[i * TILE + lane], LENGTH) * WIDTH;
            _Pragma("unroll 4") for (int w = 0; w < WIDTH; w++) entry[w] += gradient[(i * WIDTH + w) * TILE + lane];
        }
}
#endif
