#include "replica/buckets.hpp"

#include <ATen/ATen.h>

#include <map>

#include "replica/batches.hpp"

namespace lockstep::replica {
namespace {

/// A plan loses irregular parameters at once, but takes on new ones only this often, so that a
/// model that alternates between its parts does not plan anew in every round.
constexpr uint64_t kRoundsPerReview = 50;

size_t gradient_bytes(const Parameter& parameter, const Claim& claim) {
  return parameter.tensor().numel() * c10::elementSize(claim.dtype(parameter.tensor()));
}

}  // namespace

std::vector<std::vector<size_t>> cut_buckets(const Parameters& parameters,
                                             const std::vector<Claim>& claims,
                                             const std::vector<size_t>& indices,
                                             const std::vector<size_t>& caps) {
  std::vector<std::vector<size_t>> buckets;
  std::map<at::ScalarType, std::pair<size_t, size_t>> open;  // a bucket, and its room
  for (const size_t index : indices) {
    if (claims[index].only_sparse()) {
      buckets.push_back({index});
      continue;
    }
    const size_t bytes = gradient_bytes(parameters[index], claims[index]);
    const auto [entry, first] = open.try_emplace(claims[index].dtype(parameters[index].tensor()));
    auto& [bucket, room] = entry->second;
    if (first || bytes > room) {
      bucket = buckets.size();
      room = caps[std::min(bucket, caps.size() - 1)];
      buckets.emplace_back();
    }
    buckets[bucket].push_back(index);
    room -= std::min(room, bytes);
  }
  return buckets;
}

EarlyBuckets::Stamp EarlyBuckets::stamp(const Parameter& parameter) {
  const at::Tensor& gradient = parameter.tensor().grad();
  if (!gradient.defined() || gradient.is_inference()) {
    return {parameter.tap->gradients};
  }
  return {parameter.tap->gradients, gradient.unsafeGetTensorImpl(), gradient._version()};
}

bool EarlyBuckets::fits(const Slot& slot, const at::Tensor& gradient) const {
  return is_plain(gradient) && gradient.device() == device() &&
         gradient.scalar_type() == slot.place.scalar_type() &&
         gradient.numel() == slot.place.numel() && layout_of(gradient) == slot.layout &&
         !gradient.is_conj() && !gradient.is_neg();
}

void EarlyBuckets::become_sender(comm::DeviceEngine::SendRest send_rest) {
  send_rest_ = std::make_shared<comm::DeviceEngine::SendRest>(std::move(send_rest));
  engine_->set_sender(send_rest_);
}

bool EarlyBuckets::give_way() {
  if (!begun_ || buckets_.empty() || current_pass() < 0) {
    return false;
  }
  take_back_void();
  crowded_ = true;
  while (sent_ < buckets_.size()) {
    send_next();
  }
  return true;
}

void EarlyBuckets::begin() {
  take_back_void();
  begun_ = !crowded_;
}

// The call that makes one void waits for this rank, so it makes all later ones void too.
void EarlyBuckets::take_back_void() {
  while (sent_ > 0 && buckets_[sent_ - 1].is_void()) {
    --sent_;
  }
}

void EarlyBuckets::on_gradient(const Parameter& parameter) {
  if (const comm::MaybeStream stream = comm::current_stream(device());
      std::ranges::find(streams_, stream) == streams_.end()) {
    streams_.push_back(stream);
  }
  if (++arrivals_.try_emplace(&parameter, Arrival{arrivals_.size()}).first->second.count > 1) {
    return;
  }
  if (const auto slot = slots_.find(&parameter); slot != slots_.end()) {
    --buckets_[slot->second.bucket].missing;
    while (begun_ && sent_ < buckets_.size() && buckets_[sent_].missing == 0) {
      send_next();
    }
  }
}

void EarlyBuckets::fill(const Bucket& bucket) const {
  const comm::MaybeStream current = comm::current_stream(device());
  for (const comm::MaybeStream& stream : streams_) {
    if (stream != current) {
      comm::Marker(stream).hold_up(current);
    }
  }
  const comm::Unrecorded unrecorded;
  std::vector<at::Tensor> places;
  std::vector<at::Tensor> gradients;
  for (Slot* slot : bucket.slots) {
    const at::Tensor& gradient = slot->parameter->tensor().grad();
    if (!gradient.defined()) {
      slot->place.zero_();
    } else if (fits(*slot, gradient)) {
      places.push_back(slot->place);
      gradients.push_back(in_memory_order(gradient));
    } else {
      continue;
    }
    slot->copied = stamp(*slot->parameter);
  }
  if (!places.empty()) {
    at::_foreach_copy_(places, gradients);
  }
}

// The backend's own stream waits for the current one. So the call is started under a side stream,
// which waits for the bucket's copies and not for the rest of backward.
comm::Body EarlyBuckets::body_for(Bucket& bucket, const watch::Signature& signature) const {
  if (engine_ == nullptr) {
    return [tensor = bucket.memory](Collectives& ranks, Wait& call) {
      const shm::Bytes bytes = comm::bytes_of(tensor);
      ranks.all_reduce(
          call, bytes, bytes,
          {comm::kernel_dtype(tensor.scalar_type()), shm::ReduceOp::sum, ranks.size()});
    };
  }
  bucket.fate = std::make_shared<Fate>();
  return [engine = engine_->shared_from_this(), tensor = bucket.memory, fate = bucket.fate,
          filled = comm::Marker(comm::current_stream(device())), side = side_, signature,
          timeout = timeout_](Collectives& ranks, Wait& call) {
    if (!comm::DeviceEngine::announce(ranks, call, signature)) {
      fate->is_void = true;
      return;
    }
    const c10::OptionalStreamGuard on_side(side);
    const comm::Unrecorded unrecorded;
    filled.hold_up(side);
    tensor.div_(ranks.size());
    fate->flight = engine->launch(
        signature, timeout, [&](c10d::Backend& backend) { return start_sum(backend, tensor); });
  };
}

void EarlyBuckets::send_next() {
  Bucket& bucket = buckets_[sent_];
  fill(bucket);
  bucket.ticket = std::make_shared<comm::Ticket>();
  bucket.ticket->signature = {.operation = "bucket",
                              .count = bucket.memory.numel(),
                              .detail = sent_,
                              .title = watch::concat("gradient bucket ", sent_ + 1, " of ", model_),
                              .early = true};
  bucket.ticket->timeout = timeout_;
  bucket.ticket->body = body_for(bucket, bucket.ticket->signature);
  channel().submit(bucket.ticket);
  ++sent_;
}

void EarlyBuckets::annotate(const Parameter& parameter, Claim& claim) const {
  const auto arrival = arrivals_.find(&parameter);
  if (crowded_ || arrival == arrivals_.end() || arrival->second.count != 1 ||
      !claim.has(Claim::dense) || parameter.tensor().numel() == 0 ||
      parameter.tensor().device() != device()) {
    claim.flags |= Claim::irregular;
  }
  const auto found = slots_.find(&parameter);
  if (found == slots_.end()) {
    claim.flags |= Claim::stale;
    return;
  }
  // A bucket that has not left yet will be copied at the close, if the gradient still fits it.
  const Slot& slot = found->second;
  const at::Tensor& gradient = parameter.tensor().grad();
  const bool final = slot.bucket < sent_ ? slot.copied == stamp(parameter)
                                         : !gradient.defined() || fits(slot, gradient);
  if (!final) {
    claim.flags |= Claim::stale;
  }
}

size_t EarlyBuckets::collect(size_t count, const Parameters& parameters,
                             const std::vector<Claim>& claims, std::vector<size_t>& indices,
                             double factor) {
  begun_ = false;
  while (sent_ < count) {
    send_next();
  }
  std::vector<std::vector<size_t>> served(count);
  std::erase_if(indices, [&](size_t index) {
    const Claim& claim = claims[index];
    if (claim.has(Claim::stale)) {
      return false;
    }
    const Slot& slot = slots_.at(&parameters[index]);
    if (slot.bucket >= count || slot.layout != claim.layout()) {
      return false;
    }
    served[slot.bucket].push_back(index);
    return true;
  });
  size_t delivered = 0;
  for (size_t number = 0; number < count; ++number) {
    const Bucket& bucket = buckets_[number];
    channel().wait(*bucket.ticket);
    TORCH_CHECK(!bucket.is_void(), "another thread has used the group of ", model_,
                " on its device during a backward pass. Give that thread a group of its own.");
    if (bucket.fate) {
      engine_->finish(bucket.fate->flight);
    }
    std::vector<DenseGradient> gradients;
    std::vector<at::Tensor> targets;
    std::vector<at::Tensor> places;
    for (const size_t index : served[number]) {
      const Slot& slot = slots_.at(&parameters[index]);
      gradients.emplace_back(parameters[index], claims[index], slot.layout);
      targets.push_back(in_memory_order(gradients.back().tensor()));
      places.push_back(slot.place);
      delivered += slot.place.nbytes();
    }
    const comm::Unrecorded unrecorded;
    if (factor != 1) {
      bucket.memory.mul_(factor);
    }
    if (!targets.empty()) {
      at::_foreach_copy_(targets, places);
    }
    std::ranges::for_each(gradients, &DenseGradient::commit);
  }
  return delivered;
}

void EarlyBuckets::plan(Meeting& meeting, const Parameters& parameters,
                        const std::vector<Claim>& claims, bool changed) {
  const bool review = changed || regular_.size() != claims.size() || ++age_ >= kRoundsPerReview;
  std::vector<bool> regular(claims.size());
  for (size_t index = 0; index < claims.size(); ++index) {
    const Claim& claim = claims[index];
    regular[index] = claim.wanted() && !claim.has(Claim::irregular) && (review || regular_[index]);
  }
  age_ = review ? 0 : age_;
  if (changed || regular != regular_) {
    regular_ = std::move(regular);
    build(meeting, parameters, claims);
  }
  for (Bucket& bucket : buckets_) {
    bucket.missing = bucket.slots.size();
    for (Slot* slot : bucket.slots) {
      slot->copied.reset();
    }
  }
  arrivals_.clear();
  streams_.clear();
  sent_ = 0;
}

void EarlyBuckets::build(Meeting& meeting, const Parameters& parameters,
                         const std::vector<Claim>& claims) {
  slots_.clear();
  buckets_.clear();
  std::vector<size_t> order;
  for (size_t index = 0; index < regular_.size(); ++index) {
    if (regular_[index]) {
      order.push_back(index);
    }
  }
  std::ranges::sort(order, {},
                    [&](size_t index) { return arrivals_.at(&parameters[index]).position; });
  meeting.run([&](Collectives& ranks, Wait& call) {
    ranks.broadcast(call, {order.data(), order.size() * sizeof(size_t)}, 0);
  });
  std::vector<std::vector<size_t>> cut = cut_buckets(parameters, claims, order, caps_);
  if (cut.size() < 2) {
    return;
  }
  cut.pop_back();  // it would leave when backward ends, and the close can do without the copy
  for (const std::vector<size_t>& indices : cut) {
    Bucket& bucket = buckets_.emplace_back();
    std::vector<int64_t> counts(indices.size());
    std::ranges::transform(indices, counts.begin(),
                           [&](size_t index) { return parameters[index].tensor().numel(); });
    const at::ScalarType dtype = claims[indices[0]].dtype(parameters[indices[0]].tensor());
    bucket.memory = at::zeros({c10::sum_integers(counts)}, at::dtype(dtype).device(device()));
    const std::vector<at::Tensor> places = bucket.memory.split_with_sizes(counts);
    for (size_t i = 0; i < indices.size(); ++i) {
      const Slot slot{parameters.all()[indices[i]], claims[indices[i]].layout(),
                      buckets_.size() - 1, places[i]};
      bucket.slots.push_back(&slots_.emplace(slot.parameter.get(), slot).first->second);
    }
  }
  timeout_ = meeting.group().timeout();
  side_ = comm::side_stream(device());
  if (engine_ == nullptr && !channel_) {
    const comm::Channel& rounds = meeting.group().rounds();
    channel_ = shm::make_process_local<comm::Channel>(rounds.circle().derive(rounds.calls()),
                                                      watch::Role::round);
  }
}

}  // namespace lockstep::replica
