// The calls that a device's backend has been given, and may not have finished.
//
// If a rank is lost in such a call, the others' kernels wait for ever, and so does any thread that
// then waits for the device, out of the watch's sight. So a helper waits for a slow call in its
// stead. If the job fails meanwhile, and the program does not come back to Lockstep, the process
// ends: stopping the kernels alone would let the program go on, and save, with half a result.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "comm/channel.hpp"

namespace lockstep::comm {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct Flight {
  WorkPtr work;
  Signature signature;
  Timeout timeout{};
  uint64_t number = 0;
  shm::Clock::time_point start{};
};

class Flights : public std::enable_shared_from_this<Flights> {
 public:
  explicit Flights(const Circle& circle);

  /// Calls `start`, unless this has been closed. All ranks add the same flights in the same order.
  Flight add(const Signature& signature, Timeout timeout, const std::function<WorkPtr()>& start);
  /// Blocks until the flight has ended, in the watch's sight.
  void await(const Flight& flight, const std::string* site = nullptr);
  /// The same for all flights.
  void drain();
  /// Returns false if it was closed already.
  bool close();

 private:
  std::optional<Flight> latest();
  void land(const Flight& flight);
  void follow();
  void give_up(const Flight& flight, const std::string& report);

  Circle circle_;
  watch::Stream stream_;
  std::mutex mutex_;
  // Calls end in order, so only this one is looked at. Each holds its tensors.
  std::optional<Flight> latest_;
  uint64_t landed_ = 0;
  bool followed_ = false;
  std::atomic<bool> closed_{false};
};

}  // namespace lockstep::comm
