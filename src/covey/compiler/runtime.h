// How a kernel is called, and how rows get in and out of the lanes.
//
// A kernel takes TILE rows at a time through its whole graph. Each element of a tensor is then TILE numbers side by
// side, one for each row, so no shape needs to fit the vectors.

struct Buffer {
    char* data;
    Long indexed;  // Whether its rows are picked by the call's index.
    char* twin;    // If there is one, it gets a copy of what is written.
};

// executable.py fills this in.
struct Call {
    Long rows, chunks, threads;
    Long* index;  // If there is none, the rows begin at `first`.
    Long first;
    const bool* where;  // If there is one, only these rows are taken. `index` is then room for their numbers.
    char *shared, *partial, *scratch;
    void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
    int (*thread)(), (*team)();
    volatile int* flags;  // A check that fails sets the first to `mark`, which stops this call and those that follow.
    Long mark;
    void (*run)(const Call*);
    const Call* next;
    Buffer buffers[1];
};
INLINE const Buffer& buffer(const Call& call, int i) { const Buffer* all = call.buffers; return all[i]; }

// The lanes past the last row repeat it. They are left out of sums, and write what it writes.
struct Tile {
    Long first;
    int count;
    Long rows[2][TILE];  // in a buffer that is not indexed, and in one that is
};

// Rows of WIDTH numbers that are not read into the lanes. Writes to them are only noted, until no check can fail.
template <class Lane, class T, int SIGN, int WIDTH> struct Unread {
    typedef Lanes<TILE> L;
    typedef Vector<Lane, TILE> V;
    const Buffer& buffer;
    const Tile& tile;
    char* notes;  // For each write, its place and its number.
    int writes;

    METHOD T* row(int lane) const { return (T*)buffer.data + (LANES == 1 ? tile.first : tile.rows[buffer.indexed][lane]) * WIDTH; }
    METHOD char* note_of(int write) const { return notes + write * 2 * sizeof(V); }
    METHOD V fetch(L::B places) const {
        Lane numbers[TILE];
        places &= L::is_within(places, WIDTH);
        UNROLL for (int lane = 0; lane < TILE; lane++) numbers[lane] = (Lane)row(lane)[load<unsigned>((int*)&places + lane)];
        V found = (Lane)SIGN * load<V>(numbers);
        for (int i = 0; i < writes; i++) found = L::where(L::eq(places, load<L::B>(note_of(i))), load<V>(note_of(i) + sizeof(V)), found);
        return found;
    }
    METHOD Unread copy_to(char* other) const {
        for (int i = 0; i < 2 * writes; i++) store(other + i * sizeof(V), load<V>(notes + i * sizeof(V)));
        return {buffer, tile, other, writes};
    }
    METHOD void note(L::B places, V numbers) {
        store(note_of(writes), places & L::is_within(places, WIDTH));
        store(note_of(writes++) + sizeof(V), numbers);
    }
    METHOD void commit() const {
        for (int lane = 0; lane < TILE; lane++)
            for (int i = 0; i < writes; i++)
                row(lane)[load<int>((int*)note_of(i) + lane)] = (T)((Lane)SIGN * load<Lane>((Lane*)(note_of(i) + sizeof(V)) + lane));
    }
};

// Of each row's WIDTH numbers, these move `count`, from `first` on. SIGN is -1 for flags, which are stored as 1.
// There are at least K, which is 1, 2, 4, or more than any vector holds.
#if LANES == 1
template <class Lane, class T, int SIGN, int, int WIDTH> INLINE void read_rows(char* to, const Buffer& from, const Tile& tile, int first, int count) {
    for (int i = first; i < first + count; i++) store((Lane*)to + i, (Lane)SIGN * (Lane)((const T*)from.data)[tile.first * WIDTH + i]);
}
template <class Lane, class T, int SIGN, int, int WIDTH> INLINE void write_rows(const Buffer& to, const char* from, const Tile& tile, int first, int count) {
    for (int i = 0; i < count; i++) {
        T number = (T)((Lane)SIGN * load<Lane>((const Lane*)from + i));
        ((T*)to.data)[tile.first * WIDTH + first + i] = number;
        if (to.twin) ((T*)to.twin)[tile.first * WIDTH + first + i] = number;
    }
}
#else
template <class, int... I> struct Places {
    template <int FIRST, class V> INLINE auto from(V a, V b) { return __builtin_shufflevector(a, b, (FIRST + I)...); }
    template <int WIDTH, class V> INLINE auto interleaved(V a) { return __builtin_shufflevector(a, a, (I % WIDTH * LANES + I / WIDTH)...); }
    template <int FIRST, class V> INLINE V zipped(V a, V b) { return __builtin_shufflevector(a, b, (FIRST + I / 2 + I % 2 * LANES)...); }
    template <int ROWS, class V> INLINE V transposed(V a) { return __builtin_shufflevector(a, a, (I % ROWS * (sizeof...(I) / ROWS) + I / ROWS)...); }
};
template <int COUNT> using Sequence = __make_integer_seq<Places, int, COUNT>;

