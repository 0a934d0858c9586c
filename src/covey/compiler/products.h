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
INLINE constexpr int equal_part(int whole, int most) { return divided_up(whole, divided_up(whole, most)); }
INLINE constexpr int height(int outputs) { return equal_part(outputs, TALLEST); }
INLINE constexpr int breadth(int height) { return TILE == LANES || (NARROW && height >= 8) ? 1 : 2; }

typedef Vector<float, LANES> Native;

// y[n] = the sum over k of x[k] w[k, n], for OUTPUTS of them and BREADTH vectors of rows, all in registers.
// For a convolution, the sum goes on over the LINES of its window.
template <int OUTPUTS, int BREADTH, int K, int X_K, int W_K, int W_N, int LINES, int X_LINE, int W_LINE>
INLINE void dense_block(float* y, const float* x, const float* w) {
    for (int lane = 0; lane < TILE; lane += BREADTH * LANES) {
        Native sums[OUTPUTS][BREADTH] = {};
        for (int line = 0; line < LINES; line++)
            for (int k = 0; k < K; k++)
                UNROLL for (int n = 0; n < OUTPUTS; n++)
                    UNROLL for (int v = 0; v < BREADTH; v++)
                        sums[n][v] += w[line * W_LINE + k * W_K + n * W_N] * load<Native>(x + (line * X_LINE + k * X_K) * TILE + lane + v * LANES);
        UNROLL for (int n = 0; n < OUTPUTS; n++) UNROLL for (int v = 0; v < BREADTH; v++) store(y + n * TILE + lane + v * LANES, sums[n][v]);
    }
}

// The next few of the N outputs of a layer, from the `first` on. It returns how many. The other parameters are strides.
template <int K, int N, int X_K, int W_K, int W_N, int LINES = 1, int X_LINE = 0, int W_LINE = 0>
OUTLINE int dense(float* __restrict y, const float* __restrict x, const float* __restrict w, int first) {
    constexpr int HEIGHT = height(N), REST = N % HEIGHT;
    if constexpr (REST > 0)
        if (first == N - REST) return dense_block<REST, breadth(REST), K, X_K, W_K, W_N, LINES, X_LINE, W_LINE>(y, x, w + first * W_N), REST;
    return dense_block<HEIGHT, breadth(HEIGHT), K, X_K, W_K, W_N, LINES, X_LINE, W_LINE>(y, x, w + first * W_N), HEIGHT;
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

// Within each group of four lanes, where shuffles are cheapest. Doing so twice transposes a square of four.
template <class, int... I> struct Interleave {
    template <int HALF> INLINE Native of(Native a, Native b) {
        return __builtin_shufflevector(a, b, (I / 4 * 4 + 2 * HALF + I % 4 / 2 + I % 2 * LANES)...);
    }
};
typedef __make_integer_seq<Interleave, int, LANES> Zip;

// From COUNT elements of TILE rows each, to TILE rows of WIDTH floats. The padding repeats an element.
template <int COUNT, int WIDTH, int STRIDE> INLINE void rows_of_strip(float* to, const float* from) {
    for (int row = 0; row < TILE; row += 4) {
        Native square[4];
        UNROLL for (int i = 0; i < 4; i++) {
            Long offsets[LANES / 4];
            UNROLL for (int group = 0; group < LANES / 4; group++) offsets[group] = (4 * group + i < COUNT) * (4 * group + i) * STRIDE * TILE;
            square[i] = joined<float, 4, LANES / 4>(from + row, offsets);
        }
        Native low[] = {Zip::of<0>(square[0], square[2]), Zip::of<0>(square[1], square[3])};
        Native high[] = {Zip::of<1>(square[0], square[2]), Zip::of<1>(square[1], square[3])};
        Native rows[] = {Zip::of<0>(low[0], low[1]), Zip::of<1>(low[0], low[1]), Zip::of<0>(high[0], high[1]), Zip::of<1>(high[0], high[1])};
        UNROLL for (int i = 0; i < 4; i++) store(to + (row + i) * WIDTH, rows[i]);
    }
}
template <int COUNT, int WIDTH, int STRIDE> OUTLINE void rows_of(float* __restrict to, const float* __restrict from) {
    constexpr int WHOLE = COUNT - COUNT % LANES;
    for (int q = 0; q < WHOLE; q += LANES) rows_of_strip<LANES, WIDTH, STRIDE>(to + q, from + q * STRIDE * TILE);
    if constexpr (WHOLE < COUNT) rows_of_strip<COUNT - WHOLE, WIDTH, STRIDE>(to + WHOLE, from + WHOLE * STRIDE * TILE);
}

template <int P, int BREADTH, int WIDTH, int A_P> INLINE void outer_block(float* sums, const float* a, const float* b, int rows) {
    Native block[P][BREADTH];
    UNROLL for (int p = 0; p < P; p++) UNROLL for (int q = 0; q < BREADTH; q++) block[p][q] = load<Native>(sums + p * WIDTH + q * LANES);
    for (int row = 0; row < rows; row++)
        UNROLL for (int p = 0; p < P; p++)
            UNROLL for (int q = 0; q < BREADTH; q++) block[p][q] += a[p * A_P * TILE + row] * load<Native>(b + row * WIDTH + q * LANES);
    UNROLL for (int p = 0; p < P; p++) UNROLL for (int q = 0; q < BREADTH; q++) store(sums + p * WIDTH + q * LANES, block[p][q]);
}

// Blocks of sums, about equal in size, that cover P by VECTORS.
template <int P, int VECTORS, int WIDTH, int A_P> INLINE void outer_blocks(float* sums, const float* a, const float* b, int rows) {
    constexpr int WIDEST = P <= 3 || (LANES == 16 && !NARROW) ? 4 : breadth(height(P)), BREADTH = equal_part(VECTORS, WIDEST);
    constexpr int HEIGHT = BREADTH > 2 && P > 3 ? equal_part(P, 24 / BREADTH) : height(P), DOWN = P - P % HEIGHT, ACROSS = VECTORS - VECTORS % BREADTH;
    for (int q = 0; q < ACROSS * LANES; q += BREADTH * LANES) {
        for (int p = 0; p < DOWN; p += HEIGHT) outer_block<HEIGHT, BREADTH, WIDTH, A_P>(sums + p * WIDTH + q, a + p * A_P * TILE, b + q, rows);
        if constexpr (DOWN < P) outer_block<P - DOWN, BREADTH, WIDTH, A_P>(sums + DOWN * WIDTH + q, a + DOWN * A_P * TILE, b + q, rows);
    }
    if constexpr (ACROSS < VECTORS) outer_blocks<P, VECTORS - ACROSS, WIDTH, A_P>(sums + ACROSS * LANES, a, b + ACROSS * LANES, rows);
}

// sums[p, q] += the sum over the rows and m of a[m, p] b[m, q], with q padded to whole vectors.
template <int M, int P, int Q, int A_M, int A_P, int B_M, int B_Q>
__attribute__((noinline)) void outer(float* __restrict sums, const float* a, const float* b, int rows) {
    constexpr int WIDTH = divided_up(Q, LANES) * LANES;
    alignas(64) float by_row[TILE * WIDTH];
    for (int m = 0; m < M; m++) {
        rows_of<Q, WIDTH, B_Q>(by_row, b + m * B_M * TILE);
        outer_blocks<P, WIDTH / LANES, WIDTH, A_P>(sums, a + m * A_M * TILE, by_row, rows);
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
