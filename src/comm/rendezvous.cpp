#include "comm/rendezvous.hpp"

#include <unistd.h>

#include <array>
#include <fstream>
#include <iostream>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shm/handover.hpp"
#include "shm/time.hpp"
#include "watch/archive.hpp"
#include "watch/board.hpp"
#include "watch/language.hpp"
#include "watch/settings.hpp"
#include "watch/text.hpp"

namespace lockstep::comm {
namespace {

using namespace std::chrono_literals;
using watch::concat;
using watch::decode;
using watch::encode;

/// Rank 0 puts a fresh prefix here, which ends with its world size.
constexpr const char* kCallKey = "lockstep/call";
/// Under that prefix, from a rank that has another size.
constexpr const char* kObjection = "objection";
constexpr auto kLateComers = 5s;

struct Card {
  std::string address;  // of the rank's Giver
  std::string host_key;
  std::string host_name;
  int pid = 0;

  static auto fields(auto& s) { return std::tie(s.address, s.host_key, s.host_name, s.pid); }
};

/// What every rank said in one stage, each entry led by that rank's nonce.
struct Roster {
  std::string error;
  watch::Fault fault = watch::Fault::peer_lost;
  std::vector<std::string> entries;

  static auto fields(auto& s) { return std::tie(s.error, s.fault, s.entries); }
};

std::string against(size_t size) {
  return concat(", but rank 0 has ", size, ".\nStart all ranks with the same world size.");
}

Card own_card(const shm::Giver& giver) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  const std::string host_id = watch::setting("LOCKSTEP_HOST_ID");
  return {giver.address(), boot + host_id, host_id.empty() ? name.data() : host_id, getpid()};
}

}  // namespace

template <typename Ready>
bool Rendezvous::until(Ready ready) const {
  for (auto pause = 50us; !ready();
       pause = std::min<std::chrono::microseconds>(pause * 5 / 4, 20ms)) {
    if (std::chrono::duration<double>(shm::Clock::now() - start_) > timeout_) {
      return false;
    }
    watch::language().check_interrupt();
    std::this_thread::sleep_for(pause);
  }
  return true;
}

std::string Rendezvous::key(const std::string& stage, int rank) const {
  return concat(prefix_, stage, '/', rank);
}

std::string Rendezvous::absentees(const std::string& stage) const {
  std::vector<int> absent;
  for (int rank = 0; std::cmp_less(rank, global_ranks_.size()); ++rank) {
    if (prefix_.empty() ? rank == 0 : !store_.check({key(stage, rank)})) {
      absent.push_back(global_ranks_[rank]);
    }
  }
  if (absent.empty()) {  // these are an earlier job's keys
    absent.push_back(global_ranks_[0]);
  }
  return watch::name_ranks(absent);
}

// Rank 0 speaks for all, once it is there.
void Rendezvous::mention_delay(const std::string& stage) {
  const std::chrono::duration<double> waited = shm::Clock::now() - start_;
  if (waited >= slow_limit_ && (rank_ == 0 || prefix_.empty()) &&
      !std::exchange(mentioned_, true)) {
    const std::string site = watch::language().call_site();
    std::cerr << concat("lockstep: rank ", global_ranks_[rank_], " has waited ",
                        static_cast<int>(waited.count()), " s for ", absentees(stage), " to join",
                        site.empty() ? "" : " at ", site, '\n');
  }
}

std::string Rendezvous::report_absence(const std::string& stage) const {
  return concat(absentees(stage), " did not join within ",
                std::chrono::duration<double>(timeout_).count(),
                " s.\nCheck that every rank was started, with the same address and world size, and "
                "look at its output for an earlier error.");
}

std::vector<std::string> Rendezvous::collect(const std::string& stage, const std::string& own) {
  store_.set(key(stage, 0), own);
  std::vector<std::string> keys(global_ranks_.size());
  for (int rank = 0; std::cmp_less(rank, keys.size()); ++rank) {
    keys[rank] = key(stage, rank);
  }
  const std::string objection = prefix_ + kObjection;
  const bool came = until([&] {
    mention_delay(stage);
    return store_.check(keys) || store_.check({objection});
  });
  const bool objected = store_.check({objection});
  Roster roster;
  if (came && !objected) {
    for (const std::vector<uint8_t>& entry : store_.multiGet(keys)) {
      roster.entries.emplace_back(entry.begin(), entry.end());
    }
    store_.set(prefix_ + stage, encode(roster));
    return roster.entries;
  }
  roster.fault = objected ? watch::Fault::mismatch : watch::Fault::peer_lost;
  roster.error =
      objected ? store_.get_to_str(objection) + against(keys.size()) : report_absence(stage);
  // An objection may come before some ranks have, and they too should hear of it.
  const auto end = shm::Clock::now() + (objected ? kLateComers : 0s);
  do {
    roster.entries.clear();
    for (const std::string& present : keys) {
      roster.entries.push_back(store_.check({present}) ? store_.get_to_str(present) : "");
    }
    store_.set(prefix_ + stage, encode(roster));
    std::this_thread::sleep_for(200ms);  // lets the others read that while the store still lives
  } while (std::ranges::any_of(roster.entries, &std::string::empty) && shm::Clock::now() < end);
  watch::raise({roster.fault, roster.error});
}

