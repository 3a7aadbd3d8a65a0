// The ring of staging slots, which are used in turn so that the host can run ahead of the device:
// when one may be rewritten, and how it is launched.
#pragma once

#include <pthread.h>

#include <chrono>
#include <deque>
#include <functional>
#include <thread>

#include "slot.h"

namespace attn_inputs {

// How a ring reaches a device that runs behind the host. All of it acts on the current stream.
class Link {
 public:
  static constexpr int64_t kUnknownCapture = -1;

  virtual ~Link() = default;
  virtual void* current_stream() = 0;
  virtual void launch(int64_t slot, bool resolves, void* stream) = 0;
  virtual int64_t capture_id(void* stream) = 0;  // 0 outside a capture
  virtual void add_reader() = 0;                 // wait for the uploads' stream
  virtual void take_over() = 0;                  // wait for that and for its readers
  virtual void drain() = 0;
  virtual bool idle() = 0;  // throws if the device has failed

  // Runs `wait` while other threads go on, then throws if the user has interrupted.
  virtual void let_others_run(const std::function<void()>& wait) = 0;
};

// Holds a reference to whatever owns some memory.
using Owner = std::unique_ptr<void, void (*)(void*)>;

// Numbers the capture that `testing.emulated_graphs` is recording on this thread; else 0.
inline thread_local int64_t emulated_capture = 0;

// CUDA doesn't survive a fork, so a ring notes this count when it is made.
inline int forks = 0;
inline void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

struct RingMemory {
  char* slots;  // depth × slot_bytes, on the host
  int64_t depth, slot_bytes;
  const char* staging;    // one slot's copy on the device
  int64_t* acknowledged;  // the last sequence number that the device has read
};

class Ring {
 public:
  // With no `link` the jobs run at once, on the CPU.
  Ring(RingMemory memory, SlotShape shape, std::unique_ptr<Link> link)
      : memory_(memory),
        shape_(shape),
        link_(std::move(link)),
        stream_(link_ ? link_->current_stream() : nullptr) {}

  int64_t depth() const { return memory_.depth; }
  bool runs_at_once() const { return !link_; }

  // Holds the ring for one call. Its waits and callbacks let other threads run.
  class Turn {
   public:
    explicit Turn(Ring& ring) : busy_(ring.busy_) {
      ring.check_process();
      if (busy_) {
        refuse<std::runtime_error>(
            "another call, perhaps on another thread, is still using these buffers; give each "
            "thread its own builder, or take turns under a lock");
      }
      busy_ = true;
    }
    Turn(const Turn&) = delete;
    ~Turn() { busy_ = false; }

   private:
    bool& busy_;
  };

  int64_t capture_id() const {
    if (!link_) return emulated_capture;
    check_process();
    void* const stream = link_->current_stream();
    return stream == nullptr ? 0 : link_->capture_id(stream);  // the default can't be captured
  }

  // Orders the current stream after the last upload, and the next upload after that stream.
  void share_with_current_stream() {
    if (!link_) return;
    void* const stream = link_->current_stream();
    if (stream == stream_ || std::count(readers_.begin(), readers_.end(), stream) > 0) return;
    if (capture_id() != 0) return;
    link_->add_reader();
    readers_.push_back(stream);
  }

  // Orders the current stream after the last upload and all its readers, and makes it the uploads'.
  void take_over() {
    if (!link_) return;
    void* const stream = link_->current_stream();
    if (stream == stream_ && readers_.empty()) return;
    link_->take_over();
    stream_ = stream;
    readers_.clear();
  }

  // Waits until the device has run all the uploads, and what their readers enqueued.
  void drain() {
    take_over();
    if (link_) link_->drain();
  }

  // Waits for the next slot. Nothing has changed until it is launched.
  Slot acquire() {
    if (launch_in_doubt_) link_->drain();
    launch_in_doubt_ = false;
    // The device must have read this slot's last upload, and also the one after it, since users
    // may copy from that step's host tensors until then: see `Columns::host_start`.
    const int64_t needed = sequence_ + 2 - depth();
    if (passed_ < needed && !has_passed(needed)) wait_for(needed);
    release_kept();
    take_over();
    char* const start = memory_.slots + sequence_ % depth() * memory_.slot_bytes;
    return {start, memory_.slot_bytes, link_ ? memory_.staging : start, shape_};
  }

  // Keeps a copy's source alive until the device has run the next launch.
  void keep(Owner source) {
    if (link_) kept_.emplace_back(sequence_ + 1, std::move(source));
  }

  void launch(const Slot& slot) {
    slot.header().sequence = sequence_ + 1;
    if (!link_) {
      slot.run_jobs();
      passed_ = ++sequence_;
      return;
    }
    launch_in_doubt_ = true;
    link_->launch(sequence_ % depth(), slot.rows().resolves, stream_);
    launch_in_doubt_ = false;
    ++sequence_;
  }

 private:
  void check_process() const {
    if (link_ && forks != forks_at_start_) {
      refuse<std::runtime_error>(
          "these CUDA buffers were made before a fork and can't be used in "
          "the child; start workers with 'spawn'");
    }
  }

  bool has_passed(int64_t sequence) {
    passed_ = __atomic_load_n(memory_.acknowledged, __ATOMIC_ACQUIRE);
    return passed_ >= sequence;
  }

  // An upload is acknowledged as its jobs start, so only the ones before it are surely done.
  void release_kept() {
    if (kept_.empty() || !has_passed(kept_.front().first + 1)) return;
    while (!kept_.empty() && kept_.front().first < passed_) kept_.pop_front();
  }

  void wait_for(int64_t sequence) {
    using namespace std::chrono;
    while (true) {
      link_->let_others_run([&] {
        const auto start = steady_clock::now();
        for (auto now = start; now - start < 5ms && !has_passed(sequence);
             now = steady_clock::now()) {
          now - start < 200us ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
        }
      });
      if (passed_ >= sequence) return;
      if (link_->idle() && !has_passed(sequence)) {
        refuse<std::runtime_error>("the device is idle, but never ran an earlier upload");
      }
    }
  }

  RingMemory memory_;
  SlotShape shape_;
  std::unique_ptr<Link> link_;
  std::deque<std::pair<int64_t, Owner>> kept_;  // with the sequence number that reads each
  void* stream_;                                // of the last launch
  std::vector<void*> readers_;                  // other streams that have read since
  int64_t sequence_ = 0;                        // of the last launch; the first is 1
  int64_t passed_ = 0;
  int forks_at_start_ = forks;
  bool launch_in_doubt_ = false;  // interrupted: the device may or may not be reading the slot
  bool busy_ = false;
};

}  // namespace attn_inputs