// COUNT runs of K numbers, which start at those offsets, as one vector; and the reverse.
template <class T, int K, int COUNT> INLINE Vector<T, K * COUNT> joined(const T* from, const Long* offsets) {
    if constexpr (COUNT == 1) return load<Vector<T, K>>(from + *offsets);
    else return Sequence<K * COUNT>::template from<0>(joined<T, K, COUNT / 2>(from, offsets), joined<T, K, COUNT / 2>(from, offsets + COUNT / 2));
}
template <class T, int K, int COUNT> INLINE void part(T* to, const Long* offsets, Vector<T, K * COUNT> all) {
    if constexpr (COUNT == 1) store(to + *offsets, all);
    else {
        part<T, K, COUNT / 2>(to, offsets, Sequence<K * COUNT / 2>::template from<0>(all, all));
        part<T, K, COUNT / 2>(to, offsets + COUNT / 2, Sequence<K * COUNT / 2>::template from<K * COUNT / 2>(all, all));
    }
}
constexpr Long COLUMNS[] = {0, TILE, 2 * TILE, 3 * TILE};

// A square of numbers, which each round shuffles as two halves of a deck.
template <class V> INLINE void transpose(V (&square)[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        V next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = Sequence<LANES>::template zipped<0>(square[i], square[i + LANES / 2]);
            next[2 * i + 1] = Sequence<LANES>::template zipped<LANES / 2>(square[i], square[i + LANES / 2]);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}
// Long rows move a square at a time, so that each line of the cache is visited once. Narrow numbers are widened last.
template <class Lane, class T, int SIGN> OUTLINE void read_squares(Lane* to, const T* from, const Long* rows, int count) {
    for (int next = 0; next < count; next += LANES) {
        int column = next + LANES > count ? count - LANES : next;
        Vector<T, LANES> square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = load<Vector<T, LANES>>(from + rows[i] + column);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) store(to + (column + i) * TILE, Lane(SIGN) * convert<Vector<Lane, LANES>>(square[i]));
    }
}
template <class Lane, class T, int SIGN> OUTLINE void write_squares(T* to, const Lane* from, const Long* rows, int count) {
    for (int next = 0; next < count; next += LANES) {
        int column = next + LANES > count ? count - LANES : next;
        Vector<T, LANES> square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = convert<Vector<T, LANES>>(Lane(SIGN) * load<Vector<Lane, LANES>>(from + (column + i) * TILE));
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) store(to + rows[i] + column, square[i]);
    }
}

// These transpose K columns of LANES rows at a time. The last block may overlap the one before.
template <class Lane, class T, int SIGN, int K> INLINE void read_blocks(Lane* to, const T* from, const Long* rows, int count) {
    for (int next = 0; next < count; next += K) {
        int column = next + K > count ? count - K : next;
        auto block = Sequence<K * LANES>::template transposed<LANES>(joined<T, K, LANES>(from + column, rows));
        part<Lane, LANES, K>(to + column * TILE, COLUMNS, Lane(SIGN) * convert<Vector<Lane, K * LANES>>(block));
    }
}
template <class Lane, class T, int SIGN, int K> INLINE void write_blocks(T* to, const Lane* from, const Long* rows, int count) {
    for (int next = 0; next < count; next += K) {
        int column = next + K > count ? count - K : next;
        auto block = convert<Vector<T, K * LANES>>(Lane(SIGN) * joined<Lane, LANES, K>(from + column * TILE, COLUMNS));
        part<T, K, LANES>(to + column, rows, Sequence<K * LANES>::template transposed<K>(block));
    }
}

// LANES short rows that lie together, in whole vectors.
template <class Lane, class T, int SIGN, int WIDTH> INLINE void write_whole(T* to, const Lane* from) {
    constexpr int PADDED = WIDTH > 4 ? 8 : WIDTH > 2 ? 4 : WIDTH;
    Long columns[PADDED];
    UNROLL for (int i = 0; i < PADDED; i++) columns[i] = i % WIDTH * TILE;
    auto rows = Sequence<WIDTH * LANES>::template interleaved<WIDTH>(joined<Lane, LANES, PADDED>(from, columns));
    auto numbers = convert<Vector<T, WIDTH * LANES>>(Lane(SIGN) * rows);
    __builtin_memcpy(to, &numbers, WIDTH * LANES * sizeof(T));
}

