// The two ways that a send reaches its receive.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "comm/circle.hpp"
#include "shm/mailbox.hpp"

namespace lockstep::comm {

/// A send or a receive. Its peer and source are members of the circle.
struct Parcel : shm::Transfer {
  bool ended() const { return state != State::pending || broken; }

  std::shared_ptr<void> memory;  // keeps `data` alive for as long as a route may use it
  std::atomic<bool> broken{false};
  std::shared_ptr<void> notes;  // the route's own
};

class Route {
 public:
  using Tick = std::function<void()>;

  Route() = default;
  Route(const Route&) = delete;
  Route& operator=(const Route&) = delete;
  virtual ~Route() = default;

  virtual void start(const std::shared_ptr<Parcel>& parcel) = 0;
  /// Returns when the parcel has ended. Calls `tick`, which may throw, every kTick until then.
  /// Several threads may await one parcel.
  virtual void await(Parcel& parcel, shm::Patience patience, const Tick& tick) = 0;
  /// Whether awaiting one parcel moves all the others too.
  virtual bool moves_all() const = 0;
  /// No parcel will be started any more.
  virtual void close() {}
};

/// Shared memory if the circle lies on one host. Otherwise the engine, even between two ranks of
/// one host: a receive from any source could not be taken back from one route once the other had
/// served it.
std::unique_ptr<Route> make_route(const Circle& circle);

}  // namespace lockstep::comm
