// The backward pass by hand, over the products and the optimiser of the batched trainer.
#include "common/generator_steps.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <vector>

#include "common/segment_descent.h"
#include "cpu/lanes.h"

namespace fedtd::FEDTD_TARGET {
namespace {

// A row that starts inside a cache line makes every vector load touch two.
template <class T>
struct OnCacheLines {
    using value_type = T;
    static constexpr std::align_val_t kLine{64};

    OnCacheLines() = default;
    template <class U>
    OnCacheLines(const OnCacheLines<U>&) {}
    T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), kLine)); }
    void deallocate(T* values, size_t) { operator delete(values, kLine); }
    bool operator==(const OnCacheLines&) const { return true; }
    bool operator!=(const OnCacheLines&) const { return false; }
};

using Floats = std::vector<float, OnCacheLines<float>>;
constexpr int64_t kBlockRows = 48;

class Trainer {
public:
    Trainer(const Context& context, const GeneratorStepsArgs& args) : context_(context), args_(args) {
        context_.threads = 1;
        scored_ = std::count_if(args.labels.data, args.labels.data + nodes_, [](int32_t label) { return label >= 0; });
        for (int64_t first = 0; first < rows_; first += kBlockRows) project(first, std::min(kBlockRows, rows_ - first));
    }

    void step(int64_t number) {
        step_ = number;
        generate();
        if (wired_ || number == args_.first_step) normalise();
        classify();
        descend_generator();
        descend_decoder();
    }

private:
    // h, the links and Z.
    void generate() {
        multiply(args_.inputs, args_.encoder.weights(), width_, encoded_.data());
        for (int64_t i = 0; i < victims_; ++i) {
            for (int64_t j = 0; j < width_; ++j)
                h_[i * (width_ + 1) + j] = std::max(0.0f, encoded_[i * width_ + j] + args_.encoder_bias.weights()[j]);
        }
        if (wired_) {
            multiply(h_.data(), args_.wiring.weights(), victims_, width_ + 1, pairs_, args_.links.data);
            for (int64_t i = 0; i < args_.links.size; ++i) args_.links[i] = args_.links[i] > args_.edge_threshold;
        }
        for (int64_t c = 0; c < columns_; ++c)
            std::copy_n(&next_[c * units_], units_, &projection_[args_.decoder_columns[c] * units_]);
        multiply(args_.features, args_.weight1.weights(), units_, z_.data());
        multiply(h_.data(), projection_.data(), victims_, width_ + 1, trigger_units_, &z_[real_ * units_]);
    }

    template <class Body>
    void each_entry(Body body) const {
        const auto& ptr = args_.adjacency.rows.ptr;
        for (int64_t row = 0; row < nodes_; ++row)
            for (int64_t p = ptr[row]; p < ptr[row + 1]; ++p) body(p, row, args_.adjacency.columns[p]);
    }

    void normalise() {
        std::fill(scale_.begin(), scale_.end(), 0.0f);
        each_entry([&](int64_t p, int64_t row, int64_t) {
            edges_[p] = args_.link_of_entry[p] < 0 ? 1 : args_.links[args_.link_of_entry[p]];
            scale_[row] += edges_[p];
        });
        for (float& scale : scale_) scale = 1 / std::sqrt(scale);
        each_entry([&](int64_t p, int64_t row, int64_t column) { edges_[p] *= scale_[row] * scale_[column]; });
    }

    // The GCN's pass from Z to the loss and back, and its step but for W1.
    void classify() {
        const SparseMatrix adjacency{args_.adjacency, {edges_.data(), args_.adjacency.columns.size}};
        multiply(adjacency, z_.data(), units_, hidden_.data());
        for (int64_t i = 0; i < nodes_; ++i) {
            for (int64_t j = 0; j < units_; ++j)
                hidden_[i * units_ + j] = std::max(0.0f, hidden_[i * units_ + j] + args_.bias1.weights()[j]);
        }
        multiply(hidden_.data(), args_.weight2.weights(), nodes_, units_, classes_, votes_.data(), true);
        multiply(adjacency, votes_.data(), classes_, d_logits_.data());
        for (int64_t i = 0; i < nodes_; ++i) differentiate(&d_logits_[i * classes_], args_.labels[i]);

        multiply(adjacency, d_logits_.data(), classes_, d_votes_.data());
        multiply(d_votes_.data(), args_.weight2.weights(), nodes_, classes_, units_, d_hidden_.data());
        for (int64_t i = 0; i < nodes_ * units_; ++i) d_hidden_[i] = hidden_[i] > 0 ? d_hidden_[i] : 0;
        multiply(adjacency, d_hidden_.data(), units_, d_z_.data());
        descend_by_outer(args_.bias2, nullptr, d_logits_.data(), nodes_, 1, classes_);
        descend_by_outer(args_.weight2, d_votes_.data(), hidden_.data(), nodes_, classes_, units_);
        descend_by_outer(args_.bias1, nullptr, d_hidden_.data(), nodes_, 1, units_);
    }

