// What a rank tells the others about itself. Ranks here are positions in the job.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace lockstep::watch {

/// Who a rank is.
struct Member {
  int global_rank = 0;  // the number that the user knows it by
  int host = 0;         // hosts are numbered in the order of their first ranks
  int pid = 0;
  std::string host_name;

  static auto fields(auto& s) { return std::tie(s.global_rank, s.host, s.pid, s.host_name); }
};

enum class Presence : uint8_t {
  unknown,  // on another host, and not asked lately
  running,
  stalled,  // alive, but its status is old
  stopped,  // by a signal or a debugger
  // From here on, the rank is gone.
  left,
  dead,
  disconnected,
  silent,
};

enum class Role : uint8_t {
  collective,
  round,   // a collective that synchronises a model
  bucket,  // a collective that left early and that nobody needs yet
  send,
  receive,
  callbacks,  // not a call: the rank waits for its own helper threads
};

/// How a call is known on all ranks.
struct CallId {
  Role role = Role::collective;
  uint64_t stream = 0;
  uint64_t number = 0;  // of a collective: its place in the stream, from 1
  int peer = -1;        // of a send or receive; -1 for any
  int tag = 0;
};

/// A call in which a thread has been waiting for a while.
struct Pending {
  CallId id;
  uint64_t signature = 0;
  uint64_t serial = 0;  // tells this wait from the rank's other waits, past and future
  uint64_t ticks = 0;   // how often the thread has looked and found that it must wait on
  double seconds = 0;
  bool in_helper = false;
  bool early = false;   // as in its Signature
  bool joined = false;  // the same
  bool overdue = false;
  bool mismatched = false;
  bool broken = false;       // the connection to `missing` has failed
  std::vector<int> ranks;    // the group
  std::vector<int> missing;  // those that the transport is waiting for right now
  std::string operation;
  std::string call;
  std::string group;
  std::string site;
  std::string note;  // what the thread itself knows about a mismatch

  static auto fields(auto& s) {
    return std::tie(s.id, s.signature, s.serial, s.ticks, s.seconds, s.in_helper, s.early, s.joined,
                    s.overdue, s.mismatched, s.broken, s.ranks, s.missing, s.operation, s.call,
                    s.group, s.site, s.note);
  }
};

struct StreamState {
  uint64_t id = 0;
  uint64_t issued = 0;
  uint64_t finished = 0;
  bool closed = false;
};

/// Finished sends to one rank on the engine, and receives from it. A send there ends when the
/// kernel has the bytes, so a difference between two ranks' tallies is a message still under way.
struct Tally {
  int peer = 0;
  uint64_t sent = 0;
  uint64_t received = 0;
};

/// How training is going, for `lockstep status`.
struct Progress {
  uint64_t rounds = 0;
  double waiting_seconds = 0;  // in rounds, and in any call that has waited for a tick
  std::string site;            // of a recent round

  static auto fields(auto& s) { return std::tie(s.rounds, s.waiting_seconds, s.site); }
};

struct Status {
  Presence presence = Presence::unknown;
  bool blocked = false;  // every thread that could make a call is in `waits`, or on their futures
  bool still = false;    // no thread at all can go on before one of `waits` ends
  std::vector<Pending> waits;
  std::vector<StreamState> streams;
  std::vector<CallId> posted;  // unfinished sends and receives, waited for or not
  std::vector<Tally> tallies;
  Progress progress;

  static auto fields(auto& s) {
    return std::tie(s.presence, s.blocked, s.still, s.waits, s.streams, s.posted, s.tallies,
                    s.progress);
  }

  bool gone() const { return presence >= Presence::left; }

  /// The wait that says most about what the rank is doing. There has to be one.
  const Pending& foremost() const {
    return *std::ranges::min_element(waits, {}, [](const Pending& wait) {
      return std::pair(wait.id.role == Role::callbacks, wait.in_helper);
    });
  }

  Tally tally(int peer) const {
    const auto found = std::ranges::find(tallies, peer, &Tally::peer);
    return found == tallies.end() ? Tally{} : *found;
  }

  /// Has id 0 if this rank has not opened the stream.
  StreamState stream(uint64_t id) const {
    const auto found = std::ranges::find(streams, id, &StreamState::id);
    return found == streams.end() ? StreamState{} : *found;
  }
};

enum class Fault : uint8_t { mismatch, deadlock, peer_lost, divergence, timeout, closed };

struct Failure {
  Fault fault = Fault::closed;
  std::string report;

  static auto fields(auto& s) { return std::tie(s.fault, s.report); }
};

}  // namespace lockstep::watch
