// Recurrences over time. They run between two passes over the rows, on tensors [time, sequence, ...] in plain memory.
// A vector holds neighbouring units, not rows, so a few sequences are enough to fill it.
#if TILE == 32
typedef Lanes<LANES> Units;
constexpr int BLOCK = 32;  // Sequences that go through time together, so that a weight is fetched once for all.

// Calls work(first, count) for parts of `total` independent things, each a multiple of `unit`, on the call's threads.
template <class Work> INLINE void share_out(const Call& call, Long total, Long unit, Long multiply_adds, Work work) {
    struct Job { const Call& call; Long total, units, unit; Work& work; } job{call, total, (total + unit - 1) / unit, unit, work};
    if (call.threads == 1 || job.units == 1 || multiply_adds < 2000000) return work(0, total);
    call.parallel([](void* given) {
        auto& [call, total, units, unit, work] = *(Job*)given;
        Long first = call.thread() * units / call.team() * unit, end = (call.thread() + 1) * units / call.team() * unit;
        work(first, (end < total ? end : total) - first);
    }, &job, call.threads, 0);
}

// How many sequences the rows are. If they are no whole number, eager torch raises an error.
template <int TIME> INLINE Long sequences_in(const Call& call) {
    if (call.rows % TIME) call.flags[0] = call.mark;
    return call.flags[0] ? 0 : call.rows / TIME;
}

// sums[0] = start[0], and sums[t + 1] = values[t] + keeps[t] sums[t]; or the same from the last time to the first.
template <int TIME, int WIDTH, bool REVERSE>
OUTLINE void scan(const Call& call, const float* start, const float* values, const float* keeps, float* sums) {
    const Long count = sequences_in<TIME>(call) * WIDTH, step = REVERSE ? -count : count;
    Long at = REVERSE * (TIME - 1) * count;
    __builtin_memcpy(sums + at, start + at, count * sizeof(float));
    for (int t = 1; t < TIME; t++, at += step) {
        Long i = at;
        for (; i + LANES <= at + count; i += LANES) store(sums + i + step, load<Native>(values + i) + load<Native>(keeps + i) * load<Native>(sums + i));
        for (; i < at + count; i++) sums[i + step] = values[i] + keeps[i] * sums[i];
    }
}

// sums[r][v] += the sum over k of rows[r][k] w[k, v]
template <int K, int W_K, int HEIGHT, int BREADTH> INLINE void accumulate(Native (&sums)[HEIGHT][BREADTH], const float* (&rows)[HEIGHT], const float* w) {
    for (int k = 0; k < K; k++)
        UNROLL for (int r = 0; r < HEIGHT; r++)
            UNROLL for (int v = 0; v < BREADTH; v++) sums[r][v] += rows[r][k] * load<Native>(w + k * W_K + v * LANES);
}

INLINE Native logistic(Native x) { return 0.5f + 0.5f * Units::tanh(0.5f * x); }

