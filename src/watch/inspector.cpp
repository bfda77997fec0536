#include "watch/inspector.hpp"

#include <iostream>
#include <utility>

#include "watch/hash.hpp"
#include "watch/report.hpp"
#include "watch/settings.hpp"

namespace lockstep::watch {
namespace {

using namespace std::chrono_literals;

/// A longer gap between inspections means that the lease lapsed or this process was paused.
constexpr auto kGap = 500ms;
constexpr auto kFresh = 1500ms;

}  // namespace

Inspector::Inspector(const std::vector<Member>& members, int rank, const Board& board,
                     Courier* courier)
    : members_(members),
      host_(members[rank].host),
      board_(board),
      courier_(courier),
      silence_limit_(silence_limit()),
      slow_limit_(slow_limit()),
      hosts_(std::ranges::max(members, {}, &Member::host).host + 1),
      heard_(members.size()) {
  for (int member = 0; std::cmp_less(member, members.size()); ++member) {
    hosts_[members[member].host].ranks.push_back(member);
  }
}

std::vector<Status> Inspector::local_statuses() const {
  std::vector<Status> statuses(hosts_[host_].ranks.size());
  for (int seat = 0; std::cmp_less(seat, statuses.size()); ++seat) {
    statuses[seat] = board_.read(seat);
  }
  return statuses;
}

void Inspector::hear(int from, Message message) {
  const std::scoped_lock lock(mutex_);
  if (message.kind == Message::Kind::goodbye) {
    heard_[from] = std::move(message.statuses.at(0));
    return;
  }
  Host& host = hosts_[members_[from].host];
  host.answered = Clock::now();
  host.silence = {};
  for (size_t seat = 0; seat < host.ranks.size(); ++seat) {
    if (Status& known = heard_[host.ranks[seat]]; !known.gone()) {
      known = std::move(message.statuses.at(seat));
    }
  }
}

Snapshot Inspector::snapshot(Clock::time_point now) {
  Snapshot snapshot{members_, std::vector<Status>(members_.size()), host_};
  std::vector<Status> local = local_statuses();
  const std::scoped_lock lock(mutex_);
  for (size_t seat = 0, rank = 0; rank < members_.size(); ++rank) {
    const Host& host = hosts_[members_[rank].host];
    Status& status = snapshot.statuses[rank];
    if (members_[rank].host == host_) {
      status = std::move(local[seat++]);
    } else if (!heard_[rank].gone() &&
               courier_->link(static_cast<int>(rank)) == Courier::Link::broken) {
      status.presence = Presence::disconnected;
    } else if (!heard_[rank].gone() && host.silence > silence_limit_) {
      status.presence = Presence::silent;
    } else if (heard_[rank].gone() || now - host.answered < kFresh) {
      status = heard_[rank];
    }
  }
  return snapshot;
}

// Most waits between hosts are short and healthy, so questions start late and then thin out.
void Inspector::ask(const Snapshot& snapshot, Clock::time_point now, Clock::duration elapsed) {
  double longest = 0;
  bool urgent = false;
  for (const int rank : hosts_[host_].ranks) {
    for (const Pending& wait : snapshot.statuses[rank].waits) {
      longest = std::max(longest, wait.seconds);
      urgent |= wait.mismatched || wait.broken || wait.overdue;
    }
  }
  if (longest < 0.2 && !urgent) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  for (Host& host : hosts_) {
    if (&host == &hosts_[host_]) {
      continue;
    }
    host.silence += elapsed;
    if (now - host.asked < (longest < 3 || urgent || suspicion_.key != 0 ? 100ms : 300ms)) {
      continue;
    }
    for (size_t tried = 0; tried < host.ranks.size(); ++tried) {
      const int rank = host.ranks[host.next++ % host.ranks.size()];
      if (courier_->link(rank) == Courier::Link::idle) {
        courier_->send(rank, {.kind = Message::Kind::question});
        host.asked = now;
        break;
      }
    }
  }
}

bool Inspector::confirmed(const Finding& finding, Clock::time_point now) {
  Hash key(finding.failure.fault);
  std::vector<uint64_t> ticks;
  for (const Witness& witness : finding.witnesses) {
    key.add(witness.rank, witness.wait->serial);
    ticks.push_back(witness.wait->ticks);
  }
  if (key.value() != suspicion_.key) {
    suspicion_ = {key.value(), now, ticks};
  }
  // One tick may report a look that began before the suspicion; the second cannot.
  return now - suspicion_.since >= finding.patience &&
         std::ranges::equal(ticks, suspicion_.ticks,
                            [](uint64_t current, uint64_t first) { return current >= first + 2; });
}

void Inspector::mention_slow_waits(const Snapshot& snapshot) {
  for (const int rank : hosts_[host_].ranks) {
    const Status& status = snapshot.statuses[rank];
    if (status.waits.empty()) {
      continue;
    }
    const Pending& wait = status.foremost();
    if (wait.seconds >= slow_limit_.count() &&
        (status.blocked || status.still || !wait.in_helper)) {
      const std::pair call(wait.id.stream, wait.id.number == 0 ? wait.serial : wait.id.number);
      if (std::exchange(mentioned_, call) != call) {
        std::cerr << report_slow(snapshot, {rank, &wait}) + '\n';
      }
      return;
    }
  }
}

std::optional<Failure> Inspector::inspect() {
  const Clock::time_point now = Clock::now();
  Clock::duration elapsed = now - std::exchange(last_inspection_, now);
  if (elapsed > kGap) {
    elapsed = {};
    suspicion_ = {};
  }
  const Snapshot current = snapshot(now);
  ask(current, now, elapsed);
  mention_slow_waits(current);
  std::optional<Finding> finding = diagnose(current);
  if (!finding) {
    suspicion_ = {};
    return std::nullopt;
  }
  return confirmed(*finding, now) ? std::optional(std::move(finding->failure)) : std::nullopt;
}

}  // namespace lockstep::watch
