// Products of matrices, of which each lane has its own or all lanes share one.
//
// A vector holds one entry of several lanes' matrices, so small matrices waste none of it and nothing
// is packed. A tile of the result stays in registers while its terms are added.

#if defined(__AVX512F__) && LANES >= 8
typedef double Pack __attribute__((vector_size(64)));
INLINE Pack mul_add(const Pack& a, const Pack& b, const Pack& c) {
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);  // every lane, with the usual rounding
}
#else
typedef Four Pack;
#endif
constexpr int64_t PACKED = sizeof(Pack) / 8;
INLINE Pack load_pack(const double* first) { Pack a; memcpy(&a, first, sizeof a); return a; }
INLINE void store_pack(double* first, const Pack& a) { memcpy(first, &a, sizeof a); }

// Entry (i, j) is number i * DOWN + j * ACROSS.
template <bool SHARED, int64_t DOWN, int64_t ACROSS>
struct Matrix {
    const double* first;
    Matrix from(int64_t i, int64_t j, int64_t l) const {
        const int64_t place = i * DOWN + j * ACROSS;
        return {first + (SHARED ? place : place * LANES + l)};
    }
    Pack at(int64_t i, int64_t j) const {
        const double* const entry = from(i, j, 0).first;
        return SHARED ? *entry - Pack{} : load_pack(entry);
    }
};

template <int64_t N> struct Whole { static constexpr int64_t value = N; };
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Set, or add to, HEIGHT rows and WIDTH columns of a result that has N columns.
template <int64_t HEIGHT, int64_t WIDTH, int64_t N, class Left, class Right>
INLINE void multiply_tile(double* out, Left left, Right right, int64_t terms, bool fresh) {
    if constexpr (HEIGHT > 0 && WIDTH > 0) EACH(group, LANES / PACKED) {
        const int64_t l = PACKED * group;
        Pack sums[HEIGHT][WIDTH];
        UNROLLED(i, HEIGHT) UNROLLED(j, WIDTH)
            sums[i][j] = fresh ? Pack{} : load_pack(out + (i * N + j) * LANES + l);
        EACH(k, terms) {
            const Left column = left.from(0, k, l);
            const Right row = right.from(k, 0, l);
            UNROLLED(j, WIDTH) UNROLLED(i, HEIGHT)
                sums[i][j] = mul_add(column.at(i, 0), row.at(0, j), sums[i][j]);
        }
        UNROLLED(i, HEIGHT) UNROLLED(j, WIDTH) store_pack(out + (i * N + j) * LANES + l, sums[i][j]);
    }
}

// out, M by N, is left, M by K, times right. Each entry's terms are added in their order.
template <int64_t M, int64_t N, int64_t K, class Left, class Right>
APART void multiply(double* __restrict out, Left left, Right right) {
    // Twelve sums and their factors fill AVX2's sixteen registers.
    constexpr int64_t HEIGHT = least(M, N == 1 ? 8 : 3);
    constexpr int64_t WIDTH = least(N, M == 1 ? 8 : 4);
    // A tile's rows of `left` then stay in the first cache, and a panel of `right` in the second.
    constexpr int64_t TERMS = 64, PANEL = 16 * WIDTH;
    for (int64_t panel = 0; panel < N; panel += PANEL)
        for (int64_t k = 0; k < K; k += TERMS) {
            const int64_t terms = least(TERMS, K - k), end = least(N, panel + PANEL);
            const auto band = [&](auto height, int64_t i) {
                const Left rows = left.from(i, k, 0);
                double* const first = out + i * N * LANES;
                int64_t j = panel;
                _Pragma("GCC unroll 1") for (; j + WIDTH <= end; j += WIDTH)
                    multiply_tile<decltype(height)::value, WIDTH, N>(first + j * LANES, rows, right.from(k, j, 0), terms, !k);
                if (j < end)
                    multiply_tile<decltype(height)::value, N % WIDTH, N>(first + j * LANES, rows, right.from(k, j, 0), terms, !k);
            };
            EACH(i, M / HEIGHT) band(Whole<HEIGHT>(), i * HEIGHT);
            band(Whole<M % HEIGHT>(), M - M % HEIGHT);
        }
}
