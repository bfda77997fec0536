#include "replica/fingerprint.hpp"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>

#include <bit>
#include <charconv>

#include "replica/batches.hpp"
#include "watch/settings.hpp"

namespace lockstep::replica {
namespace {

using comm::Flat;
using watch::concat;
using watch::Hash;

constexpr size_t kWindows = 80;
constexpr size_t kSmallestWindow = 4096;
/// After this many rounds without an optimizer's step, the parameters are taken to be updated by
/// hand, and the hash is taken at the close.
constexpr uint64_t kRoundsWithoutStep = 16;

std::string_view memory_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

/// Of the values, whatever their layout.
uint64_t hash_values(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return 0;
  }
  if (tensor.is_sparse()) {
    return Hash(hash_values(tensor._indices()), hash_values(tensor._values())).value();
  }
  return Hash(memory_of(Flat(tensor, Flat::Use::read).tensor())).value();
}

template <typename Select>
bool equal_on_all_ranks(Meeting& meeting, const Parameters& parameters, Select select) {
  Hash hash;
  for (size_t index = 0; index < parameters.size(); ++index) {
    hash.add(hash_values(select(index)));
  }
  return unanimous(meeting.gather(hash.value()), std::identity());
}

/// Of the bytes as 64-bit words. It is there when the current stream has come this far.
at::Tensor sum_on_the_host(std::vector<at::Tensor> spans) {
  int64_t bytes = 0;
  for (const at::Tensor& span : spans) {
    bytes += span.numel();
  }
  spans.push_back(at::zeros({-bytes & 7}, spans[0].options()));
  const at::Tensor sum = at::cat(spans).view(at::kLong).sum();
  return at::empty({}, at::dtype(at::kLong).pinned_memory(!sum.is_cpu())).copy_(sum, true);
}

/// With all the digits that tell them apart.
std::string show_rates(const std::vector<double>& rates) {
  std::string text;
  for (const double rate : rates) {
    std::array<char, 32> digits{};
    std::to_chars(digits.begin(), digits.end(), rate, std::chars_format::general);
    text += concat(text.empty() ? "" : ", ", digits.data());
  }
  return rates.size() == 1 ? text : concat('[', text, ']');
}

struct History {
  Fingerprint::Cause cause;
  uint64_t steps;
  std::vector<double> rates;

  static auto fields(auto& s) { return std::tie(s.cause, s.steps, s.rates); }
};

}  // namespace

/// Some consecutive windows: one for each round since the last comparison.
struct Fingerprint::Window {
  size_t first;
  size_t count;
  size_t total;
  std::vector<std::pair<size_t, size_t>> spans;  // by parameter: an offset and a length in bytes
};

Fingerprint::Fingerprint() : equal_after_(kWindows) {
  std::string mode = watch::setting("LOCKSTEP_DIVERGENCE");
  std::ranges::transform(mode, mode.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  TORCH_CHECK_VALUE(mode.empty() || mode == "error" || mode == "warn" || mode == "off",
                    "LOCKSTEP_DIVERGENCE has to be error, warn or off, not '", mode, "'");
  mode_ = mode == "off" ? Mode::off : mode == "warn" ? Mode::warn : Mode::error;
}

Fingerprint::Window Fingerprint::window(const Parameters& parameters, uint64_t round) const {
  size_t bytes = 0;
  for (const auto& parameter : parameters.all()) {
    bytes += parameter->tensor().nbytes();
  }
  const size_t length = std::max(kSmallestWindow, at::ceil_div<size_t>(bytes, kWindows));
  const size_t total = std::max<size_t>(1, at::ceil_div(bytes, length));
  Window window{cursor_ % total, std::clamp<size_t>(round - compared_, 1, total), total, {}};
  window.count = std::min(window.count, total - window.first);
  const size_t begin = window.first * length;
  const size_t end = begin + window.count * length;
  window.spans.reserve(parameters.size());
  size_t start = 0;
  for (const auto& parameter : parameters.all()) {
    const size_t stop = start + parameter->tensor().nbytes();
    const size_t from = std::clamp(begin, start, stop);
    window.spans.emplace_back(from - start, std::clamp(end, start, stop) - from);
    start = stop;
  }
  return window;
}

void Fingerprint::take(const Parameters& parameters, uint64_t round) {
  const Window part = window(parameters, round);
  const c10::Device device = late_ ? parameters.device() : c10::kCPU;
  Hash hash;
  std::vector<at::Tensor> spans;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto [offset, length] = part.spans[index];
    const at::Tensor& tensor = parameters[index].tensor();
    if (length == 0 || !is_plain(tensor)) {
      continue;
    }
    const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
    if (late_) {
      const at::Tensor bytes = in_memory_order(dense).view(at::kByte);
      spans.push_back(
          bytes.narrow(0, static_cast<int64_t>(offset), static_cast<int64_t>(length)).to(device));
    } else if (tensor.is_cpu()) {
      hash.add(memory_of(dense).substr(offset, length));
    }
  }
  sample_ = {round, hash.value()};
  if (!spans.empty()) {
    sample_->sum = sum_on_the_host(std::move(spans));
    sample_->summed = comm::Marker(comm::current_stream(device));
  }
}

