// Products with rows that each lane picks from a shared table. Zeros pad its WIDTH columns to STRIDE.
//
// Vectors run along a row here, and not across lanes, so that a row is read where it lies. Four
// lanes go at a time. A row is cut into tiles of four numbers, of which the last may overlap.

typedef double Four __attribute__((vector_size(32)));

// A row need not be aligned, and memcpy is the one way to say so that every compiler heeds.
INLINE Four load_four(const double* first) { Four a; memcpy(&a, first, sizeof a); return a; }
INLINE void store_four(double* first, const Four& a) { memcpy(first, &a, sizeof a); }
INLINE Four mul_add(const Four& a, const Four& b, const Four& c) {
#if defined(__clang__)
#pragma clang fp contract(on)
#elif defined(__FMA__)
    return __builtin_ia32_vfmaddpd256(a, b, c);
#endif
    return a * b + c;
}
#define UNROLLED(i, n) _Pragma("GCC unroll 12") for (int64_t i = 0; i < n; i++)
INLINE Four spread(double a) { return Four{a, a, a, a}; }
INLINE int64_t tile_start(int64_t tile, int64_t width) { return 4 * tile + 4 <= width ? 4 * tile : width - 4; }

#if __has_builtin(__builtin_shufflevector)
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int64_t Places __attribute__((vector_size(32)));
#define PICK(a, b, ...) __builtin_shuffle(a, b, Places{__VA_ARGS__})
#endif

INLINE void transpose(Four* a) {
    const Four p = PICK(a[0], a[1], 0, 4, 2, 6), q = PICK(a[0], a[1], 1, 5, 3, 7);
    const Four r = PICK(a[2], a[3], 0, 4, 2, 6), s = PICK(a[2], a[3], 1, 5, 3, 7);
    a[0] = PICK(p, r, 0, 1, 4, 5); a[1] = PICK(q, s, 0, 1, 4, 5);
    a[2] = PICK(p, r, 2, 3, 6, 7); a[3] = PICK(q, s, 2, 3, 6, 7);
}

INLINE Four sum_each(const Four* a) {
    const Four p = PICK(a[0], a[1], 0, 4, 2, 6) + PICK(a[0], a[1], 1, 5, 3, 7);
    const Four r = PICK(a[2], a[3], 0, 4, 2, 6) + PICK(a[2], a[3], 1, 5, 3, 7);
    return PICK(p, r, 0, 1, 4, 5) + PICK(p, r, 2, 3, 6, 7);
}

// Both products take up to three tiles at a time, whose twelve vectors stay in registers.
constexpr int64_t SPAN = 3;

// Set, or add to, out[b] the part of `dot_rows` that COUNT tiles make up, from tile `first` on.
template <int64_t BATCH, int64_t WIDTH, int64_t STRIDE, int64_t COUNT>
INLINE void dot_tiles(double* __restrict out, const double* table, const int64_t* rows, const double* vectors,
                      int64_t first) {
    if constexpr (COUNT > 0) {
        Four own[COUNT][4];
        UNROLLED(t, COUNT) {
            UNROLLED(k, 4) {
                const int64_t i = tile_start(first + t, STRIDE) + k;
                own[t][k] = i < 4 * (first + t) || i >= WIDTH ? Four{} : load_four(vectors + i * LANES);
            }
            transpose(own[t]);
        }
        EACH(b, BATCH) {
            Four parts[4];
            UNROLLED(k, 4) {
                const double* const row = table + rows[b * LANES + k] * STRIDE;
                parts[k] = load_four(row + tile_start(first, STRIDE)) * own[0][k];
                UNROLLED(t, COUNT - 1)
                    parts[k] = mul_add(load_four(row + tile_start(first + t + 1, STRIDE)), own[t + 1][k], parts[k]);
            }
            store_four(out + b * LANES, first ? load_four(out + b * LANES) + sum_each(parts) : sum_each(parts));
        }
    }
}

// out[b] = the sum over i of table[rows[b], i] * vectors[i]
template <int64_t BATCH, int64_t WIDTH, int64_t STRIDE>
APART void dot_rows(double* __restrict out, const double* __restrict table,
                    const int64_t* __restrict rows, const double* __restrict vectors) {
    constexpr int64_t TILES = (WIDTH + 3) / 4;
    EACH(group, LANES / 4) {
        const int64_t l = 4 * group;
        EACH(span, TILES / SPAN) dot_tiles<BATCH, WIDTH, STRIDE, SPAN>(out + l, table, rows + l, vectors + l, span * SPAN);
        dot_tiles<BATCH, WIDTH, STRIDE, TILES % SPAN>(out + l, table, rows + l, vectors + l, TILES / SPAN * SPAN);
    }
}

template <int64_t BATCH, int64_t WIDTH, int64_t STRIDE, int64_t COUNT>
INLINE void combine_tiles(double* __restrict out, const double* table, const int64_t* rows, const double* weights,
                          int64_t first) {
    if constexpr (COUNT > 0) {
        Four own[COUNT][4];
        UNROLLED(t, COUNT) UNROLLED(k, 4) own[t][k] = Four{};
        EACH(b, BATCH) UNROLLED(k, 4) {
            const double* const row = table + rows[b * LANES + k] * STRIDE;
            const Four weight = spread(weights[b * LANES + k]);
            UNROLLED(t, COUNT) own[t][k] = mul_add(load_four(row + tile_start(first + t, STRIDE)), weight, own[t][k]);
        }
        UNROLLED(t, COUNT) {
            transpose(own[t]);
            UNROLLED(k, 4)
                if (const int64_t i = tile_start(first + t, STRIDE) + k; i < WIDTH) store_four(out + i * LANES, own[t][k]);
        }
    }
}

// out[i] = the sum over b of table[rows[b], i] * weights[b]
template <int64_t BATCH, int64_t WIDTH, int64_t STRIDE>
APART void combine_rows(double* __restrict out, const double* __restrict table,
                        const int64_t* __restrict rows, const double* __restrict weights) {
    constexpr int64_t TILES = (WIDTH + 3) / 4;
    EACH(group, LANES / 4) {
        const int64_t l = 4 * group;
        EACH(span, TILES / SPAN) combine_tiles<BATCH, WIDTH, STRIDE, SPAN>(out + l, table, rows + l, weights + l, span * SPAN);
        combine_tiles<BATCH, WIDTH, STRIDE, TILES % SPAN>(out + l, table, rows + l, weights + l, TILES / SPAN * SPAN);
    }
}

// out[i] = table[rows[0], i]
template <int64_t WIDTH>
static void take_row(double* __restrict out, const double* __restrict table, const int64_t* __restrict rows) {
    EACH(t, (WIDTH + 3) / 4)
        for (int64_t l = 0, i = tile_start(t, WIDTH); l < LANES; l += 4) {
            Four tile[4];
            for (int64_t k = 0; k < 4; k++) tile[k] = load_four(table + rows[l + k] * WIDTH + i);
            transpose(tile);
            for (int64_t k = 0; k < 4; k++) store_four(out + (i + k) * LANES + l, tile[k]);
        }
}
