// One thread for each client. The cost follows the columns asked for, not the size of the updates.
#include "common/dense_columns.h"

#include <algorithm>

#include "cpu/scratch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

void write_run(const UpdateMatrix updates, int64_t client, int64_t start, int64_t stop, float* out) {
    const int64_t width = updates.width, head = updates.head_width(), head_stop = std::min(stop, head);
    if (start < head_stop) {
        const float scale = updates.shared_scale[client];
        for (int64_t column = start; column < head_stop; ++column) out[column - start] = scale * updates.shared[column];
        const int64_t end = updates.seek(client, ceil_div(head_stop, width));
        for (int64_t entry = updates.seek(client, start / width); entry < end; ++entry) {
            const int64_t first = updates.row_ids[entry] * width, last = std::min(first + width, head_stop);
            const float* own = updates.own_row(entry);
            for (int64_t column = std::max(first, start); column < last; ++column) {
                out[column - start] = scale * updates.shared[column] + own[column - first];
            }
        }
    }
    const float* tail = updates.tail_of(client);
    for (int64_t column = std::max(start, head); column < stop; ++column) out[column - start] = tail[column - head];
}

void write_picks(const UpdateMatrix updates, int64_t client, Span<const int64_t> picks, const int64_t* features,
                 float* out) {
    int64_t entry = updates.begin(client), pick = 0;
    for (; pick < picks.size && picks[pick] < updates.head_width(); ++pick) {
        while (entry < updates.end(client) && updates.row_ids[entry] < features[pick]) ++entry;
        out[pick] = head_value(updates, client, entry, features[pick], picks[pick]);
    }
    for (; pick < picks.size; ++pick) out[pick] = updates.tail_of(client)[picks[pick] - updates.head_width()];
}

}  // namespace

void dense_columns(const Context& context, const DenseColumnsArgs& args) {
    const Scratch<int64_t> features(args.picks.size);
    for (int64_t pick = 0; pick < args.picks.size; ++pick) features[pick] = args.picks[pick] / args.updates.width;
#pragma omp parallel for num_threads(context.threads)
    for (int64_t k = 0; k < args.updates.clients; ++k) {
        float* out = args.out.data + k * args.count;
        if (args.picks.empty()) {
            write_run(args.updates, k, args.start, args.start + args.count, out);
        } else {
            write_picks(args.updates, k, args.picks, features.data(), out);
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET
