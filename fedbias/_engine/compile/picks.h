// The loops of _base/random/picks.py, which defines what they do.

// Doty-Humphrey's SFC64, with its state in registers.
EXPORT void next_words(uint64_t* state, int64_t count, uint64_t* __restrict result) {
    uint64_t a = state[0], b = state[1], c = state[2], counter = state[3];
    EACH(k, count) {
        const uint64_t word = result[k] = a + b + counter++;
        a = b ^ b >> 11;
        b = 9 * c;
        c = (c << 24 | c >> 40) + word;
    }
    state[0] = a; state[1] = b; state[2] = c; state[3] = counter;
}

template <class Word, class Product>
INLINE int64_t pick(const Word* __restrict words, const int32_t* __restrict lows,
                 const uint32_t* __restrict counts, const uint32_t* __restrict surplus, int64_t rows,
                 int64_t columns, int32_t* __restrict picks, int64_t* __restrict rejected) {
    int64_t found = 0;
    for (int64_t first = 0; first < rows * columns; first += columns) {
        uint32_t any = 0;
        for (int64_t k = 0; k < columns; k++) {
            const Product product = (Product)words[first + k] * counts[k];
            picks[first + k] = (int32_t)(product >> 8 * sizeof(Word)) + lows[k];
            any |= (uint32_t)(Word)product < surplus[k];
        }
        for (int64_t k = 0; any && k < columns; k++) {
            rejected[found] = first + k;
            found += (Word)(words[first + k] * counts[k]) < surplus[k];
        }
    }
    return found;
}

EXPORT int64_t pick_words(const void* words, int64_t bytes, const int32_t* lows, const uint32_t* counts,
                           const uint32_t* surplus, int64_t rows, int64_t columns, int32_t* picks,
                           int64_t* rejected) {
    if (bytes == 2)
        return pick<uint16_t, uint32_t>((const uint16_t*)words, lows, counts, surplus, rows, columns, picks, rejected);
    return pick<uint32_t, uint64_t>((const uint32_t*)words, lows, counts, surplus, rows, columns, picks, rejected);
}

EXPORT void to_signs(const uint8_t* __restrict bytes, int64_t count, int8_t* __restrict result) {
    int8_t table[256][8];
    EACH(k, 256 * 8) table[k / 8][k % 8] = (k / 8 << k % 8) & 128 ? -1 : 1;
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < count; k++) memcpy(result + 8 * k, table[bytes[k]], 8);
}

// Returns 1 at a place outside the total. The sums of a few steps stay in cache through all the
// rounds, while the places of a later round are fetched.
EXPORT int64_t tally(double* __restrict total, int64_t stride, const int32_t* __restrict places,
                     const double* __restrict values, int64_t rounds, int64_t chains, int64_t steps,
                     int64_t size, int64_t columns) {
    const int64_t few = 1 + 3072 / size, ahead = 3 * chains * steps * columns;
    EACH(chain, chains)
        for (int64_t first = 0; first < steps; first += few)
            EACH(round, rounds)
                for (int64_t step = first; step < first + few && step < steps; step++) {
                    double* const sums = total + chain * stride + step * size;
                    const int32_t* own = places + ((round * chains + chain) * steps + step) * columns;
                    __builtin_prefetch(own + ahead);
                    __builtin_prefetch(own + ahead + 16);
                    __builtin_prefetch(sums + few * size + 8 * round);
                    _Pragma("GCC unroll 4") for (int64_t k = 0; k < columns; k++) {
                        if ((uint64_t)own[k] >= (uint64_t)size) return 1;
                        sums[own[k]] += values[k];
                    }
                }
    return 0;
}
