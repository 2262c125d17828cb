// Sixteen floats in as many SIMD registers as the instruction set needs. All that depends on the set is here.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "common/network/args.h"

// Small functions melt into their callers. A phase is a whole loop over a client, and a routine calls phases.
#define FEDTD_DEVICE FEDTD_INLINE
#define FEDTD_PHASE inline __attribute__((noinline))
#define FEDTD_ROUTINE FEDTD_PHASE
#define FEDTD_LAMBDA __attribute__((always_inline))
// Each thread has its own copy of what its team knows.
#define FEDTD_TEAM_STATE
#define FEDTD_NO_UNROLL
#define FEDTD_UNROLL_LOADS
#define FEDTD_UNROLL _Pragma("GCC unroll 16")

namespace fedtd::FEDTD_TARGET {

// A tile of a matrix product is kTileRows x kTileLanes of Lanes, and must fit in the registers.
#if defined(__AVX512F__)
constexpr int kRegisterFloats = 16, kTileRows = 8, kTileLanes = 2;
#elif defined(__AVX2__)
constexpr int kRegisterFloats = 8, kTileRows = 6, kTileLanes = 1;
#elif defined(__SSE2__)
constexpr int kRegisterFloats = 4, kTileRows = 2, kTileLanes = 1;
#else
constexpr int kRegisterFloats = 4, kTileRows = 4, kTileLanes = 1;
#endif

// Tuning for caches and branch prediction, which a GPU does without.
constexpr bool kVisitsByDegree = true, kUsesTables = true, kUsesFactors = true, kFormsSlopes = true,
               kSkipsIdleRows = true, kCompilesUsualSizes = true, kFlagsInputs = true, kListsMessages = true,
               kTakesOutsideLosses = true;
constexpr int kDenseRowsAtOnce = 96, kStagedRows = 32;

using Register = float __attribute__((vector_size(4 * kRegisterFloats)));
using RegisterBits = uint32_t __attribute__((vector_size(4 * kRegisterFloats)));
using RegisterInts = int __attribute__((vector_size(4 * kRegisterFloats)));
// Unlike memcpy, this may alias only floats, so pointers and sizes stay in registers across a store.
typedef float StoredRegister __attribute__((vector_size(4 * kRegisterFloats), aligned(4)));
constexpr int kRegisters = kLanes / kRegisterFloats;

#define FEDTD_EACH_REGISTER(r) FEDTD_UNROLL for (int r = 0; r < kRegisters; ++r)

struct Lanes {
    Register part[kRegisters];