// It calls move(lane, offset, the rows' offsets from there) for each vector of rows. If a tile is whole and in order,
// those are constants.
template <int WIDTH, class Move> INLINE void each_vector(const Buffer& buffer, const Tile& tile, Move move) {
    for (int lane = 0; lane < TILE; lane += LANES) {
        Long rows[LANES];
        if (tile.count == TILE && !buffer.indexed) {
            UNROLL for (int i = 0; i < LANES; i++) rows[i] = i * WIDTH;
            move(lane, (tile.first + lane) * WIDTH, rows);
        } else {
            UNROLL for (int i = 0; i < LANES; i++) rows[i] = tile.rows[buffer.indexed][lane + i] * WIDTH;
            move(lane, 0, rows);
        }
    }
}
template <class Lane, class T, int SIGN, int K, int WIDTH> OUTLINE void read_rows(char* to, const Buffer& from, const Tile& tile, int first, int count) {
    const T* data = (const T*)from.data + first;
    each_vector<WIDTH>(from, tile, [=](int lane, Long offset, const Long* rows) __attribute__((always_inline)) {
        if constexpr (K > 4) read_squares<Lane, T, SIGN>((Lane*)to + first * TILE + lane, data + offset, rows, count);
        else read_blocks<Lane, T, SIGN, K>((Lane*)to + first * TILE + lane, data + offset, rows, K == WIDTH ? K : count);
    });
}
template <class Lane, class T, int SIGN, int K, int WIDTH> OUTLINE void write_rows(const Buffer& to, const char* from, const Tile& tile, int first, int count) {
    T* data = (T*)to.data + first;
    if (WIDTH <= 8 && count == WIDTH && tile.count == TILE && !to.indexed)
        for (int lane = 0; lane < TILE; lane += LANES) write_whole<Lane, T, SIGN, WIDTH <= 8 ? WIDTH : 1>(data + (tile.first + lane) * WIDTH, (const Lane*)from + lane);
    else each_vector<WIDTH>(to, tile, [=](int lane, Long offset, const Long* rows) __attribute__((always_inline)) {
        if constexpr (K > 4) write_squares<Lane, T, SIGN>(data + offset, (const Lane*)from + lane, rows, count);
        else write_blocks<Lane, T, SIGN, K>(data + offset, (const Lane*)from + lane, rows, K == WIDTH ? K : count);
    });
    constexpr Long ROW = WIDTH * sizeof(T);
    if (to.twin) __builtin_memcpy(to.twin + tile.first * ROW, to.data + tile.first * ROW, tile.count * ROW);
}

// How many rows the call takes.
INLINE Long choose_rows(const Call* call) {
    if (!call->where) return call->rows;
    Long count = 0, *index = call->index, rows = call->rows;
    for (Long row = 0; row < rows; row++)
        if (row % 8 == 0 && row + 8 <= rows && !load<Long>(call->where + row)) row += 7;
        else if (call->where[row]) index[count++] = row;
    return count;
}

// One pass over the rows. They are cut into chunks by their number alone, each chunk has its own sums, and those are
// added in order. So the result does not depend on the threads.
struct Pass {
    const Call* call;
    Long rows;
    void (*tile)(const Call&, char* shared, const Tile&, char* scratch, char* sums);
    char* sums;  // The first chunk's, and in the end the total.
    Long sum_bytes, scratch_bytes;

    char* sums_of(Long chunk) const { return chunk ? call->partial + (chunk - 1) * sum_bytes : sums; }

    void share(int thread, int threads) const {
        Long tiles = (rows + TILE - 1) / TILE;
        for (Long chunk = thread * call->chunks / threads; chunk < (thread + 1) * call->chunks / threads; chunk++) {
            if (sum_bytes) __builtin_memset(sums_of(chunk), 0, sum_bytes);
            for (Long t = chunk * tiles / call->chunks; t < (chunk + 1) * tiles / call->chunks && !call->flags[0]; t++) {
                Tile some;
                some.first = t * TILE;
                some.count = rows - some.first < TILE ? rows - some.first : TILE;
                for (int lane = 0; lane < TILE; lane++) {
                    Long row = some.rows[0][lane] = some.first + (lane < some.count ? lane : some.count - 1);
                    some.rows[1][lane] = call->index ? call->index[row] : call->first + row;
                }
                tile(*call, call->shared, some, call->scratch + thread * scratch_bytes, sums_of(chunk));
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
            for (Long i = 0; i < sum_bytes; i += sizeof(float) * LANES)
                store(sums + i, load<Vector<float, LANES>>(sums + i) + load<Vector<float, LANES>>(sums_of(chunk) + i));
    }
};
#endif
