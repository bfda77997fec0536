#include "watch/report.hpp"

#include <algorithm>
#include <functional>
#include <iomanip>
#include <set>

#include "watch/signature.hpp"
#include "watch/text.hpp"

namespace lockstep::watch {
namespace {

constexpr const char* kSameOrder =
    "\nEvery rank of a group has to make the same collective calls in the same order.";
constexpr const char* kUseJoin =
    " If ranks have different numbers of batches, put the training loop inside `with "
    "model.join():`, or lockstep::join() in C++.";

std::string name(const Snapshot& snapshot, std::vector<int> ranks) {
  for (int& rank : ranks) {
    rank = snapshot.members[rank].global_rank;
  }
  return name_ranks(std::move(ranks));
}

const char* plural(const std::vector<int>& ranks, const char* one, const char* many) {
  return ranks.size() == 1 ? one : many;
}

std::string doing(const Pending& wait) {
  const bool implied = wait.id.role == Role::round && wait.group == "the default group";
  return implied ? wait.call : concat(wait.call, " on ", wait.group);
}

bool in_round(const Pending& wait) { return wait.operation == kRound.text || wait.early; }

std::string at(const Pending& wait) { return wait.site.empty() ? "" : " at " + wait.site; }

/// A line for each of the ranks: its wait among `featured`, or else whatever it is doing.
std::string table(const Snapshot& snapshot, std::vector<int> ranks,
                  const std::vector<Witness>& featured) {
  std::ranges::sort(ranks);
  std::vector<Row> rows;
  for (const int rank : ranks) {
    const Pending* best = nullptr;
    for (const Witness& witness : featured) {
      if (witness.rank == rank && (best == nullptr || best->site.empty())) {
        best = witness.wait;
      }
    }
    const auto [what, site] =
        best == nullptr ? describe(snapshot.statuses[rank]) : std::pair(doing(*best), best->site);
    rows.push_back({snapshot.members[rank].global_rank, what, site});
  }
  return tabulate(rows);
}

/// Those who wait for each other, without the bystanders who merely wait for them.
std::vector<int> cycle_of(const Snapshot& snapshot, const std::vector<Witness>& stuck) {
  std::set<int> ranks;
  for (const Witness& witness : stuck) {
    ranks.insert(witness.rank);
  }
  for (size_t before = 0; before != ranks.size();) {
    before = ranks.size();
    std::set<int> needed;
    for (const Witness& witness : stuck) {
      if (ranks.contains(witness.rank)) {
        std::ranges::copy(awaited(snapshot, witness), std::inserter(needed, needed.end()));
      }
    }
    std::erase_if(ranks, [&](int rank) { return !needed.contains(rank); });
  }
  return {ranks.begin(), ranks.end()};
}

std::string deadlock_advice(const Snapshot& snapshot, const std::vector<Witness>& stuck) {
  for (const Witness& witness : stuck) {
    std::vector<int> strangers = awaited(snapshot, witness);
    std::erase_if(strangers, [&](int rank) {
      return snapshot.statuses[rank].stream(witness.wait->id.stream).id != 0;
    });
    if (!strangers.empty()) {
      return concat('\n', capitalized(name(snapshot, strangers)),
                    plural(strangers, " has", " have"), " not created ", witness.wait->group,
                    ". Every rank has to call new_group(), with the same ranks and in the same "
                    "order, whether or not it is a member.");
    }
  }
  const auto first = [&](const auto& test) -> const Witness* {
    const auto found =
        std::ranges::find_if(stuck, [&](const Witness& w) { return std::invoke(test, *w.wait); });
    return found == stuck.end() ? nullptr : &*found;
  };
  if (const Witness* joined = first(&Pending::joined)) {
    return concat('\n', capitalized(name(snapshot, {joined->rank})),
                  " has run out of batches inside join(), and from then on takes part in gradient "
                  "rounds only. Make other collective calls after join() has ended.");
  }
  const Witness* round = first(in_round);
  const Witness* other =
      first([](const Pending& wait) { return is_collective(wait) && !in_round(wait); });
  std::string advice = round != nullptr || other != nullptr ? kSameOrder : "";
  if (round != nullptr) {
    advice += concat("\nHas ", name(snapshot, {awaited(snapshot, *round).front()}),
                     " run out of batches, or skipped a backward pass?", kUseJoin);
  }
  if (other != nullptr) {
    advice +=
        concat("\nIs the ", other->wait->operation, at(*other->wait),
               " inside an `if rank == ", snapshot.members[other->rank].global_rank, "` block?");
  }
  if (first(std::not_fn(is_collective)) != nullptr) {
    advice +=
        "\nA send and a receive each wait for the other, with the same tag. Let one rank send "
        "while "
        "the other receives, or start both with isend and irecv before waiting for either.";
  }
  return advice;
}

const char* fate(const Status& status) {
  switch (status.presence) {
    case Presence::left: return "has exited or shut down";
    case Presence::dead: return "was killed or has crashed";
    case Presence::silent: return "does not answer";
    case Presence::disconnected: return "has closed its connection";
    default: return nullptr;
  }
}

}  // namespace

std::string introduce(const Member& member) {
  return concat("rank ", member.global_rank, " (process ", member.pid, " on ", member.host_name,
                ')');
}

std::pair<std::string, std::string> describe(const Status& status) {
  if (status.gone()) {
    return {fate(status), ""};
  }
  if (!status.waits.empty()) {
    const Pending& wait = status.foremost();
    return {doing(wait), wait.site};
  }
  switch (status.presence) {
    case Presence::stopped: return {"stopped by a signal or a debugger", ""};
    case Presence::running: return {"running its own code", ""};
    default: return {"has not said what it is doing", ""};
  }
}

std::string report_mismatch(const Snapshot& snapshot, const std::vector<Witness>& callers,
                            const std::vector<int>& ranks) {
  const Pending& first = *callers.front().wait;
  std::string advice = "\nThe dtype, the sizes, the root and the reduce op have to be equal too.";
  std::string note;
  for (const Witness& caller : callers) {
    note = caller.wait->note.empty() ? note : caller.wait->note;
    if (caller.wait->operation != first.operation || callers.size() == 1) {
      advice = "\nDoes one of these calls sit in a branch that only some ranks take?";
    }
  }
  if (std::ranges::all_of(callers, [](const Witness& caller) { return in_round(*caller.wait); })) {
    advice = "\nEach backward pass has to reach the same wrapped models on every rank.";
  }
  return concat(name(snapshot, ranks), " made calls that do not match.",
                table(snapshot, ranks, callers), note.empty() ? kSameOrder + advice : '\n' + note);
}

std::string report_loss(const Snapshot& snapshot, const Witness& witness,
                        const std::vector<int>& lost) {
  const Pending& wait = *witness.wait;
  // A rank that merely left may have done so because another died.
  const int culprit = *std::ranges::max_element(
      lost, {}, [&](int rank) { return snapshot.statuses[rank].presence == Presence::dead; });
  const Status& status = snapshot.statuses[culprit];
  const bool closed = status.stream(wait.id.stream).closed;
  const bool orderly = status.presence == Presence::left || closed;
  std::string advice =
      "\nLook at that rank's own output, and in `dmesg` for the out-of-memory killer.";
  if (orderly) {
    advice = in_round(wait)
                 ? concat(
                       "\nUnless it raised an error of its own, it has run out of batches or "
                       "skipped a backward pass.",
                       kUseJoin)
                 : "\nUnless it raised an error of its own, it has made fewer calls than the rest.";
  } else if (status.presence == Presence::silent) {
    advice =
        "\nIts host is down or cut off, or the process is stopped or dead. To pause a rank in a "
        "debugger, raise LOCKSTEP_SILENCE_SECONDS.";
  }
  const std::string what = status.gone() ? fate(status)
                           : closed      ? "has destroyed " + wait.group
                                         : "has closed its connection";
  std::vector<int> others = wait.ranks;
  std::erase(others, culprit);
  return concat(introduce(snapshot.members[culprit]), ' ', what, ", and other ranks need it.",
                table(snapshot, others, {witness}), advice);
}

std::string report_deadlock(const Snapshot& snapshot, const std::vector<Witness>& stuck) {
  const std::vector<int> cycle = cycle_of(snapshot, stuck);
  std::set<int> ranks;
  for (const Witness& witness : stuck) {
    ranks.insert(witness.rank);
  }
  return concat(name(snapshot, cycle),
                plural(cycle, " is waiting for itself.", " are waiting for each other."),
                table(snapshot, {ranks.begin(), ranks.end()}, {}),
                deadlock_advice(snapshot, stuck));
}

std::string report_timeout(const Snapshot& snapshot, const Witness& witness) {
  const std::vector<int> late = awaited(snapshot, witness);
  return concat(name(snapshot, {witness.rank}), " reached its timeout after ", std::fixed,
                std::setprecision(1), witness.wait->seconds, " s",
                late.empty() ? "" : " of waiting for " + name(snapshot, late), '.',
                table(snapshot, witness.wait->ranks, {witness}),
                "\nIf a wait of this length is expected, give the group a longer `timeout`.");
}

std::string report_slow(const Snapshot& snapshot, const Witness& witness) {
  std::vector<int> late = awaited(snapshot, witness);
  late = late.empty() ? witness.wait->missing : late;
  std::string line = concat("lockstep: ", name(snapshot, {witness.rank}), " has waited ",
                            static_cast<int>(witness.wait->seconds), " s",
                            late.empty() ? "" : " for " + name(snapshot, late), " in ",
                            doing(*witness.wait), at(*witness.wait));
  for (const int rank : late) {
    if (snapshot.statuses[rank].presence == Presence::stopped) {
      line += concat("; ", introduce(snapshot.members[rank]), " is stopped");
    }
  }
  return line;
}

}  // namespace lockstep::watch
