// The widest vectors that this CPU has, and the few operations that C++ has no operator for.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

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

// For a vector with several uses, which the compiler would load again for each.
template <class Vector>
INLINE Vector load_once(const void* from) {
    Vector vector = load<Vector>(from);
    asm("" : "+v"(vector));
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

INLINE Eight folded(Eight v) { return v; }
#ifdef __AVX512BW__
INLINE Eight folded(Floats v) { return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1); }
#endif

// The sums of four vectors, which share the shuffles.
template <class Vector>
INLINE __m128 totals(const Vector (&v)[4]) {
    Eight both = _mm256_hadd_ps(_mm256_hadd_ps(folded(v[0]), folded(v[1])),
                                _mm256_hadd_ps(folded(v[2]), folded(v[3])));
    return _mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1);
}

// For a float or a vector of them, accurate to float32's rounding. NaN stays NaN.
template <class Real>
INLINE Real exponential(Real x) {
    using Bits = std::conditional_t<std::is_same_v<Real, float>, int32_t, Ints>;
    x = x < -60.0f ? -60.0f : x;  // Any less adds nothing, and leads to slow subnormal numbers.
    x = x > 88.0f ? 88.0f : x;
    // Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
    constexpr float ROUNDER = 0x1.8p23f + 127;
    const Real biased = x * 1.44269504f + ROUNDER, twos = biased - ROUNDER;
    const Real rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    Real series = rest * (1.0f / 5040) + 1.0f / 720;
    for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = series * rest + term;
    return series * __builtin_bit_cast(Real, (__builtin_bit_cast(Bits, biased) & 0xFF) << 23);
}
