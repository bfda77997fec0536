#include "comm/start.hpp"

#include <ATen/Parallel.h>
#include <c10/core/thread_pool.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "watch/language.hpp"
#include "watch/settings.hpp"
#include "watch/text.hpp"

namespace lockstep::comm {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

/// Left to itself, a TCPStore listens on every interface.
int listen_on_loopback(uint16_t port) {
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  if (bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(listener, SOMAXCONN) != 0) {
    const int code = errno;
    close(listener);
    throw std::system_error(code, std::generic_category());
  }
  return listener;
}

StorePtr connect(const Place& place, std::chrono::milliseconds timeout) {
  const std::string address = place.address == "localhost" ? kLoopback : place.address;
  c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(place.port), .waitWorkers = false, .timeout = timeout};
  if (place.rank != 0 || place.served) {
    try {
      return c10::make_intrusive<c10d::TCPStore>(address, options);
    } catch (const c10::DistError&) {
      raise_rank_0_absent(address, place.port, timeout);
    }
  }
  // A later start gets the same server, which the other ranks may have reached already.
  static auto* const servers = new std::map<int, StorePtr>;
  StorePtr& server = (*servers)[place.port];
  try {
    if (!server) {
      options.isServer = true;
      if (address == kLoopback) {
        options.masterListenFd = listen_on_loopback(options.port);
      }
      server = c10::make_intrusive<c10d::TCPStore>(address, options);
    }
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    watch::raise(
        {watch::Fault::closed,
         watch::concat("rank 0 cannot serve the store at ", address, ':', place.port, ": ",
                       cause.substr(0, cause.find('\n')),
                       "\nOn all ranks, MASTER_ADDR has to be an address of rank 0's host, "
                       "and MASTER_PORT a port that is free there.")});
  }
  return server;
}

}  // namespace

StorePtr start(const Place& place, std::chrono::milliseconds timeout) {
  if (place.local_size > 1 && watch::setting("OMP_NUM_THREADS").empty()) {
    // PyTorch counts the physical cores here. A rank that is bound to fewer keeps those.
    const int share =
        static_cast<int>(c10::TaskThreadPoolBase::defaultNumThreads()) / *place.local_size;
    at::set_num_threads(std::clamp(share, 1, at::get_num_threads()));
  }
  return c10::make_intrusive<c10d::PrefixStore>(
      "default_pg",
      place.port == 0 ? StorePtr(c10::make_intrusive<c10d::HashStore>()) : connect(place, timeout));
}

StorePtr default_groups_store(StorePtr store) {
  return c10::make_intrusive<c10d::PrefixStore>("0//cpu/", std::move(store));
}

void raise_rank_0_absent(const std::string& address, int port, std::chrono::milliseconds timeout) {
  watch::raise(
      {watch::Fault::peer_lost,
       watch::concat("rank 0 did not join within ", std::chrono::duration<double>(timeout).count(),
                     " s: nothing answers at ", address, ':', port,
                     ".\nCheck that it was started, and that this is its address.")});
}

}  // namespace lockstep::comm
