// A backend, such as NCCL, that carries a group's tensors of one device type.
//
// Such a backend hangs or corrupts data when ranks disagree, and needs one order for all its calls.
// So each call is first announced on the host, on a channel that gives it that order. A bucket that
// meets another rank's other call there is void: it never starts, and that call is announced again.
#pragma once

#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/flights.hpp"

namespace lockstep::comm {

/// A backend that is made only when a tensor needs it, and if each rank has a device to itself.
struct EngineOffer {
  c10::DeviceType type;
  std::function<c10::intrusive_ptr<c10d::Backend>()> make;
  /// Gives the same text on ranks that would share the device. Without it, none do.
  std::function<std::string(c10::Device)> identify{};
  /// False if the backend also gets calls that Lockstep does not see, and is someone else's to end.
  bool exclusive = true;
};

class DeviceEngine : public std::enable_shared_from_this<DeviceEngine> {
 public:
  /// Starts an asynchronous call.
  using Start = std::function<WorkPtr(c10d::Backend&)>;

  DeviceEngine(Circle circle, EngineOffer offer);

  /// False if such tensors are to go through the host's memory. The first call communicates, and
  /// settles which device is this rank's.
  bool carries(c10::Device device, Timeout timeout);
  c10::Device device() const { return device_; }
  Channel& channel() const { return *channel_; }

  /// Waits until all ranks have announced the call, has `check` compare what its signature does
  /// not, and starts it. With `finish`, what the caller does next comes after the call.
  WorkPtr run(const Signature& signature, Timeout timeout, const Start& start, bool finish,
              const Body& check = {});

  // One model of the process may send buckets in the background. Two communicators whose calls
  // start in different orders can deadlock, so it is told of any other call, on any engine, and
  // returns whether it has sent the rest.
  using SendRest = std::function<bool()>;
  bool takes_a_sender() const;
  void set_sender(std::weak_ptr<SendRest> send_rest);
  /// For the body of a ticket on the channel. False if some ranks have a bucket, and others not.
  static bool announce(shm::Collectives& ranks, Wait& wait, const Signature& signature);
  /// Once the call has been announced.
  Flight launch(const Signature& signature, Timeout timeout, const Start& start);
  /// What the caller does next, or queues on its current stream, comes after the call.
  void finish(const Flight& flight);

  /// Waits for the device to end the calls.
  void drain();
  /// Aborts the backend unless it has been drained.
  void close();

 private:
  enum class Route : uint8_t { unsettled, engine, host };

  Route settle(c10::Device device, Timeout timeout);

  EngineOffer offer_;
  std::shared_ptr<Channel> channel_;
  std::shared_ptr<Flights> flights_;
  std::mutex settling_;
  std::atomic<Route> route_{Route::unsettled};
  c10::Device device_ = c10::kCPU;
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::atomic<bool> drained_{false};
};

}  // namespace lockstep::comm
