// Causal attention that reads keys and values in place, in their blocks.
#pragma once
#include <omp.h>

#include "vectors.h"

constexpr int BLOCK = 16;

// A few neighbouring tokens of one row, which share each block while it is in the cache.
struct Tile {
    int64_t first_token, tokens, first_position, table_start;
};

struct Attention {
    const Tile* tiles;
    const int64_t* tables;
    float* scores;  // Room for each thread
    int64_t tile_count, scores_per_thread;
};

struct Heads {
    const float *queries, *keys, *values;  // Keys and values are [slot][head][dimension].
    float* out;
    int64_t query_stride, heads, kv_heads, size, window;
    float scale;
};

INLINE void soften(float* scores, int64_t count) {
    const int64_t whole = count / LANES * LANES;
    Floats tail = Floats{} - INFINITY;
    std::memcpy(&tail, scores + whole, (count - whole) * sizeof(float));
    Floats tops = tail;
    for (int64_t n = 0; n < whole; n += LANES) {
        const Floats some = load<Floats>(scores + n);
        tops = some > tops ? some : tops;
    }
    float top = tops[0], sum = 0;
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    Floats sums = tail = exponential(tail - top);
    for (int64_t n = 0; n < whole; n += LANES) {
        const Floats some = exponential(load<Floats>(scores + n) - top);
        store(scores + n, some), sums += some;
    }
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    for (int64_t n = 0; n < whole; n++) scores[n] *= 1 / sum;
    tail *= 1 / sum;
    std::memcpy(scores + whole, &tail, (count - whole) * sizeof(float));
}

// WIDTH vectors of a head are held in registers at once.
template <class Vector, int WIDTH>
void attend_tile(const Heads& h, const Tile& tile, const int64_t* table, int64_t kv_head,
                 float* scores) {
    constexpr int STEP = sizeof(Vector) / sizeof(float);
    const int64_t group = h.heads / h.kv_heads, stride = h.kv_heads * h.size;
    const int64_t end = tile.first_position + tile.tokens;
    auto first_key = [&](int64_t token) {
        return h.window ? std::max<int64_t>(0, tile.first_position + token + 1 - h.window) : 0;
    };
    auto block_at = [&](const float* cache, int64_t start) {
        return cache + table[start / BLOCK] * BLOCK * stride + kv_head * h.size;
    };
    auto fetch = [&](const float* cache, int64_t start) __attribute__((always_inline)) {
        const float* block = block_at(cache, start);
        for (int64_t n = 0; n < std::min<int64_t>(BLOCK, end - start); n++)
            for (int64_t line = 0; line < h.size; line += 16) __builtin_prefetch(block + n * stride + line);
    };
    // Calls `visit` for each block and query, with the block's keys that the query may see.
    auto each_block = [&](const float* cache, auto visit) __attribute__((always_inline)) {
        for (int64_t start = first_key(0) / BLOCK * BLOCK; start < end; start += BLOCK) {
            const float* block = block_at(cache, start);
            // Blocks lie anywhere, so the CPU cannot guess which comes next.
            if (start + BLOCK < end)
                fetch(cache, start + BLOCK);
            else if (cache == h.keys)
                fetch(h.values, first_key(0) / BLOCK * BLOCK);
            for (int64_t token = 0; token < tile.tokens; token++) {
                const int64_t from = std::max(start, first_key(token));
                const int64_t to = std::min(start + BLOCK, tile.first_position + token + 1);
                for (int64_t member = 0; member < group && from < to; member++)
                    visit(tile.first_token + token, kv_head * group + member,
                          block + (from - start) * stride, to - from,
                          scores + (token * group + member) * end + from);
            }
        }
    };

    each_block(h.keys, [&](int64_t token, int64_t head, const float* keys, int64_t count, float* own) {
        for (int64_t part = 0; part < h.size; part += STEP * WIDTH) {
            Vector query[WIDTH];
            const float* from = h.queries + token * h.query_stride + head * h.size + part;
            for (int v = 0; v < WIDTH; v++) query[v] = load<Vector>(from + STEP * v) * h.scale;
            for (int64_t n = 0; n < count; n += 4) {
                Vector sums[4] = {};
                for (int k = 0; k < 4; k++) {
                    const float* key = keys + std::min(n + k, count - 1) * stride + part;
                    for (int v = 0; v < WIDTH; v++) sums[k] += query[v] * load<Vector>(key + STEP * v);
                }
                const __m128 four = totals(sums);
                if (n + 4 <= count && !part)
                    store(own + n, four);
                else
                    for (int k = 0; k < 4 && n + k < count; k++)
                        own[n + k] = four[k] + (part ? own[n + k] : 0);
            }
        }
    });
    for (int64_t token = 0; token < tile.tokens; token++) {
        const int64_t from = first_key(token), count = tile.first_position + token + 1 - from;
        for (int64_t member = 0; member < group; member++)
            soften(scores + (token * group + member) * end + from, count);
        float* out = h.out + ((tile.first_token + token) * h.heads + kv_head * group) * h.size;
        std::fill_n(out, group * h.size, 0.0f);
    }
    each_block(h.values, [&](int64_t token, int64_t head, const float* values, int64_t count, float* own) {
        for (int64_t part = 0; part < h.size; part += STEP * WIDTH) {
            Vector sums[WIDTH];
            float* out = h.out + (token * h.heads + head) * h.size + part;
            for (int v = 0; v < WIDTH; v++) sums[v] = load<Vector>(out + STEP * v);
            for (int64_t n = 0; n < count; n++)
                for (int v = 0; v < WIDTH; v++)
                    sums[v] += own[n] * load<Vector>(values + n * stride + part + STEP * v);
            for (int v = 0; v < WIDTH; v++) store(out + STEP * v, sums[v]);
        }
    });
}

inline void attend(const Heads& h, const Attention& plan) {
    float* scores = plan.scores + omp_get_thread_num() * plan.scores_per_thread;
    auto* kernel = h.size % 64 ? attend_tile<Eight, 1> : attend_tile<Floats, 64 / LANES>;
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t tile = 0; tile < plan.tile_count; tile++)
        for (int64_t head = 0; head < h.kv_heads; head++)
            kernel(h, plan.tiles[tile], plan.tables + plan.tiles[tile].table_start, head, scores);
}
