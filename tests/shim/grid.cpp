// Runs a grid, one CUDA thread at a time. Each is a fiber that runs until it must wait for others.
//
// The order is as unfair as CUDA allows, so that a missing barrier gives a wrong answer: a warp runs as far ahead as it
// can, and the order of blocks and of threads is reversed from one launch, and one block, to the next.
#include <cuda_runtime.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "fiber.h"

namespace cuda_shim {
namespace {

constexpr int kWarp = 32;
constexpr int kMostIdleSleeps = 5000;
constexpr uint64_t kUndefined = ~uint64_t{0};  // NaN as a float or a double

uint64_t volume(dim3 shape) { return uint64_t{shape.x} * shape.y * shape.z; }

dim3 position(uint64_t index, dim3 shape) {
    return dim3(index % shape.x, index / shape.x % shape.y, index / shape.x / shape.y);
}

// Lets resident blocks run one after another, each on its own thread.
class Turns {
public:
    explicit Turns(int blocks) : called_(blocks), finished_(blocks) {}

    void await(int block) {
        std::unique_lock<std::mutex> hold(lock_);
        called_[block].wait(hold, [&] { return turn_ == block; });
    }

    void pass(bool finished) {
        const std::lock_guard<std::mutex> hold(lock_);
        finished_[turn_] = finished;
        for (size_t step = 0; step < finished_.size(); ++step) {
            turn_ = (turn_ + 1) % finished_.size();
            if (!finished_[turn_]) break;
        }
        called_[turn_].notify_one();
    }

private:
    std::mutex lock_;
    std::vector<std::condition_variable> called_;
    std::vector<bool> finished_;
    int turn_ = 0;
};

struct Grid {
    dim3 blocks, threads;
    size_t shared_bytes;
    std::function<void()> kernel;
    bool reversed;
    Turns turns;
    std::string failure = {};
    int idle_sleeps = 0;  // since any thread passed a barrier or finished
};

struct Thread {
    Fiber fiber;
    dim3 index;
    // The exchange that it waits in:
    unsigned mask;
    int source, line;
    uint64_t value, result;
};

// The place for one resident block.
class Block {
public:
    Block(Grid& grid, int seat) : grid_(grid), seat_(seat), threads_(volume(grid.threads)) {}

    void run(uint64_t index);
    int barrier(bool predicate, int line);
    uint64_t exchange(unsigned mask, uint64_t value, int source, int line);
    void sleep();
    int lane() const { return running_ % kWarp; }
    void* shared() { return shared_.data(); }

private:
    static void run_thread();
    void run_next();
    void fail(const std::string& why);
    int size() const { return static_cast<int>(threads_.size()); }
    int in_order(int place, int count) const { return reversed_ ? count - 1 - place : place; }