// A cell's equations, for one vector of units. Its state has STATES parts, of which the first is the output h.
// `forward` gets the gates' parts from the input and from h, and `saved` has four numbers for `backward`. That gives
// four gradients, of which the last GATES are those of h's part; and turns `change`, the gradient of the new state,
// into that of the old one, as far as it does not pass through the weights.
struct Gru {
    static constexpr int GATES = 3, STATES = 1;
    INLINE void forward(const Native* input, const Native* hidden, Native* state, Native* saved) {
        Native reset = logistic(input[0] + hidden[0]), keep = logistic(input[1] + hidden[1]);
        Native fresh = Units::tanh(input[2] + reset * hidden[2]);
        saved[0] = reset, saved[1] = keep, saved[2] = fresh, saved[3] = hidden[2];
        state[0] = fresh + keep * (state[0] - fresh);
    }
    INLINE void backward(const Native* saved, const Native* old, Native* change, Native* gradient) {
        Native reset = saved[0], keep = saved[1], fresh = saved[2];
        gradient[0] = change[0] * (1.f - keep) * (1.f - fresh * fresh);
        gradient[1] = gradient[0] * saved[3] * reset * (1.f - reset);
        gradient[2] = change[0] * (old[0] - fresh) * keep * (1.f - keep);
        gradient[3] = gradient[0] * reset;
        change[0] *= keep;
    }
};
struct Lstm {
    static constexpr int GATES = 4, STATES = 2;
    INLINE void forward(const Native* input, const Native* hidden, Native* state, Native* saved) {
        UNROLL for (int i = 0; i < 4; i++) saved[i] = i == 2 ? Units::tanh(input[i] + hidden[i]) : logistic(input[i] + hidden[i]);
        state[1] = saved[1] * state[1] + saved[0] * saved[2];
        state[0] = saved[3] * Units::tanh(state[1]);
    }
    INLINE void backward(const Native* saved, const Native* old, Native* change, Native* gradient) {
        Native write = saved[0], keep = saved[1], fresh = saved[2], show = saved[3];
        Native shown = Units::tanh(keep * old[1] + write * fresh), cell = change[1] + change[0] * show * (1.f - shown * shown);
        gradient[0] = cell * fresh * write * (1.f - write);
        gradient[1] = cell * old[1] * keep * (1.f - keep);
        gradient[2] = cell * write * (1.f - fresh * fresh);
        gradient[3] = change[0] * shown * show * (1.f - show);
        change[0] = 0.f, change[1] = cell * keep;
    }
};

