// The widest vectors that this CPU has, and the few operations that C++ has no operator for.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

#ifdef __AVX512BW__
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Eight = float __attribute__((vector_size(32)));

template <class Vector>
INLINE Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
    std::memcpy(to, &vector, sizeof vector);
}

// `pair_products` multiplies 16-bit halves, and adds each lane's two products.
#ifdef __AVX512BW__
INLINE Floats widen_halves(const char* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Ints widen_bytes(const char* from) { return Ints(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
INLINE Ints pair_products(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
#else
INLINE Floats widen_halves(const char* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Ints widen_bytes(const char* from) { return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
INLINE Ints pair_products(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
#endif

INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
#ifdef __AVX512VNNI__
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#else
    return sum + pair_products(a, b);
#endif
}

INLINE float total(Eight v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

// Accurate to float32's rounding, in a form that the compiler can vectorise. NaN stays NaN.
INLINE float exponential(float x) {
    x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    float twos = __builtin_rintf(x * 1.44269504f);
    float rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    float series = 1.0f / 5040;
    for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = series * rest + term;
    return series * __builtin_bit_cast(float, uint32_t(int32_t(twos) + 127) << 23);
}
