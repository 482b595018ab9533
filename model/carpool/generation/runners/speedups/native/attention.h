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
    float top = -INFINITY, sum = 0;
#pragma omp simd reduction(max : top)
    for (int64_t n = 0; n < count; n++) top = std::max(top, scores[n]);
#pragma omp simd reduction(+ : sum)
    for (int64_t n = 0; n < count; n++) sum += scores[n] = exponential(scores[n] - top);
    for (int64_t n = 0; n < count; n++) scores[n] *= 1 / sum;
}

// WIDTH vectors of a head are held in registers at once.
template <int WIDTH>
void attend_tile(const Heads& h, const Tile& tile, const int64_t* table, int64_t kv_head,
                 float* scores) {
    const int64_t group = h.heads / h.kv_heads, stride = h.kv_heads * h.size;
    const int64_t end = tile.first_position + tile.tokens;
    auto first_key = [&](int64_t token) {
        return h.window ? std::max<int64_t>(0, tile.first_position + token + 1 - h.window) : 0;
    };
    // Calls `visit` for each block and query, with the block's keys that the query may see.
    auto each_block = [&](const float* cache, auto visit) __attribute__((always_inline)) {
        for (int64_t start = first_key(0) / BLOCK * BLOCK; start < end; start += BLOCK) {
            const float* block = cache + table[start / BLOCK] * BLOCK * stride + kv_head * h.size;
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
        for (int64_t part = 0; part < h.size; part += 8 * WIDTH) {
            Eight query[WIDTH];
            const float* from = h.queries + token * h.query_stride + head * h.size + part;
            for (int v = 0; v < WIDTH; v++) query[v] = load<Eight>(from + 8 * v) * h.scale;
            for (int64_t n = 0; n < count; n++) {
                Eight sum = {};
                for (int v = 0; v < WIDTH; v++)
                    sum += query[v] * load<Eight>(keys + n * stride + part + 8 * v);
                own[n] = total(sum) + (part ? own[n] : 0);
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
        for (int64_t part = 0; part < h.size; part += 8 * WIDTH) {
            Eight sums[WIDTH];
            float* out = h.out + (token * h.heads + head) * h.size + part;
            for (int v = 0; v < WIDTH; v++) sums[v] = load<Eight>(out + 8 * v);
            for (int64_t n = 0; n < count; n++)
                for (int v = 0; v < WIDTH; v++)
                    sums[v] += own[n] * load<Eight>(values + n * stride + part + 8 * v);
            for (int v = 0; v < WIDTH; v++) store(out + 8 * v, sums[v]);
        }
    });
}

inline void attend(const Heads& h, const Attention& plan) {
    float* scores = plan.scores + omp_get_thread_num() * plan.scores_per_thread;
    auto* kernel = h.size % 64 ? attend_tile<1> : attend_tile<8>;
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t tile = 0; tile < plan.tile_count; tile++)
        for (int64_t head = 0; head < h.kv_heads; head++)
            kernel(h, plan.tiles[tile], plan.tables + plan.tiles[tile].table_start, head, scores);
}
