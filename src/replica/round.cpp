// A round: from the first gradient of a backward pass to the averaged gradients.

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include "replica/batches.hpp"
#include "replica/replica.hpp"
#include "replica/totals.hpp"
#include "watch/trace.hpp"

namespace lockstep::replica {
namespace {

using shm::Clock;
using Seconds = std::chrono::duration<double>;

}  // namespace

/// What each rank says when a round closes. In a steady run that is all but the gradients.
struct Replica::Opening {
  uint64_t structure;
  uint64_t buffers;
  uint64_t claims;
  Fingerprint::Print print;
  double
      busy_seconds;  // since the ranks last met, which tells who came last without a common clock
  uint32_t buckets_sent;
  bool joined;
  bool hooked;
  bool sync_buffers;
  bool divide_by_all;
};

void Replica::on_gradient(Parameter& parameter) {
  const std::scoped_lock lock(mutex_);
  const int pass = current_pass();
  if (retired()) {
    return;
  }
  if (pass != enlisted_pass_) {
    if (options_.sees_forward && pass != wrapped_pass_ && forwards_ == 0 &&
        (pass == declined_pass_ || !model_->training())) {
      declined_pass_ = pass;
      return;
    }
    on_output(true);
  }
  if (early_ && !hook_ && !group_->closed()) {
    early_->on_gradient(parameter);
  }
}

void Replica::on_output(bool plain) {
  const std::scoped_lock lock(mutex_);
  wrapped_pass_ = current_pass();
  if (retired()) {  // its successor takes the round
    for (const std::shared_ptr<Replica>& other : all()) {
      if (syncing_ && other->model_->identity() == model_->identity()) {
        other->on_output(plain);
      }
    }
  } else if (plain && syncing_ && std::exchange(enlisted_pass_, wrapped_pass_) != wrapped_pass_) {
    enlist(shared_from_this());
    Reservation::serve_current_pass();
    if (early_ && !hook_ && !group_->closed()) {
      early_->begin();
    }
  }
}

void Replica::shadow_round() {
  round(true);
  after_all_rounds();
}

void Replica::after_all_rounds() {
  for (const auto& parameter : parameters_.all()) {
    if (Tap& tap = *parameter->tap; !tap.held_back()) {
      tap.touched.store(false, std::memory_order_relaxed);
      tap.adopted.store(false, std::memory_order_relaxed);
    }
  }
  model_->after_round();
}

std::vector<Claim> Replica::own_claims(bool joined) {
  std::vector<Claim> claims;
  claims.reserve(parameters_.size());
  for (const auto& parameter : parameters_.all()) {
    if (joined) {
      parameter->tensor().mutable_grad().reset();
    }
    Claim& claim = claims.emplace_back(Claim::of(*parameter));
    if (early_) {
      early_->annotate(*parameter, claim);
    }
    if (parameter->tap->adopted && !parameter->tensor().grad().defined()) {
      fingerprint_.suspect(Fingerprint::Cause::step_in_backward);
    }
  }
  return claims;
}

void Replica::round(bool joined) {
  RECORD_USER_SCOPE("lockstep:round");
  const watch::CallSite site(joined ? watch::CallSite::current() : options_.site);
  const std::scoped_lock lock(mutex_);
  const at::NoGradGuard no_grad;
  const Clock::time_point start = Clock::now();
  const uint64_t previous = stats_.rounds;
  Meeting meeting = meet(watch::kRound, "gradient round " + std::to_string(previous + 1) + " of");
  if (joined) {
    meeting.note_joined();
  }
  rescan();
  const c10::Device device = parameters_.device();
  fingerprint_.set_late(!device.is_cpu() || group_->engine_for(device) != nullptr);
  const uint64_t structure = parameters_.structure();
  if (early_) {
    early_->take_back_void();
  }
  std::vector<Claim> claims = own_claims(joined);
  const Opening own{.structure = structure,
                    .buffers = buffers_.structure(),
                    .claims = hash_claims(claims),
                    .print = fingerprint_.print(parameters_, previous),
                    .busy_seconds = joined ? 0 : Seconds(Clock::now() - last_met_).count(),
                    .buckets_sent = static_cast<uint32_t>(early_ ? early_->sent() : 0),
                    .joined = joined,
                    .hooked = hook_ != nullptr,
                    .sync_buffers = options_.sync_buffers,
                    .divide_by_all = divide_by_all_};
  const Clock::time_point arrived = Clock::now();
  const std::vector<Opening> openings = meeting.gather(own);
  last_met_ = Clock::now();

  if (!unanimous(openings, &Opening::structure)) {
    refuse_different_models(meeting, parameters_);
  }
  if (!unanimous(openings, &Opening::hooked)) {
    watch::raise(
        {watch::Fault::mismatch,
         meeting.report("only some ranks have a communication hook.",
                        meeting.signature().title + (hook_ ? ", with a hook" : ", without"),
                        "Call register_comm_hook() on every rank.")});
  }
  if (!unanimous(openings, &Opening::claims)) {
    merge_claims(meeting, claims);
  }
  check_claims(meeting, parameters_, claims);

  const auto root =
      static_cast<int>(std::ranges::min_element(openings, {}, &Opening::joined) - openings.begin());
  std::vector<at::Tensor> fresh;
  for (size_t index = 0; index < claims.size(); ++index) {
    if (claims[index].has(Claim::fresh)) {
      fresh.push_back(parameters_[index].tensor());
    }
  }
  follow(meeting, fresh, root);
  parameters_.agree();

  reduce(meeting, claims, openings,
         std::exchange(structure_, structure) != structure || !fresh.empty());
  if (std::ranges::all_of(openings, &Opening::sync_buffers)) {
    buffers_.follow(meeting, unanimous(openings, &Opening::buffers), root);
  }
  account(meeting, claims, openings, start, Seconds(last_met_ - arrived).count());

  some_have_joined_ = std::ranges::any_of(openings, &Opening::joined);
  if (!some_have_joined_) {
    std::vector<Fingerprint::Print> prints(openings.size());
    std::ranges::transform(openings, prints.begin(), &Opening::print);
    fingerprint_.compare(meeting, parameters_, prints, hook_ != nullptr);
    note_verified();
  }
}

void Replica::reduce(Meeting& meeting, const std::vector<Claim>& claims,
                     const std::vector<Opening>& openings, bool changed) {
  std::vector<size_t> indices;
  for (size_t index = 0; index < claims.size(); ++index) {
    if (claims[index].wanted()) {
      indices.push_back(index);
    }
  }
  const int divisor = std::ranges::all_of(openings, &Opening::divide_by_all)
                          ? meeting.size()
                          : static_cast<int>(std::ranges::count(openings, false, &Opening::joined));
  if (hook_) {
    in_hook_ = true;
    const auto done = c10::make_scope_exit([&] { in_hook_ = false; });
    run_comm_hook(*hook_, meeting, parameters_, claims, options_.buckets_or(kUsualBucket));
    return;
  }
  if (early_) {
    const size_t sent = std::ranges::max(openings, {}, &Opening::buckets_sent).buckets_sent;
    const size_t bytes =
        early_->collect(sent, parameters_, claims, indices, 1.0 * meeting.size() / divisor);
    const std::scoped_lock lock(notes_mutex_);
    stats_.early_bytes += bytes;
  }
  average(meeting, parameters_, claims, indices, divisor);
  if (early_) {
    early_->plan(meeting, parameters_, claims, changed);
  }
}

void Replica::account(const Meeting& meeting, const std::vector<Claim>& claims,
                      const std::vector<Opening>& openings, Clock::time_point start,
                      double waiting_seconds) {
  Stats round;
  std::vector<size_t> sizes;
  std::unique_lock notes(notes_mutex_);
  unused_.clear();
  for (size_t index = 0; index < claims.size(); ++index) {
    const at::Tensor& gradient = parameters_[index].tensor().grad();
    if (claims[index].wanted() && gradient.defined()) {
      round.bytes += gradient.is_sparse() ? gradient._values().nbytes() : gradient.nbytes();
      if (gradient.is_cpu() && !gradient.is_sparse()) {
        sizes.push_back(gradient.nbytes());
      }
    } else if (claims[index].has(Claim::trainable) && !claims[index].has(Claim::touched)) {
      unused_.push_back(parameters_.all()[index]);
    }
  }
  const auto last = static_cast<int>(
      std::ranges::max_element(openings, {}, &Opening::busy_seconds) - openings.begin());
  if (last != meeting.rank()) {
    round.waiting_seconds = waiting_seconds;
    stats_.waiting_for[meeting.circle().global_rank(last)] += waiting_seconds;
  }
  round.reducing_seconds = Seconds(Clock::now() - start).count() - round.waiting_seconds;
  count_round(stats_, round);
  notes.unlock();
  reservation_.assign(std::move(sizes));
  meeting.circle().job->watch().count_round(round.waiting_seconds);
  if (watch::trace::enabled) {
    watch::trace::record(meeting.signature().title, meeting.circle().title, start);
  }
}

}  // namespace lockstep::replica
