// GAT's mixing on the CPU where no tangents follow: the mathematics of common/network/attention.h, by another route.
//
// A message goes along each edge, and from each node to itself. Each has a slot of one float per head, so exponentials
// and draws fill whole Lanes however few the heads are, and the way back reads the weights that it would compute again.
#pragma once

#include "common/network/attention.h"

namespace fedtd::FEDTD_TARGET {

// One thread does it, once for each graph. Every list of neighbours ascends, so the messages that a node sends are met
// in the order of those that it receives.
FEDTD_PHASE void list_messages(const Team& team, const Adjacency& graph) {
    const Messages to = *graph.messages;
    team.each(1, [&](int64_t) FEDTD_LAMBDA {
        int slot = 0;
        for (int place = 0; place < graph.nodes; ++place) {
            const int node = graph.visits[place];
            to.ptr[place] = to.own[node] = slot;
            to.next[node] = slot + 1;
            slot += 1 + graph.end[node] - graph.begin[node];
        }
        to.ptr[graph.nodes] = slot;
        for (int node = 0; node < graph.nodes; ++node) {
            slot = to.own[node];
            for_self_and_neighbors(graph, node, [&](int other) FEDTD_LAMBDA {
                to.senders[slot] = other;
                to.pairs[slot] = static_cast<int>(message_number(graph, other, node));
                to.replies[slot] = other == node ? slot : to.next[other]++;
                ++slot;
            });
        }
    });
}

// One layer of a pass. Its nodes are taken in the order of `visits`, which is also that of their slots.
template <int Heads>
class Messenger : Attention {
public:
    FEDTD_DEVICE Messenger(const Pass& pass, int l)
        : Attention(pass, l), messages_(*graph.messages), memory_(pass.stage(l).messages) {
        nodes.width = kSlopesWidth;
    }

    FEDTD_DEVICE void forward(const Team& team) const {
        score_nodes(team);
        score_messages(team);
        exponentiate(team);
        mix(team);
    }

    FEDTD_DEVICE void backward(const Team& team) const {
        retrace_received(team);
        retrace_sent(team);
    }

private:
    using PerHead = typename ShortVector<Heads>::Type;

    FEDTD_DEVICE static PerHead& slot(float* array, int64_t index) { return reinterpret_cast<PerHead*>(array)[index]; }
    FEDTD_DEVICE static PerHead positive(PerHead x) { return x > 0.0f ? x : PerHead{}; }
    FEDTD_DEVICE static PerHead magnitude(PerHead x) { return x > -x ? x : -x; }
    FEDTD_DEVICE static PerHead leaky(PerHead x) { return x > kLeakySlope * x ? x : kLeakySlope * x; }
    FEDTD_DEVICE static PerHead slope_of_leaky(PerHead x) {
        // For a single float, the choice would become a branch, and a coin toss.
        static constexpr float kSlopes[] = {kLeakySlope, 1};
        if constexpr (Heads == 1)
            return kSlopes[x > 0];
        else
            return x > 0.0f ? PerHead{} + 1 : PerHead{} + kLeakySlope;
    }

    // As for_rows(). Only the default network's two layers are compiled apart, to keep the build short.
    template <class Body>
    FEDTD_DEVICE void for_nodes(const Team& team, Body body) const {
        if constexpr (Heads == 1 || Heads == 8) {
            constexpr int kUsual = padded(8 * Heads);
            if (in.width == kUsual)
                return team.rows(graph.nodes, [&](int i) FEDTD_LAMBDA { body(i, Columns{kUsual}); });
        }
        team.rows(graph.nodes, [&](int i) FEDTD_LAMBDA { body(i, Columns{in.width}); });
    }

    // body(node, its first slot, its end, columns)
    template <class Body>
    FEDTD_DEVICE void for_receivers(const Team& team, Body body) const {
        const int *visits = graph.visits, *ptr = messages_.ptr;
        for_nodes(team, [&](int place, Columns columns)
                            FEDTD_LAMBDA { body(int64_t{visits[place]}, ptr[place], ptr[place + 1], columns); });
    }

    // Per head, the inner product of two rows.
    FEDTD_DEVICE static PerHead product(const float* a, const float* b, Columns columns) {
        Lanes total = load(a) * load(b);
        for (int column = kLanes; column < columns.width; column += kLanes)
            total = total + load(a + column) * load(b + column);
        return first_lanes<Heads>(fold(total, Heads));
    }

    FEDTD_DEVICE void score_nodes(const Team& team) const {
        for_nodes(team, [&](int64_t node, Columns columns) FEDTD_LAMBDA {
            const float* row = in.value + node * columns.width;
            slot(memory_.sources, node) = product(row, vectors + columns.width, columns);
            slot(memory_.targets, node) = product(row, vectors + 2 * columns.width, columns);
        });
    }

    // Less the highest of their receiver's.
    FEDTD_DEVICE void score_messages(const Team& team) const {
        team.rows(graph.nodes, [&](int place) FEDTD_LAMBDA {
            const int node = graph.visits[place], begin = messages_.ptr[place], end = messages_.ptr[place + 1];
            const PerHead target = slot(memory_.targets, node);
            PerHead peak = slot(memory_.sources, node);
            for (int m = begin + 1; m < end; ++m) {
                const PerHead source = slot(memory_.sources, messages_.senders[m]);
                peak = peak > source ? peak : source;
            }
            peak = leaky(peak + target);
            for (int m = begin; m < end; ++m)
                slot(memory_.weights, m) = leaky(slot(memory_.sources, messages_.senders[m]) + target) - peak;
        });
    }

