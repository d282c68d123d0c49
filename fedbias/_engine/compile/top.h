// Which of equal keys are among the top K depends on the algorithm, and ties are common under
// discrete noise. So this picks from the standard library's algorithms as torch's topk does.
template <int64_t N, int64_t K, bool LARGEST, bool SORTED, class T>
static void top_of(T* __restrict top, int64_t* __restrict order, int64_t* scratch,
                   const T* __restrict keys) {
    struct Entry { T key; int64_t place; };
    Entry* const entries = (Entry*)scratch;
    const auto ahead = [](const Entry& a, const Entry& b) { return precedes<LARGEST>(a.key, b.key); };
    EACH(l, LANES) {
        EACH(i, N) entries[i] = {keys[i * LANES + l], i};
        if constexpr (K * 64 <= N) std::partial_sort(entries, entries + K, entries + N, ahead);
        else {
            std::nth_element(entries, entries + K - 1, entries + N, ahead);
            if constexpr (SORTED) std::sort(entries, entries + K - 1, ahead);
        }
        EACH(i, K) { top[i * LANES + l] = entries[i].key; order[i * LANES + l] = entries[i].place; }
    }
}
