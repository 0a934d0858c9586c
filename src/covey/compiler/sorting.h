// Sorting, and the first few of a sort. Each row has `count` keys, then room for the places that they came from, and for a copy.

// An integer that is in the order of a number. NaN is the greatest, and the two zeros are equal.
template <class K, class V, Long MOST> INLINE K ordinal_of_float(V a) {
    K bits = same_bits<K>(a), size = bits & K(MOST);
    return a != a ? K(MOST) : bits < 0 ? -size : size;
}

// How equal keys are ordered: as they came; or as an unstable torch.sort leaves them, or torch.topk, sorted or not.
enum Ties { STABLE, QUICKSORT, TOP, UNSORTED_TOP };

// Sorting one row. Unless it is asked to be stable, torch on a CPU leaves equal keys where quicksort, quickselect or a heap
// happens to put them. So this makes the same moves as those do on Linux.
template <class T, int N> struct Selection {
    T *keys, *places;

    METHOD bool less(int a, int b) const { return keys[a * N] < keys[b * N]; }
    METHOD void swap(int a, int b) const {
        T key = keys[a * N], place = places[a * N];
        keys[a * N] = keys[b * N], places[a * N] = places[b * N];
        keys[b * N] = key, places[b * N] = place;
    }
    METHOD void insertion_sort(int first, int last) const {
        for (int next = first + 1; next < last; next++) {
            T key = keys[next * N], place = places[next * N];
            int i = next;
            for (; i > first && key < keys[(i - 1) * N]; i--) keys[i * N] = keys[(i - 1) * N], places[i * N] = places[(i - 1) * N];
            keys[i * N] = key, places[i * N] = place;
        }
    }
    // Around the median of three. It gives the start of the upper part.
    METHOD int partition(int first, int last) const {
        int a = first + 1, b = first + (last - first) / 2, c = last - 1;
        swap(first, less(a, b) ? (less(b, c) ? b : less(a, c) ? c : a) : less(a, c) ? a : less(b, c) ? c : b);
        for (int low = first + 1, high = last - 1;; swap(low++, high--)) {
            while (less(low, first)) low++;
            while (less(first, high)) high--;
            if (low >= high) return low;
        }
    }
    // In a heap of that `size` at `first`, the entry at `top` sinks to a leaf, and rises again as far as it belongs.
    METHOD void sift(int first, int size, int top) const {
        int at = top;
        for (int child; (child = 2 * at + 1) < size; at = child) {
            child += child + 1 < size && !less(first + child + 1, first + child);
            swap(first + at, first + child);
        }
        for (; at > top && less(first + (at - 1) / 2, first + at); at = (at - 1) / 2) swap(first + at, first + (at - 1) / 2);
    }
    METHOD void heap_of_least(int first, int size, int last) const {
        for (int top = size / 2 - 1; top >= 0; top--) sift(first, size, top);
        for (int i = first + size; i < last; i++)
            if (less(i, first)) swap(i, first), sift(first, size, 0);
    }
    METHOD void heap_sort(int first, int size, int last) const {
        heap_of_least(first, size, last);
        while (--size > 0) swap(first, first + size), sift(first, size, 0);
    }
    // How often a range may be partitioned, before a heap takes over.
    METHOD int patience(int count) const {
        int depth = 0;
        while (count >>= 1) depth += 2;
        return depth;
    }
    METHOD void quick_select(int nth, int count) const {
        int first = 0, last = count;
        for (int depth = patience(count); last - first > 3; depth--) {
            if (!depth) return heap_of_least(first, nth + 1 - first, last), swap(first, nth);
            int cut = partition(first, last);
            (cut <= nth ? first : last) = cut;
        }
        insertion_sort(first, last);
    }
    METHOD void quick_sort(int count) const {
        struct { int last, depth; } waiting[64];
        waiting[0] = {count, patience(count)};
        for (int first = 0, top = 0; top >= 0;) {
            int last = waiting[top].last;
            if (last - first > 16 && waiting[top].depth--) {
                waiting[top + 1] = {partition(first, last), waiting[top].depth};
                top++;
                continue;
            }
            last - first > 16 ? heap_sort(first, last - first, last) : insertion_sort(first, last);
            first = last, top--;
        }
    }
    METHOD void run(int count, int wanted, Ties ties) const {
        if (ties == QUICKSORT) return quick_sort(count);
        if (wanted * 64 <= count) return heap_sort(0, wanted, count);
        quick_select(wanted - 1, count);
        if (ties == TOP) quick_sort(wanted - 1);
    }
};

template <class T, int N> struct Sorting {
    typedef Vector<T, N> K;

    INLINE K ordinal(Vector<float, N> a) { return ordinal_of_float<K, decltype(a), 0x7fffffff>(a); }
    INLINE K ordinal(Vector<double, N> a) { return ordinal_of_float<K, decltype(a), 0x7fffffffffffffff>(a); }
    INLINE K ordinal(K a) { return a; }

    // Of two equal keys, the one that came first goes first.
    INLINE void exchange(T* keys, int count, int a, int b) {
        T* places = keys + count * N;
        K x = load<K>(keys + a * N), y = load<K>(keys + b * N), i = load<K>(places + a * N), j = load<K>(places + b * N);
        auto swaps = (x > y) | ((x == y) & (i > j));
        store<K>(keys + a * N, swaps ? y : x), store<K>(keys + b * N, swaps ? x : y);
        store<K>(places + a * N, swaps ? j : i), store<K>(places + b * N, swaps ? i : j);
    }

    // It sorts at least the `wanted` first. The pairs that it compares do not depend on the keys, so all lanes keep step.
    INLINE void in_lanes(T* keys, int count, int wanted) {
        int levels = 0;
        while (1 << levels < count) levels++;
        for (int i = 0; i < count; i++) store(keys + (count + i) * N, K(i));
        if (4 * wanted < levels * levels) {  // Each passes down through the best so far.
            for (int next = 1; next < count; next++)
                for (int i = 0; i < next && i < wanted; i++) exchange(keys, count, i, next);
            return;
        }
        for (int run = 1; run < count; run *= 2)  // Batcher's odd-even merge sort
            for (int gap = run; gap; gap /= 2)
                for (int start = gap % run; start + gap < count; start += 2 * gap)
                    if ((start ^ (start + gap)) < 2 * run)
                        for (int i = start; i < start + gap && i + gap < count; i++) exchange(keys, count, i, i + gap);
    }

    template <Ties TIES> OUTLINE void sort(T* keys, int count, int wanted) {
        if (TIES == STABLE) return in_lanes(keys, count, wanted);
        T *places = keys + count * N, *given = places + count * N;
        for (int i = 0; i < count; i++) store(given + i * N, load<K>(keys + i * N));
        in_lanes(keys, count, wanted + 1);
        K tied = K(TIES == UNSORTED_TOP);
        for (int i = 0; i < wanted && i + 1 < count; i++) tied = load<K>(keys + i * N) == load<K>(keys + (i + 1) * N) ? K(1) : tied;
        for (int i = 0; i < count; i++) {  // A row with a tie begins again.
            store<K>(keys + i * N, tied != 0 ? load<K>(given + i * N) : load<K>(keys + i * N));
            store<K>(places + i * N, tied != 0 ? K(i) : load<K>(places + i * N));
        }
        for (int lane = 0; lane < N; lane++)
            if (load<T>((T*)&tied + lane)) Selection<T, N>{keys + lane, places + lane}.run(count, wanted, TIES);
    }
};
