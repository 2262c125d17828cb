// Settles FedTD's links for two groups of clients at once, where their extremes leave no doubt.
//
// Angles obey the triangle inequality, so two clients are at most the sum of their angles from a common axis apart.
// Sorting puts clients of like homophily and angle into one group. A row of zeros counts as square to everything.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/virtual_degrees.h"
#include "cpu/scratch.h"

namespace fedtd::FEDTD_TARGET {

struct Bearing {
    int32_t client;
    float homophily;  // kUnknownHomophily sorts, where NaN would not
    double cosine;    // with the axis; −1 for a row that is not finite
};

constexpr float kUnknownHomophily = -1;

// Fills `bearings` in strips of like homophily, each sorted by the angle from the clients' mean direction.
inline void sort_by_bearing(const VirtualDegreesArgs& args, int group_size, Bearing* bearings) {
    const int64_t clients = args.z.count(), depth = args.depth;
    const auto value = [&](int64_t client, int64_t k) {
        return double{args.z.scale[client]} * args.z.values[client * depth + k];
    };
    const Scratch<double> axis(depth);
    double length = 0;
    std::fill_n(axis.data(), depth, 0.0);
    for (int64_t client = 0; client < clients; ++client) {
        for (int64_t k = 0; k < depth; ++k) axis[k] += value(client, k);
    }
    for (int64_t k = 0; k < depth; ++k) length += axis[k] * axis[k];
    for (int64_t client = 0; client < clients; ++client) {
        double product = 0, square = 0;
        for (int64_t k = 0; k < depth; ++k) {
            product += value(client, k) * axis[k];
            square += value(client, k) * value(client, k);
        }
        const double cosine = square == 0 ? 0 : product / std::sqrt(square * length);
        const float h = args.homophily[client];
        bearings[client] = {static_cast<int32_t>(client), std::isnan(h) ? kUnknownHomophily : h,
                            cosine >= -1 ? std::min(cosine, 1.0) : -1};
    }
    std::sort(bearings, bearings + clients, [](auto& a, auto& b) { return a.homophily < b.homophily; });
    const int64_t strip = group_size * (1 + static_cast<int64_t>(std::sqrt(clients / group_size)));
    for (int64_t first = 0; first < clients; first += strip) {
        std::sort(bearings + first, bearings + std::min(first + strip, clients),
                  [](auto& a, auto& b) { return a.cosine > b.cosine; });
    }
}

struct Extremes {
    double cosine = 1, sine = 0;               // of the widest angle from the axis
    float least = INFINITY, most = -INFINITY;  // of the homophilies that are known
    bool has_unknown = false;
};

inline Extremes extremes_of(const Bearing* group, int64_t size) {
    Extremes found;
    for (const Bearing* member = group; member != group + size; ++member) {
        found.cosine = std::min(found.cosine, member->cosine);
        if (member->homophily == kUnknownHomophily) {
            found.has_unknown = true;
        } else {
            found.least = std::min(found.least, member->homophily);
            found.most = std::max(found.most, member->homophily);
        }
    }
    found.sine = std::sqrt(1 - found.cosine * found.cosine);
    return found;
}

enum class Links { kAll, kNone, kInDoubt };

// Homophilies lie in [0, 1]. The margin covers what float32 can lose in a cosine of `depth` terms.
FEDTD_INLINE Links links_between(const Extremes& a, const Extremes& b, float tau, int64_t depth) {
    const double margin = (depth + 64.0) * 2 * std::numeric_limits<float>::epsilon();
    const double narrowest_gap = std::max(a.least - b.most, b.least - a.most);
    if (!a.has_unknown && !b.has_unknown && 1 - narrowest_gap < tau - margin && narrowest_gap > 0) return Links::kNone;
    // Past a half turn together, the cosine of the angles' sum would rise again.
    const double cosine = a.cosine + b.cosine > 0 ? a.cosine * b.cosine - a.sine * b.sine : -1;
    const double widest_gap = std::max({a.most - b.least, b.most - a.least, 0.0f});
    return cosine > 0 && cosine * (1 - widest_gap) >= tau + margin ? Links::kAll : Links::kInDoubt;
}

}  // namespace fedtd::FEDTD_TARGET
