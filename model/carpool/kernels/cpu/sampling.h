// Samples one token from a row, as sampler.py does, but finds each filter's cut without sorting.
#pragma once
#include <vector>

#include "vectors.h"

struct SamplingRow {
    int64_t row, top_k;
    uint64_t noise_key;
    float temperature, top_p, min_p, typical_p;
};

// The tokens that the filters have kept so far. A token's gap is how far its log-probability is
// below the best one's.
class CandidateTokens {
  public:
    void start(const float* scores, int64_t vocabulary, float temperature) {
        for (auto* column : {&gaps, &weights, &distances}) column->resize(vocabulary);
        tokens.resize(count = vocabulary);
        float best = -INFINITY;
#pragma omp simd reduction(max : best)
        for (int64_t n = 0; n < vocabulary; n++) best = std::max(best, scores[n]);
        for (int64_t n = 0; n < vocabulary; n++) {
            gaps[n] = (best - scores[n]) / temperature;
            weights[n] = exponential(-gaps[n]);
            tokens[n] = n;
        }
    }

    void keep_top(int64_t k) {
        std::fill_n(distances.data(), count, 1.0f);
        keep(gaps, least_key_with(k, gaps, distances));
    }

    void keep_mass(float share) { keep(gaps, least_key_with(share * total(), gaps, weights)); }

    void keep_within(float gap) { keep(gaps, gap); }

    // Keeps the mass whose surprise is nearest the entropy. A gap and the mean gap are those two
    // less one and the same constant, so their difference is the same.
    void keep_typical(float share) {
        float mean = 0;
#pragma omp simd reduction(+ : mean)
        for (int64_t n = 0; n < count; n++) mean += gaps[n] < LARGEST ? gaps[n] * weights[n] : 0;
        const float mass = total();
        for (int64_t n = 0; n < count; n++) distances[n] = std::abs(gaps[n] - mean / mass);
        keep(distances, least_key_with(share * mass, distances, weights));
    }

    // This is the Gumbel-max trick with the noise of noise.py: the least -log(u) / weight wins.
    int64_t draw(uint64_t key) const {
        int64_t winner = -1;
        double least = INFINITY;
        for (int64_t n = 0; n < count; n++) {
            uint64_t state = tokens[n] * 0x9E3779B97F4A7C15 + key;
            state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
            state = (state ^ state >> 27) * 0x94D049BB133111EB;
            const double u = (int32_t(state >> 41) + 0.5) * 0x1p-23;
            if (1 - u >= least * weights[n] || !(gaps[n] < LARGEST)) continue;  // 1 - u < -log(u)
            if (double time = -std::log(u) / weights[n]; time < least) least = time, winner = tokens[n];
        }
        return winner;
    }

  private:
    static constexpr float LARGEST = 0x1p127f;
    std::vector<float> gaps, weights, distances;
    std::vector<int32_t> tokens;
    int64_t count = 0;

    using Column = std::vector<float>;

    float sum_up_to(float limit, const Column& keys, const Column& amounts) const {
        Floats sums[4] = {};
        int64_t n = 0;
        for (; n + 4 * LANES <= count; n += 4 * LANES)
            for (int part = 0; part < 4; part++) {
                const int64_t at = n + part * LANES;
                sums[part] += load<Floats>(&keys[at]) <= limit ? load<Floats>(&amounts[at]) : 0;
            }
        float sum = sum_lanes(sums);
        for (; n < count; n++) sum += keys[n] <= limit ? amounts[n] : 0;
        return sum;
    }

    float total() const { return sum_up_to(LARGEST, gaps, weights); }

    // Bisects on the bits, which are in the same order as the floats when none is negative.
    float least_key_with(float amount, const Column& keys, const Column& amounts) const {
        int32_t low = 0, high = __builtin_bit_cast(int32_t, LARGEST);
        while (low < high) {
            const int32_t middle = low + (high - low) / 2;
            const float sum = sum_up_to(__builtin_bit_cast(float, middle), keys, amounts);
            if (sum >= amount && sum > 0) high = middle;
            else low = middle + 1;
        }
        return __builtin_bit_cast(float, high);
    }

    void keep(const Column& keys, float limit) {
        int64_t kept = 0;
        for (int64_t n = 0; n < count; n++) {
            const bool stays = keys[n] <= limit;
            gaps[kept] = gaps[n], weights[kept] = weights[n], tokens[kept] = tokens[n];
            kept += stays;
        }
        count = kept;
    }
};

// Returns -1 if no token is possible.
inline int64_t sample_token(const float* scores, int64_t vocabulary, const SamplingRow& row) {
    static thread_local CandidateTokens candidates;
    candidates.start(scores + row.row * vocabulary, vocabulary, row.temperature);
    if (0 < row.top_k && row.top_k < vocabulary) candidates.keep_top(row.top_k);
    if (row.top_p < 1) candidates.keep_mass(row.top_p);
    if (row.min_p > 0) candidates.keep_within(-std::log(row.min_p));
    if (row.typical_p < 1) candidates.keep_typical(row.typical_p);
    return candidates.draw(row.noise_key);
}
