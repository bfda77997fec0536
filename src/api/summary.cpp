#include "api/summary.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <mutex>

#include "replica/totals.hpp"
#include "watch/launcher.hpp"
#include "watch/text.hpp"

namespace lockstep {
namespace {

using watch::concat;
using Clock = std::chrono::steady_clock;

struct Process {
  std::mutex mutex;
  pid_t speaker = 0;  // a forked child inherits this, and is not the speaker
  Clock::time_point start;
};

Process& process() {
  static auto* const instance = new Process;  // never destroyed: it is read at exit
  return *instance;
}

std::string fixed(double value, int decimals) {
  return concat(std::fixed, std::setprecision(decimals), value);
}

std::string size(uint64_t bytes) {
  auto count = static_cast<double>(bytes);
  for (const char* unit : {" B", " kB", " MB", " GB"}) {
    if (count < 999.5) {
      return concat(std::setprecision(3), count, unit);
    }
    count /= 1000;
  }
  return fixed(count, 1) + " TB";
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Stats& stats) {
  constexpr size_t kRanksShown = 3;
  constexpr size_t kNamesShown = 5;
  std::string text;
  const auto row = [&](const std::string& label, const auto&... value) {
    text += concat(text.empty() ? "" : "\n", std::left, std::setw(20), label, value...);
  };
  row("rounds", stats.rounds);
  row("gradients averaged", size(stats.bytes));
  if (stats.early_bytes != 0) {
    row("  during backward", size(stats.early_bytes));
  }
  row("time reducing", fixed(stats.reducing_seconds, 3), " s");
  row("time waiting", fixed(stats.waiting_seconds, 3), " s");
  std::vector<std::pair<int, double>> slowest(stats.waiting_for.begin(), stats.waiting_for.end());
  std::ranges::sort(slowest, std::greater(), &std::pair<int, double>::second);
  slowest.resize(std::min(slowest.size(), kRanksShown));
  for (const auto& [rank, seconds] : slowest) {
    row(concat("  for rank ", rank), fixed(seconds, 3), " s");
  }
  const std::vector<std::string>& unused = stats.unused_parameters;
  std::string names = unused.empty() ? "none" : "";
  for (size_t index = 0; index < std::min(unused.size(), kNamesShown); ++index) {
    names += (index == 0 ? "" : ", ") + watch::printable(unused[index]);
  }
  row("unused parameters", names,
      unused.size() > kNamesShown ? concat(" and ", unused.size() - kNamesShown, " more") : "");
  row("replicas verified",
      !stats.verified_round        ? "not yet"
      : *stats.verified_round == 0 ? "at the start"
                                   : concat("after round ", *stats.verified_round),
      stats.comparing ? "" : "; they may differ on purpose, and are not being compared");
  return out << text;
}

void note_use(int rank) {
  if (!watch::launcher::note_use()) {
    return;
  }
  const std::scoped_lock lock(process().mutex);
  if (rank == 0 && std::exchange(process().speaker, getpid()) != getpid()) {
    process().start = Clock::now();
  }
}

std::string take_summary() {
  const std::scoped_lock lock(process().mutex);
  if (std::exchange(process().speaker, 0) != getpid()) {
    return {};
  }
  const double seconds = std::chrono::duration<double>(Clock::now() - process().start).count();
  const Stats totals = replica::totals();
  return concat(totals.rounds, " rounds, ", size(totals.bytes), " averaged, ",
                fixed(100 * (totals.reducing_seconds + totals.waiting_seconds) / seconds, 1),
                "% of ", fixed(seconds, 1), " s spent synchronising (",
                fixed(totals.reducing_seconds, 2), " s reducing, ",
                fixed(totals.waiting_seconds, 2), " s waiting for other ranks)");
}

}  // namespace lockstep