    // A weight that dropout removes becomes negative.
    FEDTD_DEVICE void exponentiate(const Team& team) const {
        const int64_t count = int64_t{messages_.ptr[graph.nodes]} * Heads;
        const auto counters = [pairs = messages_.pairs](int64_t first) FEDTD_LAMBDA {
            const RegisterBits heads = (register_numbers() + static_cast<uint32_t>(first)) % Heads;
            return each_repeated<Heads>(pairs + first / Heads) * kLanes + heads;
        };
        Flags* flags = reinterpret_cast<Flags*>(memory_.flags);
        draw_flags(team, dropout.key, dropout.rate, count, counters, flags);
        team.each(ceil_div(count, kLanes), [=, weights = memory_.weights](int64_t group) FEDTD_LAMBDA {
            const Lanes power = exponential(load(weights + group * kLanes));
            store(weights + group * kLanes, where_flagged(flags[group], power, 0.0f - power));
        });
    }

    FEDTD_DEVICE void mix(const Team& team) const {
        for_receivers(team, [&](int64_t node, int begin, int end, Columns columns) FEDTD_LAMBDA {
            PerHead total{};
            for (int m = begin; m < end; ++m) total += magnitude(slot(memory_.weights, m));
            const PerHead inverse = slot(memory_.inverse_totals, node) = 1 / total;
            const Lanes scale = repeated<Heads>(inverse * dropout.scale);
            columns.sum_rows(
                begin, end,
                [&](int m) FEDTD_LAMBDA {
                    return Summand<Lanes>{larger(0.0f, repeated<Heads>(slot(memory_.weights, m))),
                                          in.value + int64_t{messages_.senders[m]} * columns.width};
                },
                [&](int column, Lanes sum) FEDTD_LAMBDA {
                    store(out.value + node * columns.width + column, scale * sum + load(vectors + column));
                });
        });
    }

    // Leaves in each slot the message's final weight, and the slope of its score.
    FEDTD_DEVICE void retrace_received(const Team& team) const {
        for_receivers(team, [&](int64_t node, int begin, int end, Columns columns) FEDTD_LAMBDA {
            const float* slope = d_out.value + node * columns.width;
            const PerHead inverse = slot(memory_.inverse_totals, node), scale = inverse * dropout.scale;
            PerHead agreement{}, d_target{};
            for (int m = begin; m < end; ++m) {
                const float* sent = in.value + int64_t{messages_.senders[m]} * columns.width;
                const PerHead weight = positive(slot(memory_.weights, m)) * scale;
                agreement += slot(memory_.d_scores, m) = weight * product(slope, sent, columns);
            }
            const PerHead target = slot(memory_.targets, node), per_power = agreement * inverse;
            for (int m = begin; m < end; ++m) {
                const PerHead power = slot(memory_.weights, m);
                const PerHead d_leaky = slot(memory_.d_scores, m) - magnitude(power) * per_power;
                const PerHead score = slot(memory_.sources, messages_.senders[m]) + target;
                d_target += slot(memory_.d_scores, m) = d_leaky * slope_of_leaky(score);
                slot(memory_.weights, m) = positive(power) * scale;
            }
            slot(memory_.targets, node) = d_target;
        });
    }

    FEDTD_DEVICE void retrace_sent(const Team& team) const {
        for_receivers(team, [&](int64_t node, int begin, int end, Columns columns) FEDTD_LAMBDA {
            PerHead total{};
            for (int m = begin; m < end; ++m) total += slot(memory_.d_scores, messages_.replies[m]);
            const Lanes d_source = repeated<Heads>(total), d_target = repeated<Heads>(slot(memory_.targets, node));
            store(nodes.value + node * kSlopesWidth + kDSource, d_source);
            store(nodes.value + node * kSlopesWidth + kDTarget, d_target);
            columns.sum_rows(
                begin, end,
                [&](int m) FEDTD_LAMBDA {
                    return Summand<Lanes>{repeated<Heads>(slot(memory_.weights, messages_.replies[m])),
                                          d_out.value + int64_t{messages_.senders[m]} * columns.width};
                },
                [&](int column, Lanes sum) FEDTD_LAMBDA {
                    const float* source = vectors + columns.width + column;
                    store(d_in.value + node * columns.width + column,
                          sum + d_source * load(source) + d_target * load(source + columns.width));
                });
        });
    }

    Messages messages_;
    MessageValues memory_;
};

template <bool Back, int Heads = 1>
FEDTD_PHASE void pass_messages(const Team& team, const Pass& pass, int l) {
    if constexpr (Heads < kLanes) {
        if (pass.layer(l).heads > Heads) return pass_messages<Back, 2 * Heads>(team, pass, l);
    }
    const Messenger<Heads> layer(pass, l);
    Back ? layer.backward(team) : layer.forward(team);
}

FEDTD_PHASE void attend_by_messages(const Team& team, const Pass& pass, int l) { pass_messages<false>(team, pass, l); }
FEDTD_PHASE void attend_back_by_messages(const Team& team, const Pass& pass, int l) {
    pass_messages<true>(team, pass, l);
}

}  // namespace fedtd::FEDTD_TARGET
