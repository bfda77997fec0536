#include "replica/pool.hpp"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "replica/autograd.hpp"

namespace lockstep::replica {
namespace {

/// malloc keeps smaller blocks by itself.
constexpr size_t kLarge = size_t{128} << 10;
constexpr int kNoPass = -2;

thread_local int served_pass = kNoPass;

class Pool final : public c10::Allocator {
 public:
  static Pool& instance() {
    static Pool* const pool = new Pool;  // never destroyed: tensors may outlive statics
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes >= kLarge && served_pass == current_pass() && !c10::memoryProfilingEnabled()) {
      if (void* block = take(bytes)) {
        return {block, block, &release, c10::kCPU};
      }
    }
    return underlying_->allocate(bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  void exchange(const std::vector<size_t>& before, const std::vector<size_t>& after) {
    const std::scoped_lock lock(mutex_);
    for (const size_t bytes : after) {
      ++shelves_[bytes].room;
    }
    for (const size_t bytes : before) {
      --shelves_[bytes].room;
      trim(bytes);
    }
  }

 private:
  /// The blocks of one size.
  struct Shelf {
    ptrdiff_t room = 0;  // for further blocks; negative while too many are in use
    std::vector<void*> free;
  };

  Pool() : underlying_(c10::GetCPUAllocator()) {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
    // Whoever has brought an allocator of their own keeps it.
    if (underlying_ == c10::GetDefaultCPUAllocator()) {
      c10::SetCPUAllocator(this);
    }
  }

  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto found = shelves_.find(bytes);
    if (found == shelves_.end()) {
      return nullptr;
    }
    Shelf& shelf = found->second;
    if (!shelf.free.empty()) {
      void* block = shelf.free.back();
      shelf.free.pop_back();
      return block;
    }
    void* block = shelf.room > 0 ? underlying_->raw_allocate(bytes) : nullptr;
    if (block != nullptr) {
      --shelf.room;
      sizes_.emplace(block, bytes);
    }
    return block;
  }

  /// Also gets the raw pointers that `underlying_` has given out.
  static void release(void* block) {
    Pool& pool = instance();
    std::unique_lock lock(pool.mutex_);
    if (const auto found = pool.sizes_.find(block); found != pool.sizes_.end()) {
      pool.shelves_[found->second].free.push_back(block);
      pool.trim(found->second);
    } else {
      lock.unlock();
      pool.underlying_->raw_deallocate(block);
    }
  }

  void trim(size_t bytes) {
    for (Shelf& shelf = shelves_[bytes]; shelf.room < 0 && !shelf.free.empty(); ++shelf.room) {
      underlying_->raw_deallocate(shelf.free.back());
      sizes_.erase(shelf.free.back());
      shelf.free.pop_back();
    }
  }

  c10::Allocator* underlying_;
  std::mutex mutex_;
  std::unordered_map<size_t, Shelf> shelves_;
  std::unordered_map<void*, size_t> sizes_;  // of all blocks, free or not
};

}  // namespace

void Reservation::assign(std::vector<size_t> sizes) {
  std::erase_if(sizes, [](size_t bytes) { return bytes < kLarge; });
  if (sizes != sizes_) {
    Pool::instance().exchange(sizes_, sizes);
    sizes_ = std::move(sizes);
  }
}

void Reservation::serve_current_pass() { served_pass = current_pass(); }

}  // namespace lockstep::replica