// A cell of H units, a multiple of LANES, over the sequences of each of a row's AGENTS. nn/recurrence.py has the shapes.
template <class Cell, int TIME, int AGENTS, int H, bool CLEARS_AFTER> struct Recurrence {
    static constexpr int GATES = Cell::GATES, STATES = Cell::STATES, SIZE = STATES * H, VECTORS = H / LANES;
    static constexpr int HEIGHT = LANES == 8 && GATES == 4 ? 3 : 4;
    static constexpr int BREADTH = equal_part(VECTORS, LANES == 8 ? 3 : 4), REST = VECTORS % BREADTH;

    template <int COUNT> INLINE void get(Native* to, const float* from) { UNROLL for (int i = 0; i < COUNT; i++) to[i] = load<Native>(from + i * H); }
    template <int COUNT> INLINE void put(float* to, const Native* from) { UNROLL for (int i = 0; i < COUNT; i++) store(to + i * H, from[i]); }
    INLINE bool begins(const bool* clears, Long row, Long count) { return CLEARS_AFTER ? row >= count && clears[row - count] : clears[row]; }

    // Calls work(first, end, count) for blocks of all the `count` sequences.
    template <class Work> INLINE void each_block(const Call& call, Work work) {
        const Long count = sequences_in<TIME>(call) * AGENTS;
        share_out(call, count, HEIGHT, count * TIME * GATES * H * H, [&](Long first, Long some) {
            const Long most = BLOCK / HEIGHT * HEIGHT, end = first + some;
            for (; first < end; first += most) work(first, first + most < end ? first + most : end, count);
        });
    }

    // `weight` is [H / LANES, H, gate, LANES].
    OUTLINE void forward(const Call& call, const float* input, const float* memory, const bool* acting, const bool* clears,
                         const float* weight, const float* bias, float* states, float* previous, float* saved) {
        each_block(call, [=](Long first, Long end, Long count) __attribute__((noinline)) {
            for (Long row = first; row < end; row++)
                for (int j = 0; j < SIZE; j += LANES) store(previous + row * SIZE + j, begins(clears, row, count) ? Native(0.f) : load<Native>(memory + row * SIZE + j));
            for (int t = 0; t < TIME; t++, first += count, end += count)
                for (int j = 0; j < H; j += LANES)
                    for (Long top = first; top < end; top += HEIGHT) {
                        Native hidden[HEIGHT][GATES];
                        const float* rows[HEIGHT];
                        UNROLL for (int r = 0; r < HEIGHT; r++) rows[r] = previous + (top + r < end ? top + r : top) * SIZE, get<GATES>(hidden[r], bias + j);
                        accumulate<H, GATES * LANES>(hidden, rows, weight + j * H * GATES);
                        UNROLL for (int r = 0; r < HEIGHT; r++) {
                            const Long row = top + r;
                            if (row >= end) break;
                            Native given[GATES], state[STATES], kept[4];
                            get<GATES>(given, input + row * GATES * H + j), get<STATES>(state, rows[r] + j);
                            Cell::forward(given, hidden[r], state, kept);
                            put<STATES>(states + row * SIZE + j, state), put<4>(saved + row * 4 * H + j, kept);
                            if (t == TIME - 1) continue;
                            if (!acting[row]) get<STATES>(state, rows[r] + j);
                            if (begins(clears, row + count, count)) UNROLL for (Native& part : state) part = 0.f;
                            put<STATES>(previous + (row + count) * SIZE + j, state);
                        }
                    }
        });
    }

    // Adds what passes through the weights to COUNT vectors of the gradient of h, from those of its parts of the gates.
    template <int COUNT> INLINE void carry(float* carried, const float* gradients, const float* weight, Long first, Long end) {
        for (Long top = first; top < end; top += HEIGHT) {
            Native sums[HEIGHT][COUNT] = {};
            const float* rows[HEIGHT];
            UNROLL for (int r = 0; r < HEIGHT; r++) rows[r] = gradients + (top + r < end ? top + r : top) * 4 * H;
            accumulate<GATES * H, H>(sums, rows, weight);
            UNROLL for (int r = 0; r < HEIGHT; r++)
                UNROLL for (int v = 0; v < COUNT; v++)
                    if (float* to = carried + (top + r) * SIZE + v * LANES; top + r < end) store(to, load<Native>(to) + sums[r][v]);
        }
    }

    // `weight` is [gate * H, H]. The first time of `carried` holds the gradient of what is carried to the next step.
    OUTLINE void backward(const Call& call, const float* changes, const float* previous, const float* saved, const bool* acting, const bool* clears,
                          const float* weight, float* gradients, float* carried) {
        each_block(call, [=](Long first, Long end, Long count) __attribute__((noinline)) {
            for (Long t = TIME - 1, now = t * count; t >= 0; t--, now -= count) {
                for (Long own = first, row = now + first; own < end; own++, row++) {
                    const bool reaches = t < TIME - 1 && !begins(clears, row + count, count);
                    for (int j = 0; j < H; j += LANES) {
                        Native change[STATES], later[STATES] = {}, old[STATES], kept[4], gradient[4];
                        get<STATES>(change, changes + row * SIZE + j), get<STATES>(old, previous + row * SIZE + j), get<4>(kept, saved + row * 4 * H + j);
                        if (reaches) get<STATES>(later, carried + own * SIZE + j);
                        if (acting[row]) UNROLL for (int i = 0; i < STATES; i++) change[i] += later[i];
                        Cell::backward(kept, old, change, gradient);
                        if (!acting[row]) UNROLL for (int i = 0; i < STATES; i++) change[i] += later[i];
                        put<4>(gradients + row * 4 * H + j, gradient), put<STATES>(carried + own * SIZE + j, change);
                    }
                }
                if (!t) break;
                const float* hidden = gradients + now * 4 * H + (4 - GATES) * H;
                for (int j = 0; j < (VECTORS - REST) * LANES; j += BREADTH * LANES) carry<BREADTH>(carried + j, hidden, weight + j, first, end);
                if constexpr (REST > 0) carry<REST>(carried + H - REST * LANES, hidden, weight + H - REST * LANES, first, end);
            }
        });
    }
};
#endif
