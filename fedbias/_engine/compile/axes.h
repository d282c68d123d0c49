// Operations along an axis of N numbers, for each lane. As in torch, NaN is the largest number.

template <class T> INLINE bool less(T a, T b) { return (a < b) | ((a == a) & (b != b)); }
template <bool DESCENDING, class T> INLINE bool precedes(T a, T b) {
    return DESCENDING ? less(b, a) : less(a, b);
}

// The first of the largest or smallest keys, or else the first NaN; and its place.
template <int64_t N, bool LARGEST, class T>
INLINE void extreme_of(T* __restrict best, int64_t* __restrict place, const T* __restrict keys) {
    EACH_LANE { best[l] = keys[l]; place[l] = 0; }
    EACH(i, N) EACH_LANE {
        const T key = keys[i * LANES + l], held = best[l];
        const bool wins = (held == held) & ((key != key) | (LARGEST ? key > held : key < held));
        best[l] = wins ? key : held;
        place[l] = wins ? i : place[l];
    }
}

template <int64_t N, bool PRODUCT, class T>
INLINE void scan_of(T* __restrict running, const T* __restrict terms) {
    EACH_LANE running[l] = PRODUCT ? terms[l] : 0 + terms[l];
    EACH(i, N - 1) EACH_LANE {
        const T before = running[i * LANES + l], term = terms[(i + 1) * LANES + l];
        running[(i + 1) * LANES + l] = PRODUCT ? before * term : before + term;
    }
}

// Batcher's odd-even merge sort. It makes the same comparisons whatever the keys are, so all lanes
// sort at once. Equal keys keep their order.
template <int64_t N, bool DESCENDING, class T>
static void sort_of(T* __restrict sorted, int64_t* __restrict order, const T* __restrict keys) {
    EACH(i, N) EACH_LANE { sorted[i * LANES + l] = keys[i * LANES + l]; order[i * LANES + l] = i; }
    for (int64_t merged = 1; merged < N; merged *= 2)
        for (int64_t gap = merged; gap > 0; gap /= 2)
            for (int64_t first = gap % merged; first + gap < N; first += 2 * gap)
                for (int64_t i = first; i < first + gap && i + gap < N; i++) {
                    if ((i ^ (i + gap)) >= 2 * merged) continue;  // they are in different merges
                    EACH_LANE {
                        const int64_t low = i * LANES + l, high = low + gap * LANES;
                        const int64_t from_low = order[low], from_high = order[high];
                        const T a = sorted[low], b = sorted[high];
                        const bool swap = precedes<DESCENDING>(b, a) |
                                          (!precedes<DESCENDING>(a, b) & (from_high < from_low));
                        sorted[low] = swap ? b : a; order[low] = swap ? from_high : from_low;
                        sorted[high] = swap ? a : b; order[high] = swap ? from_low : from_high;
                    }
                }
}