    // Turns a node's logits, still without their bias, into the loss's gradient in them.
    void differentiate(float* logits, int32_t label) const {
        if (label < 0) return void(std::fill_n(logits, classes_, 0.0f));
        for (int64_t c = 0; c < classes_; ++c) logits[c] += args_.bias2.weights()[c];
        const float peak = *std::max_element(logits, logits + classes_);
        float total = 0;
        for (int64_t c = 0; c < classes_; ++c) total += logits[c] = std::exp(logits[c] - peak);
        for (int64_t c = 0; c < classes_; ++c) logits[c] = (logits[c] / total - (c == label)) / scored_;
    }

    // A link counts in its own two entries of A, and through the degrees in all entries of its two nodes.
    void differentiate_links() {
        Floats first(edges_.size()), second(edges_.size()), d_degrees(nodes_);
        pair_products(context_, {args_.adjacency, {d_hidden_.data()}, {z_.data()}, units_, {first.data()}});
        pair_products(context_, {args_.adjacency, {d_logits_.data()}, {votes_.data()}, classes_, {second.data()}});
        each_entry([&](int64_t p, int64_t row, int64_t column) {
            const float half = (first[p] + second[p]) * edges_[p] / 2;
            d_degrees[row] -= half * scale_[row] * scale_[row];
            d_degrees[column] -= half * scale_[column] * scale_[column];
        });
        std::fill(d_links_.begin(), d_links_.end(), 0.0f);
        each_entry([&](int64_t p, int64_t row, int64_t column) {
            if (args_.link_of_entry[p] < 0) return;
            d_links_[args_.link_of_entry[p]] += (first[p] + second[p]) * scale_[row] * scale_[column] + d_degrees[row];
        });
    }

    // The step of the encoder and the wiring, and the gradient in V * W1.
    void descend_generator() {
        const float* d_triggers = &d_z_[real_ * units_];
        multiply(d_triggers, projection_.data(), victims_, trigger_units_, width_, encoded_.data(), true);
        if (wired_) {
            differentiate_links();
            Floats through_links(encoded_.size());
            multiply(d_links_.data(), args_.wiring.weights(), victims_, pairs_, width_, through_links.data(), true);
            for (size_t i = 0; i < encoded_.size(); ++i) encoded_[i] += through_links[i];
            descend_by_outer(args_.wiring, h_.data(), d_links_.data(), victims_, width_ + 1, pairs_);
        }
        for (int64_t i = 0; i < victims_; ++i) {
            for (int64_t j = 0; j < width_; ++j) encoded_[i * width_ + j] *= h_[i * (width_ + 1) + j] > 0;
        }
        descend_by_outer(args_.encoder_bias, nullptr, encoded_.data(), victims_, 1, width_);
        multiply(args_.inputs_transposed, encoded_.data(), width_, scratch(args_.encoder.size()));
        descend(args_.encoder, scratch_.data(), 0, args_.encoder.size());

        outer(h_.data(), d_triggers, victims_, width_ + 1, trigger_units_, scratch(projection_.size()));
        for (int64_t c = 0; c < columns_; ++c) {
            for (int64_t j = 0; j < units_; ++j)
                d_next_[c * units_ + j] = d_turned_[j * columns_ + c] = scratch_[args_.decoder_columns[c] * units_ + j];
        }
    }

    // The step of V and W1, and the next V * W1.
    void descend_decoder() {
        multiply(args_.features_transposed, d_z_.data(), units_, d_weight1_.data());
        std::fill(next_.begin(), next_.end(), 0.0f);
        int64_t done = 0;  // of the values of W1
        for (int64_t first = 0; first < rows_; first += kBlockRows) {
            const int64_t count = std::min(kBlockRows, rows_ - first), *features = &args_.decoder_rows[first];
            multiply(gather(first, count), d_turned_.data(), count, units_, columns_, scratch(count * columns_));
            multiply(args_.decoder.weights() + first * columns_, d_next_.data(), count, columns_, units_,
                     block_.data());
            descend(args_.decoder, scratch_.data(), first * columns_, count * columns_);
            for (int64_t i = 0; i < count; ++i)
                for (int64_t j = 0; j < units_; ++j) d_weight1_[features[i] * units_ + j] += block_[i * units_ + j];
            const int64_t end = (features[count - 1] + 1) * units_;
            descend(args_.weight1, d_weight1_.data() + done, done, end - done);
            done = end;
            project(first, count);
        }
        descend(args_.weight1, d_weight1_.data() + done, done, args_.weight1.size() - done);
    }