    Grid& grid_;
    int seat_;
    bool reversed_ = false;
    Fiber host_;
    std::vector<Thread> threads_;
    std::vector<char> shared_;
    std::deque<int> ready_;
    unsigned exchanging_[kWarp] = {};  // the waiting lanes of each warp
    int running_ = 0, unfinished_ = 0;
    int at_barrier_ = 0, barrier_line_ = 0, votes_ = 0, last_votes_ = 0;
};

thread_local Block* block = nullptr;
thread_local std::string failure_of_last_launch;

void Block::run(uint64_t index) {
    block = this;
    gridDim = grid_.blocks;
    blockDim = grid_.threads;
    blockIdx = position(grid_.reversed ? volume(gridDim) - 1 - index : index, gridDim);
    reversed_ = grid_.reversed != (index % 2 == 1);
    shared_.assign(grid_.shared_bytes, static_cast<char>(kUndefined));
    for (int thread = 0; thread < size(); ++thread) {
        threads_[thread].index = position(thread, blockDim);
        threads_[thread].fiber.start(run_thread);
        if (thread > 0) ready_.push_back(in_order(thread, size()));
    }
    unfinished_ = size();
    running_ = in_order(0, size());
    threadIdx = threads_[running_].index;
    host_.switch_to(threads_[running_].fiber);
}

void Block::run_thread() {
    block->grid_.kernel();
    block->grid_.idle_sleeps = 0;
    --block->unfinished_;
    block->run_next();
}

void Block::run_next() {
    Fiber& self = threads_[running_].fiber;
    if (ready_.empty() && unfinished_ > 0 && grid_.failure.empty()) {
        fail(at_barrier_ ? "divergent barrier at line " + std::to_string(barrier_line_)
                         : "divergent shuffle: a lane of the mask never arrived");
    }
    if (ready_.empty() || !grid_.failure.empty()) return self.switch_to(host_);
    running_ = ready_.front();
    ready_.pop_front();
    threadIdx = threads_[running_].index;
    self.switch_to(threads_[running_].fiber);
}

// Does not return: the block's threads are abandoned where they are.
void Block::fail(const std::string& why) {
    grid_.failure = why + ", in block " + std::to_string(blockIdx.x);
    run_next();
}

int Block::barrier(bool predicate, int line) {
    if (at_barrier_ > 0 && line != barrier_line_) {
        fail("divergent barrier at lines " + std::to_string(barrier_line_) + " and " + std::to_string(line));
    }
    barrier_line_ = line;
    votes_ += predicate;
    if (++at_barrier_ == size()) {
        last_votes_ = std::exchange(votes_, 0);
        at_barrier_ = grid_.idle_sleeps = 0;
        for (int place = 0; place < size(); ++place) ready_.push_back(in_order(place, size()));
    }
    run_next();
    return last_votes_;
}

uint64_t Block::exchange(unsigned mask, uint64_t value, int source, int line) {
    const int first = running_ - lane();
    if (size() - first < kWarp) mask &= (1u << (size() - first)) - 1;
    if (!(mask >> lane() & 1)) fail("a lane is not in its own mask at line " + std::to_string(line));
    Thread& self = threads_[running_];
    self.mask = mask, self.value = value, self.source = source, self.line = line;

    unsigned& waiting = exchanging_[first / kWarp];
    waiting |= 1u << lane();
    bool complete = (waiting & mask) == mask;
    unsigned votes = 0;
    Thread* warp = &threads_[first];
    for (int other = 0; complete && other < kWarp; ++other) {
        if (!(mask >> other & 1)) continue;
        complete = warp[other].mask == mask;  // else it is in an exchange of another group, and may come later
        if (complete && warp[other].line != line) fail("divergent shuffle at line " + std::to_string(line));
        votes |= unsigned{warp[other].value != 0} << other;
    }
    for (int place = kWarp - 1; complete && place >= 0; --place) {
        const int other = in_order(place, kWarp);
        if (!(mask >> other & 1)) continue;
        const int from = warp[other].source;
        warp[other].result = from == kVote ? votes : mask >> from & 1 ? warp[from].value : kUndefined;
        waiting &= ~(1u << other);
        ready_.push_front(first + other);
    }
    run_next();
    return self.result;
}

void Block::sleep() {
    if (++grid_.idle_sleeps > kMostIdleSleeps) fail("deadlock: waiting for a block that is not resident or has left");
    // The rest of this block goes first: a change of turn costs a system call.
    if (ready_.empty() || grid_.idle_sleeps % size() == 0) {
        grid_.turns.pass(false);
        grid_.turns.await(seat_);
    }
    ready_.push_back(running_);
    run_next();
}

const char* illegal(dim3 blocks, dim3 threads, size_t shared_bytes, bool cooperative) {
    if (volume(blocks) == 0 || volume(threads) == 0) return "illegal launch: an empty grid or block";
    if (volume(threads) > 1024 || threads.z > 64) return "illegal launch: too many threads in a block";
    if (blocks.x > INT32_MAX || blocks.y > 65535 || blocks.z > 65535) return "illegal launch: too many blocks";
    if (shared_bytes > 48 << 10) return "illegal launch: more than 48 KB of shared memory";
    if (cooperative && volume(blocks) > uint64_t(processors * kBlocksPerProcessor)) {
        return "illegal launch: more cooperative blocks than can be resident";
    }
    return "";
}

}  // namespace

cudaError_t run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, bool cooperative, std::function<void()> kernel) {
    static std::atomic<unsigned> launches{0};
    failure_of_last_launch = illegal(blocks, threads, shared_bytes, cooperative);
    if (!failure_of_last_launch.empty()) return cudaErrorLaunchFailure;

    const int seats = cooperative ? static_cast<int>(volume(blocks)) : 1;
    Grid grid{blocks, threads, shared_bytes, std::move(kernel), launches++ % 2 == 1, Turns(seats)};
    const auto occupy = [&](int seat) {
        grid.turns.await(seat);
        Block resident(grid, seat);
        for (uint64_t index = seat; index < volume(blocks) && grid.failure.empty(); index += seats) resident.run(index);
        grid.turns.pass(true);
    };
    std::vector<std::thread> others;
    for (int seat = 1; seat < seats; ++seat) others.emplace_back(occupy, seat);
    occupy(0);
    for (std::thread& other : others) other.join();
    failure_of_last_launch = grid.failure;
    return grid.failure.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

const char* last_failure() { return failure_of_last_launch.c_str(); }
void* dynamic_shared_memory() { return block->shared(); }
int block_barrier(bool predicate, int line) { return block->barrier(predicate, line); }
uint64_t warp_exchange(unsigned mask, uint64_t value, int source, int line) {
    return block->exchange(mask, value, source, line);
}
int lane() { return block->lane(); }
void let_others_run() { block->sleep(); }

}  // namespace cuda_shim
