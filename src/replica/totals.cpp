#include "replica/totals.hpp"

#include <mutex>

namespace lockstep::replica {
namespace {

struct Totals {
  std::mutex mutex;
  Stats sum;
};

Totals& own_totals() {
  static auto* const instance = new Totals;  // never destroyed: it is read at exit
  return *instance;
}

}  // namespace

void count_round(Stats& stats, const Stats& round) {
  const std::scoped_lock lock(own_totals().mutex);
  for (Stats* sum : {&stats, &own_totals().sum}) {
    ++sum->rounds;
    sum->bytes += round.bytes;
    sum->reducing_seconds += round.reducing_seconds;
    sum->waiting_seconds += round.waiting_seconds;
  }
}

Stats totals() {
  const std::scoped_lock lock(own_totals().mutex);
  return own_totals().sum;
}

}  // namespace lockstep::replica
