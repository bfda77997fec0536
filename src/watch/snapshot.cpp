#include "watch/snapshot.hpp"

#include <algorithm>

namespace lockstep::watch {
namespace {

bool has_counterpart(const Status& partner, const Witness& witness) {
  const CallId& call = witness.wait->id;
  return std::ranges::any_of(partner.posted, [&](const CallId& other) {
    return other.stream == call.stream && other.tag == call.tag && other.role != call.role &&
           (other.peer == witness.rank || other.peer < 0);
  });
}

}  // namespace

std::vector<int> partners(const Witness& witness) {
  const Pending& wait = *witness.wait;
  std::vector<int> ranks = wait.id.peer < 0 ? wait.ranks : std::vector{wait.id.peer};
  if (wait.id.peer < 0) {
    std::erase(ranks, witness.rank);
  }
  return ranks;
}

bool is_under_way(const Snapshot& snapshot, int sender, const Witness& witness) {
  const Status& status = snapshot.statuses[sender];
  return witness.wait->id.role == Role::receive && status.presence <= Presence::left &&
         status.tally(witness.rank).sent > snapshot.statuses[witness.rank].tally(sender).received;
}

std::vector<int> awaited(const Snapshot& snapshot, const Witness& witness) {
  const Pending& wait = *witness.wait;
  std::vector<int> ranks = is_collective(wait) ? wait.ranks : partners(witness);
  const auto has_called = [&](int rank) {
    const Status& status = snapshot.statuses[rank];
    return is_collective(wait)
               ? status.stream(wait.id.stream).issued >= wait.id.number
               : has_counterpart(status, witness) || is_under_way(snapshot, rank, witness);
  };
  if (std::erase_if(ranks, has_called) != 0 && !is_collective(wait)) {
    ranks.clear();  // one partner is enough
  }
  return ranks;
}

}  // namespace lockstep::watch
