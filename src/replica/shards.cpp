#include "replica/shards.hpp"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <numeric>

#include "replica/batches.hpp"

namespace lockstep::replica {
namespace {

using watch::concat;

/// Cuts fall on multiples of this many elements. Kernels then treat the same elements as the tail
/// of a vector as they do in the whole tensor, and give the same bits.
constexpr int64_t kAlignment = 64;
/// A shorter piece is not worth a tensor of its own.
constexpr size_t kSmallestPiece = size_t{16} << 10;

/// What each rank says before a step.
struct Opening {
  uint64_t parameters;
  uint64_t gradients;
  uint64_t rates;
  bool unaveraged;
};

/// One rank's tensor for an entry of the state.
struct Holding {
  bool defined = false;
  at::ScalarType dtype{};
  std::vector<int64_t> shape{};

  static auto fields(auto& s) { return std::tie(s.defined, s.dtype, s.shape); }
};

bool has_rows(const at::Tensor& tensor) {
  return tensor.dim() > 0 && tensor.size(0) > 1 &&
         tensor.stride(0) * tensor.size(0) == tensor.numel();
}

}  // namespace

Shards::Shards(std::shared_ptr<Replica> replica, bool elementwise)
    : replica_(std::move(replica)), elementwise_(elementwise) {
  const std::shared_ptr<comm::Group> group = replica_->model().group();
  rank_ = group->circle().me;
  loads_.resize(group->circle().size());
}

std::vector<at::Tensor> Shards::add(const std::vector<at::Tensor>& parameters) {
  replica_->refresh();
  const Addresses shared = replica_->addresses();
  const size_t known = entries_.size();
  for (const at::Tensor& parameter : parameters) {
    entries_.push_back({parameter, at::DimVector(parameter.sizes())});
  }
  // Frozen parameters cost nothing now, and are balanced among themselves for when they do.
  for (const bool trainable : {true, false}) {
    std::vector<Entry*> dealt;
    const std::vector<size_t> before = loads_;
    size_t total = std::reduce(loads_.begin(), loads_.end());
    for (Entry& entry : std::span(entries_).subspan(known)) {
      const at::Tensor& tensor = entry.parameter;
      if (tensor.requires_grad() == trainable && shared.count(tensor.unsafeGetTensorImpl()) &&
          tensor.is_non_overlapping_and_dense()) {
        dealt.push_back(&entry);
        total += tensor.nbytes();
      }
    }
    std::ranges::stable_sort(dealt, std::greater(),
                             [](const Entry* entry) { return entry->parameter.nbytes(); });
    for (Entry* entry : dealt) {
      deal(*entry, at::ceil_div(total, loads_.size()));
    }
    if (!trainable) {
      loads_ = before;
    }
  }
  std::vector<at::Tensor> pieces;
  for (Entry& entry : std::span(entries_).subspan(known)) {
    if (const at::Tensor own = own_rows_of(entry, entry.parameter.variable_data()); own.defined()) {
      entry.piece = own.variable_data();
    }
    pieces.push_back(entry.piece);
  }
  return pieces;
}

// The rank with the least takes the parameter, or as many rows as bring it to the target.
void Shards::deal(Entry& entry, size_t target) {
  const at::Tensor& tensor = entry.parameter;
  const bool cuttable = elementwise_ && has_rows(tensor) && tensor.numel() > 0;
  const int64_t rows = cuttable ? tensor.size(0) : 1;
  const size_t row_bytes = tensor.nbytes() / rows;
  const int64_t grain = kAlignment / std::gcd(kAlignment, tensor.numel() / rows);
  for (int64_t first = 0; first < rows;) {
    const auto least = std::ranges::min_element(loads_);
    const auto rank = static_cast<int>(least - loads_.begin());
    const size_t room = target - std::min(target, *least);
    int64_t count = rows - first;
    if (cuttable && room >= kSmallestPiece && count * row_bytes >= room + kSmallestPiece) {
      const size_t filling = at::round_up<size_t>(at::ceil_div(room, row_bytes), grain);
      count = std::min(count, static_cast<int64_t>(filling));
    }
    // A cut brings a rank to the target, so it has the least again only if all have reached that.
    TORCH_INTERNAL_ASSERT(std::ranges::find(entry.parts, rank, &Rows::rank) == entry.parts.end());
    entry.parts.push_back({rank, first, count});
    *least += count * row_bytes;
    first += count;
  }
}

at::Tensor Shards::rows_of(const Entry& entry, const Rows& part, const at::Tensor& tensor) {
  if (entry.parts.size() == 1) {
    return tensor;
  }
  return tensor.is_sparse() ? tensor.narrow_copy(0, part.first, part.count)
                            : tensor.narrow(0, part.first, part.count);
}

at::Tensor Shards::own_rows_of(const Entry& entry, const at::Tensor& tensor) const {
  if (entry.parts.empty()) {
    return tensor;
  }
  const auto own = std::ranges::find(entry.parts, rank_, &Rows::rank);
  return own == entry.parts.end() ? at::Tensor() : rows_of(entry, *own, tensor);
}

Meeting Shards::meet(watch::Word occasion, const std::string& title) const {
  Meeting meeting = replica_->meet_for(occasion, title);
  TORCH_CHECK(meeting.rank() == rank_ && std::cmp_equal(meeting.size(), loads_.size()),
              "The model has moved to another group of ranks since its ShardedOptimizer was made. "
              "Take the optimizer's state_dict() before that, and load it into a new one.");
  return meeting;
}

void Shards::step(const std::vector<double>& rates, const std::function<void()>& update) {
  TORCH_CHECK_NOT_IMPLEMENTED(!replica_->some_have_joined(),
                              "ShardedOptimizer cannot step once a rank has run out of data inside "
                              "join(): that rank would have to go on updating its share, without "
                              "the rest of your loop. Give all ranks as many batches, "
                              "or use the plain optimizer.");
  const at::NoGradGuard no_grad;
  Meeting meeting = meet("sharded step", "the sharded optimizer's step for");
  compare(meeting, rates);
  const auto take_back = c10::make_scope_exit([&] {
    for (const Entry& entry : entries_) {
      if (entry.piece.defined()) {
        entry.piece.mutable_grad().reset();
      }
    }
  });
  lend();
  update();
  share(meeting);
}

// A difference between the ranks would not show later, since all take each other's results.
void Shards::compare(Meeting& meeting, const std::vector<double>& rates) const {
  watch::Hash parameters;
  watch::Hash gradients;
  Addresses stepped;
  for (const Entry& entry : entries_) {
    const at::Tensor& tensor = entry.parameter;
    TORCH_CHECK(tensor.sizes() == at::IntArrayRef(entry.shape) &&
                    (entry.parts.empty() || tensor.is_non_overlapping_and_dense()) &&
                    (entry.parts.size() < 2 || has_rows(tensor)),
                "A parameter of shape ", at::IntArrayRef(entry.shape),
                " has been resized or transposed since its ShardedOptimizer was made. Make the "
                "optimizer after that.");
    if (!entry.parts.empty()) {
      parameters.add(tensor.sizes(), tensor.strides(), tensor.scalar_type(), entry.parts[0].rank,
                     entry.parts[0].count);
      gradients.add(tensor.grad().defined());
      stepped.insert(tensor.unsafeGetTensorImpl());
    }
  }
  const Opening own{parameters.value(), gradients.value(), watch::Hash(rates).value(),
                    replica_->has_unaveraged(stepped)};
  const std::vector<Opening> all = meeting.gather(own);
  const auto refuse = [&](watch::Fault fault, const char* headline, const std::string& line,
                          const char* advice) {
    watch::raise(
        {fault, meeting.report(headline, concat(meeting.signature().title, ", ", line), advice)});
  };
  if (!unanimous(all, &Opening::parameters)) {
    refuse(watch::Fault::mismatch, "the ranks' sharded optimizers hold different parameters.",
           concat("with ", stepped.size(), " parameters"),
           "Every rank has to pass the same parameters in the same order, which a set does not "
           "keep, and in the same memory format.");
  }
  if (std::ranges::any_of(all, &Opening::unaveraged)) {
    refuse(watch::Fault::divergence, "the optimizer is about to step on local gradients.",
           own.unaveraged ? "on gradients that were never averaged" : "on averaged gradients",
           kAverageFirst);
  }
  if (!unanimous(all, &Opening::gradients)) {
    const auto count = std::ranges::count_if(
        entries_, [](const Entry& entry) { return entry.parameter.grad().defined(); });
    refuse(watch::Fault::divergence, "the ranks have gradients for different parameters.",
           concat("with ", count, " gradients"), "Set or clear gradients on all ranks alike.");
  }
  if (!unanimous(all, &Opening::rates)) {
    refuse(watch::Fault::divergence, "the learning rate differs between ranks.",
           concat("at ", at::ArrayRef<double>(rates)), kStepTheScheduler);
  }
}

// The parameter's `.data` may have been replaced.
void Shards::realias(const Entry& entry) const {
  entry.piece.set_data(own_rows_of(entry, entry.parameter.variable_data()));
}

void Shards::lend() const {
  for (const Entry& entry : entries_) {
    const at::Tensor& gradient = entry.parameter.grad();
    if (!entry.piece.defined() || !gradient.defined()) {
      continue;
    }
    realias(entry);
    entry.piece.mutable_grad() = own_rows_of(entry, gradient);
  }
}

void Shards::share(Meeting& meeting) const {
  RECORD_USER_SCOPE("lockstep:sharded_step");
  std::vector<shm::Chain> chains(loads_.size());
  std::vector<std::vector<at::Tensor>> batched(loads_.size());
  for (const Entry& entry : entries_) {
    const at::Tensor& tensor = entry.parameter;
    if (!tensor.grad().defined()) {
      continue;
    }
    note_change(tensor);
    const int64_t row = entry.parts.size() < 2 ? tensor.numel() : tensor.stride(0);
    for (const Rows& part : entry.parts) {
      const int64_t count = entry.parts.size() < 2 ? row : part.count * row;
      if (travels_in_batches(meeting, tensor)) {
        batched[part.rank].push_back(in_memory_order(tensor).narrow(0, part.first * row, count));
      } else {
        chains[part.rank].append(comm::bytes_of(tensor).slice(part.first * row * tensor.itemsize(),
                                                              count * tensor.itemsize()));
      }
    }
  }
  for (int root = 0; root < meeting.size(); ++root) {
    broadcast_in_batches(meeting, batched[root], root);
  }
  std::vector<shm::Bytes> shares(chains.size());
  std::ranges::transform(chains, shares.begin(), &shm::Chain::bytes);
  meeting.run(
      [&](Collectives& ranks, Wait& call) { ranks.all_gather(call, shares[rank_], shares); });
}

at::Tensor Shards::assemble(size_t index, const at::Tensor& own) {
  const Entry& entry = entries_.at(index);
  if (entry.parts.empty()) {
    return own;
  }
  const at::NoGradGuard no_grad;
  Meeting meeting = meet("sharded state", "the sharded optimizer's state_dict for");
  const std::vector<Holding> all = meeting.gather(
      own.defined() ? Holding{true, own.scalar_type(), own.sizes().vec()} : Holding());
  const Holding& first = all[entry.parts[0].rank];
  if (!first.defined) {
    return {};
  }
  // A tensor without dimensions, such as a count of steps, is the same for all pieces.
  const bool in_rows = entry.parts.size() > 1 && !first.shape.empty();
  at::Tensor whole = at::empty(in_rows ? at::IntArrayRef(entry.shape) : first.shape, first.dtype);
  std::vector<shm::Bytes> places(all.size());
  for (const Rows& part : std::span(entry.parts).first(in_rows ? entry.parts.size() : 1)) {
    const at::Tensor place = in_rows ? rows_of(entry, part, whole) : whole;
    TORCH_CHECK(all[part.rank].dtype == first.dtype && all[part.rank].shape == place.sizes(),
                "The optimizer's state is not shaped like its parameters, so it cannot be split "
                "by elements.");
    places[part.rank] = comm::bytes_of(place);
  }
  if (!places[rank_].empty()) {
    places[rank_].copy_from(comm::Flat(own.to_dense(), comm::Flat::Use::read).bytes());
  }
  meeting.run(
      [&](Collectives& ranks, Wait& call) { ranks.all_gather(call, places[rank_], places); });
  // Fused optimizers take it for granted that the state lies in memory as the parameter does.
  return whole.sizes() == entry.parameter.sizes() && !entry.parameter.is_contiguous()
             ? at::empty_like(entry.parameter, whole.options()).copy_(whole)
             : whole;
}

at::Tensor Shards::cut(size_t index, const at::Tensor& whole) const {
  const Entry& entry = entries_.at(index);
  const at::NoGradGuard no_grad;
  realias(entry);
  if (whole.sizes() != entry.parameter.sizes() || whole.dim() == 0) {
    TORCH_CHECK_VALUE(entry.parts.size() < 2 || whole.dim() == 0, "The saved state of shape ",
                      whole.sizes(), " is not that of a parameter of shape ",
                      entry.parameter.sizes(), '.');
    return whole.clone();
  }
  return at::empty_like(entry.piece, whole.scalar_type())
      .copy_(own_rows_of(entry, whole.to_dense()));
}

}  // namespace lockstep::replica
