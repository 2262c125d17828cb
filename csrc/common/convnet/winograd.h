// Winograd's minimal filtering F(4 x 4, 5 x 5), after Lavin and Gray (CVPR 2016). With inputs d and a filter w,
//
//     outputs = A' [(G w G') * (B' d B)] A
//
// where * is by element: 64 products where the sum itself has 400. The nodes are 0, 1, -1, 2, -2, 1/2, -1/2 and
// infinity. Gradients go back through the same three matrices, transposed.
#pragma once

#include <utility>

#include "common/convnet/args.h"

namespace fedtd::FEDTD_TARGET::cnn {

using namespace convnet;

// B'
struct OfInputs {
    static constexpr int kRows = kTileInputs, kColumns = kTileInputs;
    static constexpr float at(int row, int column) {
        constexpr float kValues[kRows][kColumns] = {
            {1, 0, -5.25, 0, 5.25, 0, -1, 0},      {0, 1, 1, -4.25, -4.25, 1, 1, 0},
            {0, -1, 1, 4.25, -4.25, -1, 1, 0},     {0, 0.5, 0.25, -2.5, -1.25, 2, 1, 0},
            {0, -0.5, 0.25, 2.5, -1.25, -2, 1, 0}, {0, 2, 4, -2.5, -5, 0.5, 1, 0},
            {0, -2, 4, 2.5, -5, -0.5, 1, 0},       {0, -1, 0, 5.25, 0, -5.25, 0, 1}};
        return kValues[row][column];
    }
};

// A: a polynomial's value at each node.
template <int Terms>
struct Powers {
    static constexpr int kRows = kTileInputs, kColumns = Terms;
    static constexpr float at(int row, int column) {
        constexpr float kNodes[] = {0, 1, -1, 2, -2, 0.5, -0.5};
        return row == kRows - 1 ? column == Terms - 1 : column == 0 ? 1 : kNodes[row] * at(row, column - 1);
    }
};
using OfOutputs = Powers<kTileOutputs>;

// G
struct OfFilters : Powers<kSide> {
    static constexpr float at(int row, int column) {
        constexpr float kScales[] = {1, -2.0f / 9, -2.0f / 9, 1.0f / 90, 1.0f / 90, 32.0f / 45, 32.0f / 45, 1};
        return kScales[row] * Powers::at(row, column);
    }
};

template <class Matrix>
struct Transposed {
    static constexpr int kRows = Matrix::kColumns, kColumns = Matrix::kRows;
    static constexpr float at(int row, int column) { return Matrix::at(column, row); }
};

// The sum of Matrix(Row, j) * x[j] over j below Count, in register r. Zeros cost nothing. Whole Lanes here would
// take the compiler several times as long.
template <class Matrix, int Row, int Count = Matrix::kColumns>
FEDTD_DEVICE Register combine(Lanes* x, int r) {
    if constexpr (Count == 0) {
        return -0.0f - Register{};  // the one zero whose addition a compiler may drop
    } else if constexpr (constexpr float kFactor = Matrix::at(Row, Count - 1); kFactor == 0) {
        return combine<Matrix, Row, Count - 1>(x, r);
    } else {
        return combine<Matrix, Row, Count - 1>(x, r) + kFactor * register_of(x[Count - 1], r);
    }
}

// y[row * Step] becomes that row of Matrix times x.
template <class Matrix, int Step, int... Row>
FEDTD_DEVICE void apply(Lanes* x, Lanes* y, std::integer_sequence<int, Row...>) {
    FEDTD_UNROLL_FOR_REGISTERS for (int r = 0; r < kRegisters; ++r) {
        ((register_of(y[Row * Step], r) = combine<Matrix, Row>(x, r)), ...);
    }
}

// emit(i, j, value) for each cell of M X M', where X(i, j) is read(i, j).
template <class Matrix, class Read, class Emit>
FEDTD_DEVICE void transform(Read read, Emit emit) {
    constexpr int kFrom = Matrix::kColumns, kTo = Matrix::kRows;
    constexpr std::make_integer_sequence<int, kTo> rows;
    Lanes half[kTo * kFrom];
    FEDTD_UNROLL_FOR_REGISTERS for (int j = 0; j < kFrom; ++j) {
        Lanes column[kFrom];
        FEDTD_UNROLL for (int i = 0; i < kFrom; ++i) column[i] = read(i, j);
        apply<Matrix, kFrom>(column, half + j, rows);
    }
    FEDTD_UNROLL_FOR_REGISTERS for (int i = 0; i < kTo; ++i) {
        Lanes row[kTo];
        apply<Matrix, 1>(half + i * kFrom, row, rows);
        FEDTD_UNROLL for (int j = 0; j < kTo; ++j) emit(i, j, row[j]);
    }
}

}  // namespace fedtd::FEDTD_TARGET::cnn
