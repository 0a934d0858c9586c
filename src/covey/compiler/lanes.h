// The elementwise operators, for N rows at once. LANES is how many floats the host's vectors hold. If it is 1, each row
// has a thread, as on a GPU, and a vector is a plain number.

typedef long long Long;
typedef unsigned long long Bits;
#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define OUTLINE static __device__ __noinline__
#define METHOD __device__ __forceinline__
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#else
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define METHOD inline __attribute__((always_inline))
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
#endif
#define SELDOM(holds) __builtin_expect(!!(holds), 0)
#define UNROLL _Pragma("unroll")

#if LANES == 1
template <class T, int N> using Vector = T;
template <class V> INLINE V load(const void* from) { V v; memcpy(&v, __builtin_assume_aligned(from, sizeof v), sizeof v); return v; }
template <class V> INLINE void store(void* to, V v) { memcpy(__builtin_assume_aligned(to, sizeof v), &v, sizeof v); }
template <class To, class V> INLINE To convert(V a) { return (To)a; }
INLINE int minus_one(bool holds) { return -(int)holds; }
INLINE bool any(int flags) { return flags != 0; }
#define PRIMITIVE(name, builtin) INLINE F name(F a) { return ::builtin##f(a); } INLINE D name(D a) { return ::builtin(a); }
#else
template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));
template <class V> INLINE V load(const void* from) { V v; __builtin_memcpy(&v, from, sizeof v); return v; }
template <class V> INLINE void store(void* to, V v) { __builtin_memcpy(to, &v, sizeof v); }
template <class To, class V> INLINE To convert(V a) { return __builtin_convertvector(a, To); }
template <class V> INLINE V minus_one(V holds) { return holds; }
template <int N> INLINE bool any(Vector<int, N> flags) { return __builtin_reduce_or(convert<Vector<bool, N>>(flags < 0)); }
#define PRIMITIVE(name, builtin) template <class V> INLINE V name(V a) { return __builtin_elementwise_##name(a); }
#endif
template <class To, class V> INLINE To same_bits(V a) { return load<To>(&a); }

// An index that is out of range is flagged elsewhere. Here it must only stay within the table.
INLINE Long within(Long index, int length) { return index < 0 || index >= length ? 0 : index; }

