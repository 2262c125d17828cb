// Work on a row that is one long chain of steps, each waiting for the last: a sum over the lanes, a root, a division.
//
// A CPU looks too few instructions ahead to start the next row meanwhile. So the chain is cut into stages, and a band
// of rows goes through each stage before the next. On a GPU other warps hide the wait, and a band is one row.
#pragma once

#include "common/network/dual.h"

namespace fedtd::FEDTD_TARGET {

struct Stateless {};

// stage(row, state) for each stage in order, and each row below `count` for which wanted(row) holds.
template <class State, class Wanted, class... Stages>
FEDTD_DEVICE void in_stages_if(const Team& team, int count, Wanted wanted, Stages... stages) {
    team.rows(ceil_div(count, kStagedRows), [&](int band) FEDTD_LAMBDA {
        int rows[kStagedRows], found = 0;
        State states[kStagedRows];
        for (int i = 0, row = band * kStagedRows; i < kStagedRows && row < count; ++i, ++row)
            rows[kStagedRows > 1 ? found : 0] = row, found += wanted(row);
        const auto run = [&](auto stage) FEDTD_LAMBDA {
            for (int i = 0; i < kStagedRows && i < found; ++i) stage(rows[i], states[i]);
        };
        (run(stages), ...);
    });
}

template <class State, class... Stages>
FEDTD_DEVICE void in_stages(const Team& team, int count, Stages... stages) {
    in_stages_if<State>(team, count, [](int) FEDTD_LAMBDA { return true; }, stages...);
}

}  // namespace fedtd::FEDTD_TARGET