    Lanes() = default;
    FEDTD_DEVICE Lanes(float value) { FEDTD_EACH_REGISTER(r) part[r] = value - Register{}; }
};

FEDTD_DEVICE Lanes load(const float* from) {
    Lanes x;
    FEDTD_EACH_REGISTER(r) x.part[r] = reinterpret_cast<const StoredRegister*>(from)[r];
    return x;
}

FEDTD_DEVICE void store(float* to, Lanes x) {
    FEDTD_EACH_REGISTER(r) reinterpret_cast<StoredRegister*>(to)[r] = x.part[r];
}

// Past the caches, to the start of a cache line. Other threads are sure to see it only after finish_streaming().
FEDTD_DEVICE void stream(float* to, Lanes x) {
#if defined(__AVX512F__)
    _mm512_stream_ps(to, x.part[0]);
#elif defined(__AVX2__)
    FEDTD_EACH_REGISTER(r) _mm256_stream_ps(to + r * kRegisterFloats, x.part[r]);
#elif defined(__SSE2__)
    FEDTD_EACH_REGISTER(r) _mm_stream_ps(to + r * kRegisterFloats, x.part[r]);
#else
    store(to, x);
#endif
}

FEDTD_DEVICE void finish_streaming() {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

FEDTD_DEVICE void prefetch(const float* address) { __builtin_prefetch(address); }

#define FEDTD_LANES_OPERATOR(op)                                   \
    FEDTD_DEVICE Lanes operator op(Lanes a, Lanes b) {             \
        FEDTD_EACH_REGISTER(r) a.part[r] = a.part[r] op b.part[r]; \
        return a;                                                  \
    }
FEDTD_LANES_OPERATOR(+)
FEDTD_LANES_OPERATOR(-)
FEDTD_LANES_OPERATOR(*)
FEDTD_LANES_OPERATOR(/)
#undef FEDTD_LANES_OPERATOR

FEDTD_DEVICE Lanes where_positive(Lanes test, Lanes yes, Lanes no) {
    FEDTD_EACH_REGISTER(r) yes.part[r] = test.part[r] > 0 ? yes.part[r] : no.part[r];
    return yes;
}

FEDTD_DEVICE Lanes larger(Lanes a, Lanes b) {
    FEDTD_EACH_REGISTER(r) a.part[r] = a.part[r] > b.part[r] ? a.part[r] : b.part[r];
    return a;
}

FEDTD_DEVICE Lanes square_root(Lanes x) {
    FEDTD_EACH_REGISTER(r) {
#if defined(__AVX512F__)
        x.part[r] = _mm512_maskz_sqrt_ps(0xffff, x.part[r]);
#elif defined(__AVX2__)
        x.part[r] = _mm256_sqrt_ps(x.part[r]);
#elif defined(__SSE2__)
        x.part[r] = _mm_sqrt_ps(x.part[r]);
#else
        for (int lane = 0; lane < kRegisterFloats; ++lane) x.part[r][lane] = std::sqrt(x.part[r][lane]);
#endif
    }
    return x;
}

// e^x for x below 88, as 2^n times a Taylor series on |x - n ln 2| <= 0.35. It stops falling at e^-87.
FEDTD_DEVICE Lanes exponential(Lanes x) {
    constexpr float kRounder = 12582912.0f + 127;  // 1.5 * 2^23 pushes the fraction out; 127 is the exponent's bias
    x = larger(-87.0f, x);
    const Lanes rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    const Lanes rest = x - n * 0.693359375f + n * 2.12194440e-4f;
    Lanes series = 1.0f / 720, power;
    FEDTD_UNROLL for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series =
        series * rest + term;
    FEDTD_EACH_REGISTER(r) power.part[r] = (Register)((RegisterBits)rounded.part[r] << 23);
    return series * power;
}

// For lanes that all hold one value.
FEDTD_DEVICE Lanes logarithm_of_uniform(Lanes x) { return std::log(x.part[0][0]); }

// Writes the value that all lanes hold.
FEDTD_DEVICE void store_uniform(float* to, Lanes x) { *to = x.part[0][0]; }

FEDTD_DEVICE Lanes lane_numbers() {
    static constexpr float kNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(kNumbers);
}

template <int Distance, size_t... Lane>
FEDTD_DEVICE Register swap_within(Register x, std::index_sequence<Lane...>) {
    return Register{x[Lane ^ Distance]...};
}

// Lane l gets the value of lane l xor Distance.
template <int Distance>
FEDTD_DEVICE Lanes swap_lanes(Lanes x) {
    Lanes swapped;
    FEDTD_EACH_REGISTER(r) {
        swapped.part[r] = swap_within<Distance % kRegisterFloats>(x.part[r ^ Distance / kRegisterFloats],
                                                                  std::make_index_sequence<kRegisterFloats>{});
    }
    return swapped;
}

// 0, 1, 2 and so on.
FEDTD_DEVICE RegisterBits register_numbers() {
    return (RegisterBits) __builtin_convertvector(lane_numbers().part[0], RegisterInts);
}

// A bit for each lane.
FEDTD_DEVICE unsigned lanes_at_least(RegisterInts x, int least) {
#if defined(__AVX512F__)
    return _mm512_cmpge_epi32_mask((__m512i)x, _mm512_set1_epi32(least));
#elif defined(__AVX2__)
    return _mm256_movemask_ps((Register)(x > least - 1));
#elif defined(__SSE2__)
    return _mm_movemask_ps((Register)(x > least - 1));
#else
    unsigned flags = 0;
    for (int lane = 0; lane < kRegisterFloats; ++lane) flags |= unsigned{x[lane] >= least} << lane;
    return flags;
#endif
}

FEDTD_DEVICE Lanes where_flagged(uint16_t flags, Lanes yes, Lanes no) {
#if defined(__AVX512F__)
    yes.part[0] = _mm512_mask_blend_ps(flags, no.part[0], yes.part[0]);
#else
    FEDTD_EACH_REGISTER(r) {
        const RegisterBits own = (RegisterBits{} + (1u << r * kRegisterFloats)) << register_numbers();
        yes.part[r] = (own & flags) == own ? yes.part[r] : no.part[r];
    }
#endif
    return yes;
}

// Count floats, a power of two up to kLanes, that may lie anywhere in an array of floats.
template <int Count>
struct ShortVector {
    typedef float Type __attribute__((vector_size(4 * Count), aligned(4)));
};
template <>
struct ShortVector<1> {
    using Type = float;
};

template <int Count, int First, size_t... Lane>
FEDTD_DEVICE Register repeated_from(typename ShortVector<Count>::Type x, std::index_sequence<Lane...>) {
    return Register{x[(First + Lane) % Count]...};
}

template <int Count, size_t... Part>
FEDTD_DEVICE Lanes repeated_parts(typename ShortVector<Count>::Type x, std::index_sequence<Part...>) {
    Lanes all;
    ((all.part[Part] = repeated_from<Count, Part * kRegisterFloats>(x, std::make_index_sequence<kRegisterFloats>{})),
     ...);
    return all;
}

// Lane l gets x[l mod Count].
template <int Count>
FEDTD_DEVICE Lanes repeated(typename ShortVector<Count>::Type x) {
    if constexpr (Count == 1) {
        return x;
#if defined(__AVX512F__)
    } else if constexpr (Count == 8) {
        Lanes all;
        all.part[0] = _mm512_maskz_broadcast_f32x8(0xffff, x);
        return all;
#endif
    } else {
        return repeated_parts<Count>(x, std::make_index_sequence<kRegisters>{});
    }
}

template <int Count>
FEDTD_DEVICE typename ShortVector<Count>::Type first_lanes(Lanes x) {
    typename ShortVector<Count>::Type first;
    std::memcpy(&first, x.part, sizeof first);
    return first;
}

template <int Times, size_t... Lane>
FEDTD_DEVICE RegisterBits each_repeated(RegisterBits x, std::index_sequence<Lane...>) {
    return RegisterBits{x[Lane / Times]...};
}

// Lane l gets from[l / Times]. A whole register is read.
template <int Times>
FEDTD_DEVICE RegisterBits each_repeated(const int* from) {
    RegisterBits x;
    std::memcpy(&x, from, sizeof x);
    return each_repeated<Times>(x, std::make_index_sequence<kRegisterFloats>{});
}

// Lane l gets uniform(key, counter + (l & lane_mask)).
FEDTD_DEVICE Lanes uniform_lanes(Key key, uint32_t counter, uint32_t lane_mask) {
    Lanes x = lane_numbers();
    FEDTD_EACH_REGISTER(r) {
        const auto lanes = (RegisterBits) __builtin_convertvector(x.part[r], RegisterInts);
        const auto drawn = (RegisterInts)(random_bits(key, (lanes & lane_mask) + counter) >> 8);
        x.part[r] = __builtin_convertvector(drawn, Register) * kUniformStep;
    }
    return x;
}

// While it lives, this thread takes subnormal numbers for zero: Adam's moments pass through them, and many x86
// processors then slow down a hundredfold.
class FlushSubnormals {
#ifdef __SSE2__
public:
    FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
    FlushSubnormals(const FlushSubnormals&) = delete;
    ~FlushSubnormals() { _mm_setcsr(saved_); }

private:
    unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace fedtd::FEDTD_TARGET
