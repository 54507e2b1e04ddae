// Products with many activation rows, in either orientation. A tile of weights is decoded into the second-level cache
// and then used by every row. Vectors run along the batch and weights are broadcast, so tiles need no transposing.

class Gemm {
  public:
    Gemm(const Pool& pool, const Product& p)
        : pool_(pool),
          p_(p),
          decode_(*p.weight),
          batch_(round_up(divide_up(p.m, divide_up(p.m, kMaxBatch)), kPair)),
          panels_(batch_ * p.k * Index(sizeof(float))),
          workspaces_(pool.threads * Index(sizeof(Workspace))) {}

    void run() const {
        const Index width = min(round_up(divide_up(p_.n, 4 * pool_.threads), kColumns), kWidth);
        for (Index m = 0; m < p_.m; m += batch_) {
            const Index rows = min(batch_, p_.m - m);
            for_each_task(pool_, divide_up(rows, kPair), [&](Index panel, int) { pack_panel(m, rows, panel); });
            for_each_task(pool_, divide_up(p_.n, width), [&](Index task, int worker) {
                multiply(static_cast<Workspace*>(workspaces_.data)[worker], m, rows, task * width,
                         min(width, p_.n - task * width));
            });
        }
    }

  private:
    static constexpr int kColumns = 6;  // outputs per register block, each two vectors of batch rows
    static constexpr Index kDepth = 256, kWidth = 16 * kColumns, kMaxBatch = 384;
    // Padding takes what a decoder writes past a row, and keeps rows out of each other's cache sets.
    static constexpr Index kPadding = 48;

    struct alignas(64) Workspace {
        float tile[(kDepth + kPadding) * (kWidth + kPadding)];
        float sums[kMaxBatch / kPair][kWidth][kPair];
    };

    // The activations from depth k of a panel of kPair rows, stored [k][row].
    float* panel_at(Index panel, Index k) const {
        return static_cast<float*>(panels_.data) + (panel * p_.k + k) * kPair;
    }

    void pack_panel(Index m, Index rows, Index panel) const {
        const Index filled = min<Index>(kPair, rows - panel * kPair);
        float x[kPair][kDepth + kLanes] = {};
        for (Index k = 0; k < p_.k; k += kDepth) {
            const Index depth = min(kDepth, p_.k - k);
            for (Index r = 0; r < filled; ++r) load_activations(p_, m + panel * kPair + r, k, depth, x[r]);
            float* const out = panel_at(panel, k);
            for (Index i = 0; i < depth; ++i) {
                for (int r = 0; r < kPair; ++r) out[i * kPair + r] = x[r][i];
            }
        }
    }

    void multiply(Workspace& space, Index m, Index rows, Index n, Index width) const {
        const Index panels = divide_up(rows, kPair), padded = round_up(width, kColumns);
        __builtin_memset(space.sums, 0, std::size_t(panels) * sizeof space.sums[0]);
        for (Index k = 0; k < p_.k; k += kDepth) {
            const Index depth = min(kDepth, p_.k - k);
            if (p_.transposed) {
                for (Index i = 0; i < depth; ++i) {
                    float* const row = space.tile + i * (kWidth + kPadding);
                    decode_(Row(*p_.weight, k + i), n, width, row);
                    for (Index j = width; j < padded; ++j) row[j] = 0;
                }
                accumulate<1, kWidth + kPadding>(space, panels, padded, k, depth);
            } else {
                for (Index j = 0; j < padded; ++j) {
                    float* const row = space.tile + j * (kDepth + kPadding);
                    if (j < width) decode_(Row(*p_.weight, n + j), k, depth, row);
                    else __builtin_memset(row, 0, kDepth * sizeof(float));
                }
                accumulate<kDepth + kPadding, 1>(space, panels, padded, k, depth);
            }
        }
        Buffer<float> results;
        for (Index r = 0; r < rows; ++r) {
            for (Index j = 0; j < width; ++j) results[j] = space.sums[r / kPair][j][r % kPair];
            finish(p_, m + r, n, width, results);
        }
    }

    template <Index ColumnStride, Index DepthStride>
    __attribute__((noinline)) void accumulate(Workspace& space, Index panels, Index width, Index k, Index depth) const {
        for (Index panel = 0; panel < panels; ++panel) {
            const float* const x = panel_at(panel, k);
            const float* const next = panel_at(panel + 1 < panels ? panel + 1 : panel, k);
            for (Index j = 0; j < width; j += kColumns) {
                // Each register block fetches its share of the next panel.
                constexpr Index kShare = kDepth * kPair * kColumns / kWidth;
                for (Index i = j / kColumns * kShare; i < min((j / kColumns + 1) * kShare, depth * kPair); i += 16) {
                    __builtin_prefetch(next + i, 0, 2);
                }
                const float* const w = space.tile + j * ColumnStride;
                Floats low[kColumns] = {}, high[kColumns] = {};
#pragma GCC unroll 4
                for (Index i = 0; i < depth; ++i) {
                    const Floats x_low = load<Floats>(x + i * kPair), x_high = load<Floats>(x + i * kPair + kLanes);
                    for (int c = 0; c < kColumns; ++c) {
                        const Floats weight = splat(w[c * ColumnStride + i * DepthStride]);
                        low[c] = fma(weight, x_low, low[c]);
                        high[c] = fma(weight, x_high, high[c]);
                    }
                }
#pragma GCC unroll 6
                for (int c = 0; c < kColumns; ++c) {
                    float* const sums = space.sums[panel][j + c];
                    store(sums, load<Floats>(sums) + low[c]);
                    store(sums + kLanes, load<Floats>(sums + kLanes) + high[c]);
                }
            }
        }
    }

    const Pool& pool_;
    const Product& p_;
    const Decoder decode_;
    const Index batch_;  // activation rows packed at a time
    Scratch panels_, workspaces_;
};

inline void gemm(const Pool& pool, const Product& p) { Gemm(pool, p).run(); }