    // Adds the share of these rows of the decoder to the next V * W1.
    void project(int64_t first, int64_t count) {
        float* share = scratch(next_.size());
        outer(args_.decoder.weights() + first * columns_, gather(first, count), count, columns_, units_, share);
        for (size_t i = 0; i < next_.size(); ++i) next_[i] += share[i];
    }

    // The rows of W1 that meet these rows of the decoder.
    const float* gather(int64_t first, int64_t count) {
        for (int64_t i = 0; i < count; ++i)
            std::copy_n(args_.weight1.weights() + args_.decoder_rows[first + i] * units_, units_, &block_[i * units_]);
        return block_.data();
    }

    float* scratch(size_t size) {
        if (scratch_.size() < size) scratch_.resize(size);
        return scratch_.data();
    }

    void multiply(const SparseMatrix& left, const float* right, int64_t width, float* out) const {
        sparse_product(context_, {left.pattern, left.values, {right}, width, {out}});
    }

    void multiply(const float* left, const float* right, int64_t rows, int64_t depth, int64_t width, float* out,
                  bool right_transposed = false) const {
        const int64_t ptr[] = {0, rows};
        segment_matmul(context_, {{{ptr, 2}}, {left}, {right}, depth, width, right_transposed, {out}});
    }

    // out = left^T * right. No `left` stands for a column of ones.
    void outer(const float* left, const float* right, int64_t rows, int64_t depth, int64_t width, float* out) const {
        const int64_t ptr[] = {0, rows};
        segment_outer(context_, {{{ptr, 2}}, {left, left ? rows * depth : 0}, {right}, depth, width, {out}});
    }

    void descend_by_outer(Trained part, const float* left, const float* right, int64_t rows, int64_t depth,
                          int64_t width) {
        outer(left, right, rows, depth, width, scratch(part.size()));
        descend(part, scratch_.data(), 0, part.size());
    }

    void descend(Trained part, const float* gradient, int64_t first, int64_t count) const {
        const int64_t ptr[] = {0, count};
        float* weights = part.weights() + first;
        segment_descent(context_, {{{ptr, 2}},
                                   1,
                                   {&step_, 1},
                                   true,
                                   false,
                                   args_.learning_rate,
                                   args_.weight_decay,
                                   0,
                                   {gradient},
                                   {},
                                   {},
                                   {weights},
                                   {weights + part.size()},
                                   {weights + 2 * part.size()}});
    }

    Context context_;
    const GeneratorStepsArgs& args_;
    const bool wired_ = args_.wiring.size() > 0;
    const int64_t nodes_ = args_.labels.size, real_ = args_.features.pattern.rows.count();
    const int64_t victims_ = args_.inputs.pattern.rows.count(), pairs_ = args_.links.size / victims_;
    const int64_t width_ = args_.encoder_bias.size(), units_ = args_.bias1.size(), classes_ = args_.bias2.size();
    const int64_t rows_ = args_.decoder_rows.size, columns_ = args_.decoder_columns.size;
    const int64_t trigger_units_ = args_.trigger_size * units_;
    int64_t step_ = 0, scored_ = 0;

    // A name with d_ is the loss's gradient in that array. `encoded_` holds x * U, and later the gradient in it.
    Floats encoded_ = Floats(victims_ * width_), h_ = Floats(victims_ * (width_ + 1), 1.0f);
    // V * W1, whole and for the decoder's columns alone. `d_turned_` is `d_next_` transposed.
    Floats projection_ = Floats((width_ + 1) * trigger_units_);
    Floats next_ = Floats(columns_ * units_), d_next_ = next_, d_turned_ = next_;
    Floats z_ = Floats(nodes_ * units_), d_z_ = z_, hidden_ = z_, d_hidden_ = z_;
    Floats votes_ = Floats(nodes_ * classes_), d_votes_ = votes_, d_logits_ = votes_;
    Floats edges_ = Floats(args_.adjacency.columns.size), scale_ = Floats(nodes_), d_links_ = Floats(args_.links.size);
    Floats d_weight1_ = Floats(args_.weight1.size()), block_ = Floats(kBlockRows * units_), scratch_;
};

}  // namespace

void generator_steps(const Context& context, const GeneratorStepsArgs& args) {
    [[maybe_unused]] const FlushSubnormals flush;
    Trainer trainer(context, args);
    for (int64_t step = 0; step < args.steps; ++step) trainer.step(args.first_step + step);
}

}  // namespace fedtd::FEDTD_TARGET