// Rank 0 collects under its fresh prefix, so all that it reads is new. The others answer whichever
// call they find, and know the right roster by their own nonce in it.
std::vector<std::string> Rendezvous::gather(const std::string& stage, const std::string& own) {
  const std::string entry = nonce_ + own;
  Roster roster;
  std::string answered;
  const bool may_be_stale = prefix_.empty();
  const auto listed = [&] {
    if (may_be_stale && store_.check({kCallKey})) {
      prefix_ = store_.get_to_str(kCallKey);
    }
    mention_delay(stage);
    if (std::exchange(answered, prefix_) != prefix_) {
      store_.set(key(stage, rank_), entry);
      if (!prefix_.ends_with(concat('/', global_ranks_.size(), '/'))) {
        store_.set(prefix_ + kObjection, concat("rank ", global_ranks_[rank_],
                                                " has a world size of ", global_ranks_.size()));
      }
    }
    if (prefix_.empty() || !store_.check({prefix_ + stage})) {
      return false;
    }
    roster = decode<Roster>(store_.get_to_str(prefix_ + stage));
    return !may_be_stale ||
           (std::cmp_less(rank_, roster.entries.size()) && roster.entries[rank_] == entry);
  };
  if (rank_ == 0) {
    roster.entries = collect(stage, entry);
  } else if (!until(listed)) {
    watch::raise({watch::Fault::peer_lost, report_absence(stage)});
  }
  if (!roster.error.empty()) {
    watch::raise({roster.fault, roster.error});
  }
  if (roster.entries.size() != global_ranks_.size()) {
    watch::raise({watch::Fault::mismatch,
                  store_.get_to_str(prefix_ + kObjection) + against(roster.entries.size())});
  }
  for (std::string& said : roster.entries) {
    said.erase(0, nonce_.size());
  }
  return roster.entries;
}

Rendezvous::Rendezvous(c10d::Store& store, int rank, std::vector<int> global_ranks,
                       std::chrono::milliseconds timeout)
    : store_(store),
      rank_(rank),
      global_ranks_(std::move(global_ranks)),
      timeout_(timeout),
      slow_limit_(watch::slow_limit()),
      nonce_(encode(shm::random_id())) {
  if (rank == 0) {
    prefix_ = concat("lockstep/", shm::random_id(), '/', global_ranks_.size(), '/');
    store.set(kCallKey, prefix_);
  }
  std::optional<shm::Giver> giver(std::in_place);
  std::vector<Card> cards;
  for (const std::string& card : gather("card", encode(own_card(*giver)))) {
    cards.push_back(decode<Card>(card));
  }

  // A host is the ranks that can reach the same first rank's socket.
  std::optional<shm::Taker> taker;
  int first = 0;
  for (; first < rank; ++first) {
    if (cards[first].host_key == cards[rank].host_key) {
      taker = shm::Taker::connect(cards[first].address);
    }
    if (taker) {
      break;
    }
  }
  std::vector<int> counts;
  for (const std::string& choice : gather("host", encode(first))) {
    const size_t index = members_.size();
    const auto its_first = static_cast<size_t>(decode<int>(choice));
    if (its_first == index) {
      counts.push_back(0);
    }
    const int host =
        its_first == index ? static_cast<int>(counts.size()) - 1 : members_[its_first].host;
    members_.push_back({global_ranks_[index], host, cards[index].pid, cards[index].host_name});
    if (++counts[host] > kMaxRanksPerHost) {
      throw std::invalid_argument(concat("Lockstep takes at most ", kMaxRanksPerHost,
                                         " ranks on a host, and ", cards[index].host_name,
                                         " has more"));
    }
  }

  std::string error;
  try {
    if (taker) {
      std::optional<shm::Descriptor> file;
      if (until([&] { return (file = taker->take(shm::kTick)).has_value(); }) && file) {
        arena_ = shm::make_process_local<shm::Arena>(shm::Segment(std::move(*file)));
      }
    } else {
      std::vector<watch::Member> local = members_;
      std::erase_if(local, [&](const watch::Member& m) { return m.host != members_[rank].host; });
      arena_ = watch::Board::create_arena(local);
      for (size_t given = 1; given < local.size(); ++given) {
        until([&] { return giver->give(arena_->segment().file(), shm::kTick); });
      }
    }
    error = arena_ ? "" : "its host's shared memory did not arrive";
  } catch (const std::runtime_error& failure) {
    error = failure.what();
  }
  giver.reset();
  const std::vector<std::string> errors = gather("memory", error);
  if (const auto failed = std::ranges::find_if_not(errors, &std::string::empty);
      failed != errors.end()) {
    watch::raise({watch::Fault::closed, concat("rank ", global_ranks_[failed - errors.begin()],
                                               " cannot start: ", *failed)});
  }
}

void Rendezvous::finish() {
  gather("ready", "");
  const std::string count = prefix_ + "done";
  store_.add(count, 1);
  if (rank_ == 0) {
    until([&] { return store_.add(count, 0) == std::ssize(global_ranks_); });
  }
}

}  // namespace lockstep::comm
