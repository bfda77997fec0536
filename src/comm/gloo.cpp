// The engine on PyTorch's Gloo backend. All that depends on Gloo's behaviour is in this file.

#include <sched.h>
#include <sys/prctl.h>

#include <chrono>
#include <list>
#include <mutex>
#include <string>
#include <vector>

// PyTorch exports its Gloo backend but does not ship Gloo's headers. The build puts empty files in
// their place, and these declarations are all that PyTorch's header needs from them.
namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);  // NOLINT(readability-identifier-naming)
};
namespace transport {
class Device;
class UnboundBuffer;
}  // namespace transport
namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous
}  // namespace gloo

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "comm/engine.hpp"
#include "shm/time.hpp"
#include "watch/census.hpp"

namespace lockstep::comm {
namespace {

using shm::Clock;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// A wait that times out closes all of Gloo's connections. Ours are woken by `abort` instead.
constexpr std::chrono::hours kNever{24 * 365 * 10};

/// Gloo's network thread spins while a caller holds a connection's lock. If it preempts that very
/// caller, it spins for a whole time slice: milliseconds. A batch thread does not preempt on
/// waking.
class BatchScheduling {
 public:
  BatchScheduling() : changed_(sched_getscheduler(0) == SCHED_OTHER && set(SCHED_BATCH)) {}
  BatchScheduling(const BatchScheduling&) = delete;
  BatchScheduling& operator=(const BatchScheduling&) = delete;
  ~BatchScheduling() {
    if (changed_) {
      set(SCHED_OTHER);
    }
  }

 private:
  static bool set(int policy) {
    const sched_param none{};
    return sched_setscheduler(0, policy, &none) == 0;
  }

  bool changed_;
};

/// The watch knows Gloo's network thread by its name, which older versions leave to be inherited.
class NetworkThreadName {
 public:
  NetworkThreadName() {
    prctl(PR_GET_NAME, own_.data());
    prctl(PR_SET_NAME, watch::census::kGlooThread);
  }
  NetworkThreadName(const NetworkThreadName&) = delete;
  NetworkThreadName& operator=(const NetworkThreadName&) = delete;
  ~NetworkThreadName() { prctl(PR_SET_NAME, own_.data()); }

 private:
  std::array<char, 16> own_{};
};

class Gloo final : public Engine {
 public:
  Gloo(c10::intrusive_ptr<c10d::Backend> backend, int devices)
      : backend_(std::move(backend)), devices_(devices) {}

  std::unique_ptr<Request> send(int rank, int tag, std::span<const std::byte> data) override {
    return start(data, [&](auto& tensors) { return backend_->send(tensors, rank, tag); });
  }

  std::unique_ptr<Request> receive(int rank, int tag, std::span<std::byte> data) override {
    return start(data, [&](auto& tensors) {
      return rank == kAnySource ? backend_->recvAnysource(tensors, tag)
                                : backend_->recv(tensors, rank, tag);
    });
  }

  void tick() override {
    const std::scoped_lock lock(mutex_);
    for (const auto& [work, since] : waiting_) {
      if (Clock::now() - since > shm::kTick / 2) {
        work->abort();  // ends the wait, and leaves the transfer alone
      }
    }
  }

  void sever() override {
    std::call_once(severed_, [&] {
      // Gloo spreads tags over its devices, each of which has its own connections.
      for (int device = 0; device < devices_; ++device) {
        try {
          std::vector unsent{at::empty({1}, at::kByte)};
          backend_->recvAnysource(unsent, kReservedTags - 1 - device)
              ->wait(std::chrono::milliseconds(1));
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the timeout did it
        }
      }
    });
  }

 private:
  class Transfer final : public Request {
   public:
    Transfer(Gloo& engine, WorkPtr work)
        : engine_(engine), work_(std::move(work)), state_(work_ ? State::pending : State::broken) {}
    ~Transfer() override {
      if (state_ == State::pending) {
        engine_.sever();
      }
    }

    State await() override {
      if (state_ != State::pending) {
        return state_;
      }
      std::unique_lock lock(engine_.mutex_);
      const auto entry =
          engine_.waiting_.emplace(engine_.waiting_.end(), work_.get(), Clock::now());
      lock.unlock();
      try {
        state_ = work_->wait(kNever) ? State::done : State::pending;
      } catch (const std::exception&) {
        state_ = State::broken;
      }
      lock.lock();
      engine_.waiting_.erase(entry);
      return state_;
    }

    int source() const override { return work_->sourceRank(); }

   private:
    Gloo& engine_;
    WorkPtr work_;
    State state_;
  };

  template <typename Post>
  std::unique_ptr<Request> start(std::span<const std::byte> data, Post post) {
    // A send does not write to it.
    std::vector tensors{
        at::from_blob(const_cast<std::byte*>(data.data()), {std::ssize(data)}, at::kByte)};
    try {
      return std::make_unique<Transfer>(*this, post(tensors));
    } catch (const std::exception&) {  // the connection is closed already
      return std::make_unique<Transfer>(*this, WorkPtr());
    }
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  int devices_;
  std::once_flag severed_;
  std::mutex mutex_;
  std::list<std::pair<c10d::Work*, Clock::time_point>> waiting_;
};

c10::intrusive_ptr<c10d::Backend> connect(
    c10d::Store& store, const std::string& prefix, int rank, int size,
    c10::intrusive_ptr<c10d::ProcessGroupGloo::Options> options) {
  const auto own_keys = c10::make_intrusive<c10d::PrefixStore>(
      prefix, c10::intrusive_ptr<c10d::Store>::reclaim_copy(&store));
  return c10::make_intrusive<c10d::ProcessGroupGloo>(own_keys, rank, size, std::move(options));
}

}  // namespace

std::unique_ptr<Engine> connect_gloo(c10d::Store& store, const std::string& prefix, int rank,
                                     int size, std::chrono::milliseconds timeout) {
  auto options = [&] {
    const BatchScheduling inherited_by_its_threads;
    const NetworkThreadName inherited_too;
    return c10d::ProcessGroupGloo::Options::create_default(timeout);
  }();
  options->threads = 1;  // they serve collectives only
  const auto devices = static_cast<int>(options->devices.size());
  return std::make_unique<Gloo>(connect(store, prefix, rank, size, std::move(options)), devices);
}

c10::intrusive_ptr<c10d::Backend> make_gloo(c10d::Store& store, const std::string& prefix, int rank,
                                            int size, std::chrono::milliseconds timeout) {
  return connect(store, prefix, rank, size,
                 c10d::ProcessGroupGloo::Options::create_default(timeout));
}

}  // namespace lockstep::comm
