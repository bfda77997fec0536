#include "watch/diagnosis.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "watch/report.hpp"

namespace lockstep::watch {
namespace {

using namespace std::chrono_literals;

/// How long a report waits for ranks that have not yet said where they are.
constexpr auto kStragglers = 400ms;
/// Bytes that a rank on another host sent before it went may still be on their way.
constexpr auto kInFlight = 500ms;
/// Gives a thread that has not communicated yet the time to start.
constexpr auto kDeadlock = 1000ms;

bool contains(const std::vector<int>& ranks, int rank) {
  return std::ranges::find(ranks, rank) != ranks.end();
}

std::vector<Witness> all_waits(const Snapshot& snapshot) {
  std::vector<Witness> waits;
  for (int rank = 0; std::cmp_less(rank, snapshot.statuses.size()); ++rank) {
    const std::vector<Pending>& own = snapshot.statuses[rank].waits;
    for (const Pending& wait : own) {
      // A bucket matters only once its round waits for it: the backward that sent it may fail.
      const bool needed = std::ranges::any_of(own, [&](const Pending& other) {
        return other.id.stream == wait.id.stream && other.id.role != Role::bucket;
      });
      if (needed && wait.id.role != Role::callbacks) {
        waits.push_back({rank, &wait});
      }
    }
  }
  return waits;
}

std::optional<Finding> find_mismatch(const Snapshot& snapshot, const std::vector<Witness>& waits) {
  std::map<std::pair<uint64_t, uint64_t>, std::vector<Witness>> calls;
  for (const Witness& witness : waits) {
    const Pending& wait = *witness.wait;
    if (wait.early && !wait.mismatched) {
      continue;
    }
    if (is_collective(wait)) {
      calls[{wait.id.stream, wait.id.number}].push_back(witness);
    } else if (wait.mismatched) {
      const int sender = wait.missing.front();
      return Finding{
          Failure{Fault::mismatch, report_mismatch(snapshot, {witness}, {witness.rank, sender})},
          {},
          snapshot.statuses[sender].waits.empty() ? kStragglers : 0ms};
    }
  }
  for (const auto& [id, callers] : calls) {
    const Pending& first = *callers.front().wait;
    if (std::ranges::any_of(callers, [&](const Witness& caller) {
          return caller.wait->mismatched || caller.wait->signature != first.signature;
        })) {
      const bool complete = std::ranges::all_of(first.ranks, [&callers = callers](int rank) {
        return std::ranges::find(callers, rank, &Witness::rank) != callers.end();
      });
      return Finding{{Fault::mismatch, report_mismatch(snapshot, callers, first.ranks)},
                     {},
                     complete ? 0ms : kStragglers};
    }
  }
  return std::nullopt;
}

/// The ranks whose departure means that this wait will never end.
std::vector<int> lost_to(const Snapshot& snapshot, const Witness& witness) {
  const Pending& wait = *witness.wait;
  const auto gone = [&](int rank) {
    const Status& status = snapshot.statuses[rank];
    return (status.gone() || status.stream(wait.id.stream).closed) &&
           !is_under_way(snapshot, rank, witness);
  };
  std::vector<int> lost;
  if (is_collective(wait)) {
    // No rank finishes a collective before all have issued it.
    const bool unfinished = std::ranges::any_of(awaited(snapshot, witness), [&](int rank) {
      return snapshot.statuses[rank].presence == Presence::running;
    });
    std::ranges::copy_if(wait.ranks, std::back_inserter(lost), [&](int rank) {
      const Status& status = snapshot.statuses[rank];
      // Whoever leaves in good order says exactly how far it got. The dead do not.
      return gone(rank) && status.stream(wait.id.stream).finished < wait.id.number &&
             (status.presence <= Presence::left || unfinished || contains(wait.missing, rank));
    });
  } else if (const std::vector<int> ranks = partners(witness); std::ranges::all_of(ranks, gone)) {
    lost = ranks;
  }
  return lost.empty() && wait.broken ? wait.missing : lost;
}

std::optional<Finding> find_loss(const Snapshot& snapshot, const std::vector<Witness>& waits) {
  std::optional<Finding> best;
  for (const Witness& witness : waits) {
    if (snapshot.members[witness.rank].host != snapshot.host) {
      continue;  // every host looks after its own waits
    }
    const std::vector<int> lost = lost_to(snapshot, witness);
    const bool near = std::ranges::any_of(
        lost, [&](int rank) { return snapshot.members[rank].host == snapshot.host; });
    if (!lost.empty() && (near || !best)) {
      best.emplace();
      best->failure = {Fault::peer_lost, report_loss(snapshot, witness, lost)};
      best->witnesses = {witness};
      best->patience = near ? 0ms : kInFlight;
      if (near) {
        break;
      }
    }
  }
  return best;
}

// A rank is free if it is not `kHeld`, or if one of its waits can be ended by free ranks.
template <bool Status::* kHeld>
std::optional<Finding> find_deadlock(const Snapshot& snapshot, const std::vector<Witness>& waits) {
  std::vector<bool> stuck(snapshot.statuses.size());
  std::vector<std::vector<int>> needs;
  for (const Witness& witness : waits) {
    stuck[witness.rank] = snapshot.statuses[witness.rank].*kHeld;
    needs.push_back(awaited(snapshot, witness));
  }
  const auto is_free = [&](int rank) { return !stuck[rank] && !snapshot.statuses[rank].gone(); };
  const auto is_stuck = [&](int rank) { return static_cast<bool>(stuck[rank]); };
  for (bool changed = true; std::exchange(changed, false);) {
    for (size_t i = 0; i < waits.size(); ++i) {
      const bool can_end =
          std::ranges::none_of(needs[i], is_stuck) ||
          (!is_collective(*waits[i].wait) && std::ranges::any_of(needs[i], is_free));
      if (can_end && stuck[waits[i].rank]) {
        stuck[waits[i].rank] = false;
        changed = true;
      }
    }
  }
  std::vector<Witness> witnesses;
  std::ranges::copy_if(waits, std::back_inserter(witnesses),
                       [&](const Witness& witness) { return is_stuck(witness.rank); });
  if (witnesses.empty()) {
    return std::nullopt;
  }
  Failure failure{Fault::deadlock, report_deadlock(snapshot, witnesses)};
  return Finding{std::move(failure), std::move(witnesses), kDeadlock};
}

std::optional<Finding> find_timeout(const Snapshot& snapshot, const std::vector<Witness>& waits) {
  for (const Witness& witness : waits) {
    if (witness.wait->overdue) {
      const bool complete = std::ranges::none_of(witness.wait->ranks, [&](int rank) {
        return snapshot.statuses[rank].presence == Presence::unknown;
      });
      return Finding{
          {Fault::timeout, report_timeout(snapshot, witness)}, {}, complete ? 0ms : kStragglers};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Finding> diagnose(const Snapshot& snapshot) {
  const std::vector<Witness> waits = all_waits(snapshot);
  // A thread that waits for another thread often waits for a call whose partner on another rank has
  // yet to make its first. So a rank that is only still makes a cycle only with others that are.
  for (const auto find : {find_mismatch, find_loss, find_timeout, find_deadlock<&Status::blocked>,
                          find_deadlock<&Status::still>}) {
    if (std::optional<Finding> finding = find(snapshot, waits)) {
      return finding;
    }
  }
  return std::nullopt;
}

}  // namespace lockstep::watch
