// Second-order gradients without a second derivation.
//
// L_ESC holds the squared length of a gradient g = dS/dX. Its own gradient is twice the derivative, along g, of
// dS/d(parameters). So the forward and backward passes run twice: as `Plain`, on values, and as `Tangent`, where every
// quantity carries its derivative along g. The second run finds the values in memory and writes only tangents, and a
// linear step simply acts on the tangents as it did on the values.
#pragma once

#include "common/network/workspace.h"

namespace fedtd::FEDTD_TARGET {

struct Dual {
    Lanes value, tangent;
};

FEDTD_DEVICE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.tangent + b.tangent}; }
FEDTD_DEVICE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.tangent - b.tangent}; }
FEDTD_DEVICE Dual operator*(Dual a, Dual b) { return {a.value * b.value, a.tangent * b.value + a.value * b.tangent}; }
FEDTD_DEVICE Dual operator+(Dual a, Lanes b) { return {a.value + b, a.tangent}; }
FEDTD_DEVICE Dual operator-(Dual a, Lanes b) { return {a.value - b, a.tangent}; }
FEDTD_DEVICE Dual operator*(Dual a, Lanes b) { return {a.value * b, a.tangent * b}; }

FEDTD_DEVICE Lanes value_of(Lanes x) { return x; }
FEDTD_DEVICE Lanes value_of(Dual x) { return x.value; }

FEDTD_DEVICE Lanes reciprocal(Lanes x) { return 1.0f / x; }
FEDTD_DEVICE Dual reciprocal(Dual x) {
    const Lanes inverse = reciprocal(x.value);
    return {inverse, 0.0f - x.tangent * inverse * inverse};
}

FEDTD_DEVICE Dual square_root(Dual x) {
    const Lanes root = square_root(x.value);
    return {root, 0.5f * x.tangent / root};
}

FEDTD_DEVICE Dual exponential(Dual x) {
    const Lanes power = exponential(x.value);
    return {power, power * x.tangent};
}

FEDTD_DEVICE Dual where_positive(Lanes test, Dual yes, Dual no) {
    return {where_positive(test, yes.value, no.value), where_positive(test, yes.tangent, no.tangent)};
}

// Each lane gets the sum of the lanes that equal it modulo `period`, a power of two. Period 1 sums them all.
FEDTD_DEVICE Lanes fold(Lanes x, int period = 1) {
    if (period <= 8) x = x + swap_lanes<8>(x);
    if (period <= 4) x = x + swap_lanes<4>(x);
    if (period <= 2) x = x + swap_lanes<2>(x);
    return period <= 1 ? x + swap_lanes<1>(x) : x;
}
FEDTD_DEVICE Dual fold(Dual x, int period = 1) { return {fold(x.value, period), fold(x.tangent, period)}; }

FEDTD_DEVICE Lanes largest_lane(Lanes x) {
    x = larger(x, swap_lanes<8>(x));
    x = larger(x, swap_lanes<4>(x));
    x = larger(x, swap_lanes<2>(x));
    return larger(x, swap_lanes<1>(x));
}

// 1 in the lanes from `column` on that lie below `count`, and 0 in the padding.
FEDTD_DEVICE Lanes unpadded(int column, int count) {
    return where_positive(static_cast<float>(count - column) - lane_numbers(), 1.0f, 0.0f);
}

FEDTD_DEVICE void add_to(float* to, Lanes x) { store(to, load(to) + x); }

FEDTD_DEVICE int64_t at(const Matrix& matrix, int row, int column = 0) { return int64_t{row} * matrix.width + column; }

// `part` and `plane` pick what a run computes, from a number and from a matrix.
struct Plain {
    using Number = Lanes;
    static constexpr bool kTangent = false;
    FEDTD_DEVICE static Lanes constant(Lanes x) { return x; }
    FEDTD_DEVICE static Lanes part(Lanes x) { return x; }
    FEDTD_DEVICE static float* plane(const Matrix& matrix) { return matrix.value; }
    FEDTD_DEVICE static Lanes get(const Matrix& matrix, int row, int column = 0) {
        return load(matrix.value + at(matrix, row, column));
    }
    // From a matrix of one column, into every lane.
    FEDTD_DEVICE static Lanes get_uniform(const Matrix& matrix, int row) { return matrix.value[row]; }
};

struct Tangent {
    using Number = Dual;
    static constexpr bool kTangent = true;
    FEDTD_DEVICE static Dual constant(Lanes x) { return {x, 0.0f}; }
    FEDTD_DEVICE static Lanes part(Dual x) { return x.tangent; }
    FEDTD_DEVICE static float* plane(const Matrix& matrix) { return matrix.tangent; }
    FEDTD_DEVICE static Dual get(const Matrix& matrix, int row, int column = 0) {
        return {load(matrix.value + at(matrix, row, column)), load(matrix.tangent + at(matrix, row, column))};
    }
    FEDTD_DEVICE static Dual get_uniform(const Matrix& matrix, int row) {
        return {matrix.value[row], matrix.tangent[row]};
    }
};

template <class Run>
FEDTD_DEVICE void put(const Matrix& matrix, int row, int column, typename Run::Number x) {
    store(Run::plane(matrix) + at(matrix, row, column), Run::part(x));
}

}  // namespace fedtd::FEDTD_TARGET