void Fingerprint::after_step(const Parameters& parameters, uint64_t round, size_t optimizer,
                             std::vector<double> rates) {
  ++steps_;
  stepped_ = round;
  rates_[optimizer] = std::move(rates);
  if (active() && !(late_ && sample_ && sample_->round != round)) {
    take(parameters, round);
  }
}

std::vector<double> Fingerprint::rates() const {
  std::vector<double> all;
  for (const auto& [optimizer, own] : rates_) {
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

Fingerprint::Print Fingerprint::print(const Parameters& parameters, uint64_t round) {
  // Ranks that step after different rounds would otherwise never have a hash of the same one.
  if (active() && !sample_ &&
      (round - stepped_ >= kRoundsWithoutStep || round - compared_ >= 2 * kRoundsWithoutStep)) {
    take(parameters, round);
  }
  Print print{.rates = Hash(rates()).value(), .exempt = !active()};
  if (sample_) {
    const bool summed = sample_->sum.defined();
    print.on_its_way = summed && (sample_->round == round || !sample_->summed.passed());
    print.taken = !print.on_its_way;
    print.round = sample_->round;
    print.hash = summed && print.taken ? *sample_->sum.const_data_ptr<int64_t>() : sample_->hash;
  }
  return print;
}

void Fingerprint::compare(Meeting& meeting, const Parameters& parameters,
                          const std::vector<Print>& prints, bool hooked) {
  if (unequal_rates_.empty() && !unanimous(prints, &Print::rates)) {
    unequal_rates_ = rates();
    unequal_after_ = stepped_;
  }
  if (std::ranges::any_of(prints, &Print::on_its_way)) {
    return;
  }
  sample_.reset();
  if (std::ranges::any_of(prints, &Print::exempt) || !std::ranges::all_of(prints, &Print::taken) ||
      !unanimous(prints, &Print::round)) {
    return;
  }
  const uint64_t round = prints[0].round;
  const Window part = window(parameters, round);
  const auto windows = std::span(equal_after_).subspan(part.first, part.count);
  const auto in_window = [&](size_t index) {
    return part.spans[index].second == 0 ? at::Tensor() : parameters[index].tensor();
  };
  if (unanimous(prints, &Print::hash) || equal_on_all_ranks(meeting, parameters, in_window)) {
    std::ranges::fill(windows, round);
    std::fill(equal_after_.begin() + static_cast<ptrdiff_t>(part.total), equal_after_.end(), round);
    cursor_ = part.first + part.count;
    compared_ = round;
    if (!unequal_rates_.empty() && verified() >= unequal_after_) {  // they have done no harm
      unequal_rates_.clear();
    }
  } else if (hooked && !equal_on_all_ranks(meeting, parameters, [&](size_t index) {
               return parameters[index].tensor().grad();
             })) {
    exempt();
  } else {
    std::vector<Named> tensors = parameters.named();
    // The window's parameters go first: it is for them that the rounds are known.
    std::ranges::rotate(
        tensors, tensors.begin() +
                     (std::ranges::find_if(part.spans, [](auto span) { return span.second != 0; }) -
                      part.spans.begin()));
    judge(meeting, tensors, std::ranges::min(windows), round, true);
  }
}

void Fingerprint::verify(Meeting& meeting, const Parameters& parameters,
                         const std::vector<const Named*>& buffers, uint64_t round, bool routine) {
  std::vector<Named> tensors = parameters.named();
  for (const Named* buffer : buffers) {
    tensors.push_back(*buffer);
  }
  judge(meeting, tensors, verified(), round, routine);
}

void Fingerprint::judge(Meeting& meeting, const std::vector<Named>& tensors,
                        std::optional<uint64_t> equal_after, uint64_t round, bool routine) {
  std::vector<uint64_t> own(tensors.size());
  std::ranges::transform(tensors, own.begin(), hash_values, &Named::tensor);
  if (unanimous(meeting.gather(Hash(own).value()), std::identity())) {
    reset(round);
    return;
  }
  const std::vector<std::vector<uint64_t>> all = meeting.gather(own);
  std::vector<size_t> differing;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (!unanimous(all, [&](const auto& hashes) { return hashes[index]; })) {
      differing.push_back(index);
    }
  }
  const size_t first = differing.front();
  const int twin = static_cast<int>(
      std::ranges::find(all, own[first], [&](const auto& hashes) { return hashes[first]; }) -
      all.begin());
  const std::string advice = explain(meeting);
  const std::string report = meeting.report(
      concat(
          "the replicas have diverged: '", tensors[first].name, "'",
          differing.size() > 1 ? concat(" and ", differing.size() - 1, " more differ") : " differs",
          " between ranks. That happened ",
          equal_after ? concat("between rounds ", *equal_after, " and ", round + 1)
                      : concat("before round ", round + 1),
          '.'),
      concat(meeting.signature().title,
             twin == meeting.rank()
                 ? ", with its own values"
                 : concat(", with the values of rank ", meeting.circle().global_rank(twin))),
      advice);
  if (!routine || mode_ == Mode::error) {
    watch::raise({watch::Fault::divergence, report});
  }
  TORCH_WARN("lockstep: ", report);
  exempt();
}

std::string Fingerprint::explain(Meeting& meeting) const {
  const std::vector<History> all =
      meeting.gather(History{cause_, steps_, unequal_rates_.empty() ? rates() : unequal_rates_});
  const auto contrast = [&](auto field, const auto& show) {
    const auto other =
        std::ranges::find_if(all, [&](const History& h) { return h.*field != all[0].*field; });
    return concat(show(all[0].*field), " on rank ", meeting.circle().global_rank(0), ", but ",
                  show((*other).*field), " on rank ",
                  meeting.circle().global_rank(static_cast<int>(other - all.begin())));
  };
  const auto any = [&](Cause cause) {
    return std::ranges::find(all, cause, &History::cause) != all.end();
  };
  if (any(Cause::unaveraged_step)) {
    return concat("The optimizer has stepped on gradients that were never averaged. ",
                  kAverageFirst);
  }
  if (any(Cause::no_round)) {
    return "The optimizer keeps stepping without a backward pass. Gradients that come from "
           "autograd's grad(), or are set by hand, are not averaged: all-reduce them yourself. If "
           "the "
           "replicas are meant to differ for a while, step inside no_sync().";
  }
  if (any(Cause::step_in_backward)) {
    return "A hook consumes gradients inside backward, where they are still this rank's own. "
           "Update the parameters after backward() has returned.";
  }
  if (!unanimous(all, &History::steps)) {
    return concat("The number of optimizer steps differs: ",
                  contrast(&History::steps, [](uint64_t n) { return n; }),
                  ". Every rank has to step, or skip a step, with all the others.");
  }
  // Ranks that each step a share of the model have different optimizers.
  if (!unanimous(all, &History::rates) &&
      unanimous(all, [](const History& history) { return history.rates.size(); })) {
    return concat("The learning rate differs: ", contrast(&History::rates, show_rates), ". ",
                  kStepTheScheduler);
  }
  return "Look for something that only some ranks do to the parameters, their gradients or the "
         "optimizer: loading a checkpoint, random noise, or a scale that depends on the rank's own "
         "data.\nIf the "
         "replicas are meant to differ, set LOCKSTEP_DIVERGENCE=off.";
}

void Fingerprint::reset(uint64_t round) {
  std::ranges::fill(equal_after_, round);
  exempt_ = false;
  cause_ = Cause::unknown;
  sample_.reset();
  compared_ = round;
  steps_ = 0;
  unequal_rates_.clear();
}

std::optional<uint64_t> Fingerprint::verified() const { return std::ranges::min(equal_after_); }

}  // namespace lockstep::replica