// A flag is -1 or 0. NaN passes through these as it does in torch, but fmin and fmax skip it, as Warp does.
template <int N> struct Lanes {
    typedef Vector<float, N> F;
    typedef Vector<double, N> D;
    typedef Vector<Long, N> I;
    typedef Vector<Bits, N> U;
    typedef Vector<int, N> B;

    PRIMITIVE(abs, fabs)
    PRIMITIVE(sqrt, sqrt)
    PRIMITIVE(floor, floor)
    PRIMITIVE(ceil, ceil)
    PRIMITIVE(trunc, trunc)
    PRIMITIVE(roundeven, rint)
    INLINE F copysign(F a, F b) { return same_bits<F>((same_bits<B>(a) & 0x7fffffff) | (same_bits<B>(b) & ~0x7fffffff)); }
    INLINE F fmin(F a, F b) { return a != a ? b : b < a ? b : a; }
    INLINE F fmax(F a, F b) { return a != a ? b : b > a ? b : a; }
    INLINE I abs(I a) { return a < 0 ? -a : a; }

    template <class V> INLINE B flag(V holds) { return convert<B>(minus_one(holds)); }
    template <class T> INLINE I narrow(I a) { return convert<I>(convert<Vector<T, N>>(a)); }
    template <class V> INLINE V copy(V a) { return a; }
    template <class V> INLINE V add(V a, V b) { return a + b; }
    template <class V> INLINE V sub(V a, V b) { return a - b; }
    template <class V> INLINE V mul(V a, V b) { return a * b; }
    template <class V> INLINE V div(V a, V b) { return a / b; }
    template <class V> INLINE V neg(V a) { return -a; }
    template <class V> INLINE V relu(V a) { return a < 0 ? V(0) : a; }
    template <class V> INLINE B eq(V a, V b) { return flag(a == b); }
    template <class V> INLINE B ne(V a, V b) { return flag(a != b); }
    template <class V> INLINE B lt(V a, V b) { return flag(a < b); }
    template <class V> INLINE B le(V a, V b) { return flag(a <= b); }
    template <class V> INLINE B gt(V a, V b) { return flag(a > b); }
    template <class V> INLINE B ge(V a, V b) { return flag(a >= b); }
    template <class V> INLINE V where(B c, V a, V b) { return convert<decltype(a < b)>(c) ? a : b; }
    template <class V> INLINE V maximum(V a, V b) { return ((a > b) | (a != a)) ? a : b; }
    template <class V> INLINE V minimum(V a, V b) { return ((a < b) | (a != a)) ? a : b; }
    template <class V> INLINE V bit_and(V a, V b) { return a & b; }
    template <class V> INLINE V bit_or(V a, V b) { return a | b; }
    template <class V> INLINE V bit_xor(V a, V b) { return a ^ b; }
    template <class V> INLINE V bit_not(V a) { return ~a; }

    // Division by 0 is flagged elsewhere. Here it must only not trap, and nor must the lowest number over -1.
    INLINE I div(I a, I b) { return b == -1 ? -a : a / (((b == 0) | (b == -1)) ? I(1) : b); }
    INLINE I fmod(I a, I b) { return a - div(a, b) * b; }
    // Each round is exact, and takes 27 bits or more off the quotient.
    OUTLINE F fmod(F a, F b) {
        D rest = convert<D>(abs(a)), divisor = convert<D>(abs(b));
        B defined = flag(abs(a) < INFINITE) & flag(abs(b) > 0.f);
        for (B more; any(more = defined & ge(rest, divisor));) {
            I excess = (same_bits<I>(rest) >> 52) - (same_bits<I>(divisor) >> 52) - 27;
            D multiple = same_bits<D>(same_bits<I>(divisor) + (maximum(excess, I(0)) << 52));
            rest = where(more, rest - trunc(rest / multiple) * multiple, rest);
        }
        return where(defined, copysign(convert<F>(rest), a), F(NOT_A_NUMBER));
    }

    static constexpr int FEW = N > 1 ? 16 : 0;  // Up to this many, trying every element is quicker than moving single lanes.
    INLINE B lane_numbers() {
        int numbers[N];
        UNROLL for (int lane = 0; lane < N; lane++) numbers[lane] = lane;
        return load<B>(numbers);
    }
    // Each lane's element at `index`, among `count` that are `step` apart.
    template <class T> INLINE Vector<T, N> pick(const char* from, int count, int step, B index) {
        if (count > FEW) return gather<T>((const T*)from, (index & is_within(index, count)) * (step * N) + lane_numbers());
        Vector<T, N> found = 0;
        for (int k = 0; k < count; k++) found = where(eq(index, B(k)), load<Vector<T, N>>(from + k * step * sizeof found), found);
        return found;
    }
    // The same, if all lanes have one index.
    template <class T> INLINE Vector<T, N> pick_alike(const char* from, int count, int step, B index) {
        return load<Vector<T, N>>(from + within(load<int>(&index), count) * step * sizeof(Vector<T, N>));
    }
    // The reverse of pick, in the lanes of `mask`.
    template <class V> INLINE void put(char* to, int count, int step, B index, B mask, V value) {
        for (int k = 0; k < count; k++, to += step * sizeof(V)) store(to, where(mask & eq(index, B(k)), value, load<V>(to)));
    }
    // The same in all lanes.
    template <class T> INLINE void place(char* to, int count, int step, B index, Vector<T, N> value) {
        if (count <= FEW) return put(to, count, step, index, B(-1), value);
        B places = (index & is_within(index, count)) * (step * N) + lane_numbers();
        UNROLL for (int lane = 0; lane < N; lane++) store((T*)to + load<unsigned>((int*)&places + lane), load<T>((T*)&value + lane));
    }
    template <class T> INLINE void place_alike(char* to, int count, int step, B index, Vector<T, N> value) {
        store(to + within(load<int>(&index), count) * step * sizeof value, value);
    }
    INLINE B is_within(B index, int count) { return flag(index >= 0) & flag(index < count); }
    template <class T, class Stored> INLINE Vector<T, N> gather(const Stored* from, B places) {
        T found[N];
        UNROLL for (int lane = 0; lane < N; lane++) found[lane] = (T)load<Stored>(from + load<unsigned>((int*)&places + lane));
        return load<Vector<T, N>>(found);
    }
    // From a table that all lanes share.
    template <class T, class Stored> INLINE Vector<T, N> look_up(const Stored* table, int count, B index) {
        return gather<T>(table, index & is_within(index, count));
    }

    static constexpr float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;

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
    INLINE F power_of_2(B n) { return same_bits<F>((n + 127) << 23); }
    INLINE F exp(F x) {
        B n, vanishes = flag(x < -104.f);  // Such as a masked logit. Computing an underflow would be slow.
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
        B tiny = flag(x < 1.17549435e-38f), bits = same_bits<B>(tiny ? x * 16777216.f : x) - 0x3f3504f3;
        F n = convert<F>((bits >> 23) - (tiny & 24)), f = same_bits<F>((bits & 0x7fffff) + 0x3f3504f3) - 1.f;
        F s = f / (2.f + f), z = s * s, rest = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
        F result = n * LN2_HIGH + (f + (n * LN2_LOW - s * (f - rest)));
        return ((x > 0.f) & (x < INFINITE)) ? result : x == 0.f ? F(-INFINITE) : x < 0.f ? F(NOT_A_NUMBER) : x;
    }
    INLINE F log1p(F x) {
        F sum = 1.f + x;  // The second term makes up for its rounding.
        return log(sum) + (((sum > 0.f) & (sum < INFINITE)) ? (x - (sum - 1.f)) / sum : F(0.f));
    }
    // It is h / (h + 1), for h = expm1(2 |x|) / 2. The polynomial is a minimax fit, and the sum that rounds holds an exponent.
    INLINE F tanh(F x) {
        F y = abs(x) > 10.f ? F(10.f) : abs(x), shifted = y * 2.88539008f + 12583039.f;
        F power = same_bits<F>(same_bits<Vector<unsigned, N>>(shifted) << 23), r = y - (shifted - 12583039.f) * 0.346573591f, z = r * r;
        F rest = (0.99999994f + r * 0.666661739f) + z * ((0.333337605f + r * 0.133864611f) + z * 0.044424057f);
        F h = power * (r + z * rest) + (power * 0.5f - 0.5f);
        return copysign(h / (h + 1.f), x);
    }
    // It is 2^(y log2 |x|), by the series above but in doubles. So a result that a float can hold is exact.
    OUTLINE F pow(F x, F y) {
        F size = abs(x);
        I bits = same_bits<I>(convert<D>(size)) - 0x3fe6a09e667f3bcdLL;
        D m = same_bits<D>((bits & 0xfffffffffffffLL) + 0x3fe6a09e667f3bcdLL), s = (m - 1.) / (m + 1.), sum = D(0.);
        UNROLL for (int k = 17; k > 0; k -= 2) sum = sum * (s * s) + 1. / k;
        D octaves = convert<D>(convert<B>(bits >> 52)) + s * sum * 2.8853900817779268;
        octaves = where(flag(size > 0.f) & flag(size < INFINITE), octaves, convert<D>(log(size)));
        D t = minimum(maximum(octaves * convert<D>(y), D(-200.)), D(200.)), whole = roundeven(t), power = D(1.);
        UNROLL for (int k = 12; k > 0; k--) power = 1. + power * (t - whole) * (0.69314718055994531 / k);
        I n = convert<I>(convert<B>(where(eq(t, t), whole, D(0.))));
        F result = where(flag(y == 0.f) | flag(x == 1.f), F(1.f), convert<F>(power * same_bits<D>((n + 1023) << 52)));
        result = where(flag(x == -1.f) & flag(y == y), F(1.f), result);
        B broken = ne(y, trunc(y)), odd = ~broken & ne(y * 0.5f, trunc(y * 0.5f));
        return where(broken & flag(x < 0.f) & flag(size < INFINITE), F(NOT_A_NUMBER), where(odd, copysign(result, x), result));
    }
    INLINE F sigmoid(F x) { return 1.f / (1.f + exp(-x)); }
    // Its Taylor series near 0, and beyond that formula 7.1.26 of Abramowitz and Stegun.
    INLINE F erf(F x) {
        F z = x * x, t = 1.f / (1.f + 0.3275911f * abs(x));
        F near = 1.12837917f * x * (1.f + z * (-1.f / 3 + z * (1.f / 10 + z * (-1.f / 42 + z * (1.f / 216 - z * (1.f / 1320))))));
        F tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
        return z < 0.25f ? near : copysign(1.f - tail * exp(-z), x);
    }

    // sin(x + quarters * pi / 2), by Taylor series within an eighth of a turn of an axis. The first part of pi / 2 has
    // 25 bits, so the reduction is exact up to 4e8 rad, where floats lie 32 rad apart.
    INLINE F turned(F x, int quarters) {
        D wide = convert<D>(x), whole = roundeven(wide * 0.63661977236758134);
        F r = convert<F>((wide - whole * 1.5707963109016418) - whole * 1.5893254773528196e-8);
        r = minimum(maximum(r, F(-1.f)), F(1.f));
        B n = convert<B>(abs(whole) < 1e9 ? whole : D(0.)) + quarters;
        F z = r * r, sine = r + r * z * (-1.f / 6 + z * (1.f / 120 + z * (-1.f / 5040 + z * (1.f / 362880))));
        F cosine = 1.f - (0.5f * z - z * z * (1.f / 24 + z * (-1.f / 720 + z * (1.f / 40320 - z * (1.f / 3628800)))));
        return same_bits<F>(same_bits<B>((n & 1) != 0 ? cosine : sine) ^ ((n & 2) << 30));
    }
    OUTLINE F sin(F x) { return x == 0.f ? x : turned(x, 0); }
    OUTLINE F cos(F x) { return turned(x, 1); }
    // The angle is brought within a sixteenth of a turn of an axis or a diagonal, for the series of atan.
    OUTLINE F atan2(F y, F x) {
        F small = minimum(abs(x), abs(y)), large = maximum(abs(x), abs(y));
        F slope = small == large ? (large == 0.f ? F(0.f) : F(1.f)) : small / large;
        B diagonal = flag(slope > 0.41421356f);
        F t = where(diagonal, (slope - 1.f) / (slope + 1.f), slope), z = t * t;
        F tail = 1.f / 9 + z * (-1.f / 11 + z * (1.f / 13 + z * (-1.f / 15 + z * (1.f / 17))));
        F angle = where(diagonal, F(0.78539816f), F(0.f)) + (t + t * z * (-1.f / 3 + z * (1.f / 5 + z * (-1.f / 7 + z * tail))));
        angle = abs(y) > abs(x) ? 1.57079633f - angle : angle;
        return copysign(same_bits<B>(x) < 0 ? 3.14159265f - angle : angle, y);
    }
};
