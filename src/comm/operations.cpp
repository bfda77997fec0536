#include "comm/operations.hpp"

#include <ATen/ATen.h>

#include "watch/text.hpp"

namespace lockstep::comm {
namespace {

using shm::Bytes;
using Op = c10d::ReduceOp::RedOpType;
using Use = Flat::Use;

std::pair<watch::Word, shm::ReduceOp> translate(Op op) {
  const auto entry = [](watch::Word name, shm::ReduceOp kernel) { return std::pair(name, kernel); };
  switch (op) {
    case Op::SUM: return entry("SUM", shm::ReduceOp::sum);
    case Op::AVG: return entry("AVG", shm::ReduceOp::sum);
    case Op::PRODUCT: return entry("PRODUCT", shm::ReduceOp::product);
    case Op::MIN: return entry("MIN", shm::ReduceOp::min);
    case Op::MAX: return entry("MAX", shm::ReduceOp::max);
    case Op::BAND: return entry("BAND", shm::ReduceOp::bit_and);
    case Op::BOR: return entry("BOR", shm::ReduceOp::bit_or);
    case Op::BXOR: return entry("BXOR", shm::ReduceOp::bit_xor);
    default: TORCH_CHECK_VALUE(false, "PREMUL_SUM is NCCL's own. Scale the tensor, and use SUM.");
  }
}

/// Inputs that no output can overwrite before they have been read: copies, where they overlap one.
/// Input i may be the very same memory as output i + `shift`, which then replaces it.
class Spared {
 public:
  Spared(std::vector<Bytes> inputs, std::span<const Bytes> outputs, int shift = 0)
      : inputs_(std::move(inputs)) {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      std::byte* const in = inputs_[i].contiguous();
      const size_t size = inputs_[i].size();
      for (size_t j = 0; size != 0 && j < outputs.size(); ++j) {
        std::byte* const out = outputs[j].contiguous();
        const bool replaced = j == i + shift && out == in && outputs[j].size() == size;
        if (!replaced && std::less()(in, out + outputs[j].size()) && std::less()(out, in + size)) {
          std::byte* copy =
              copies_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(size)).get();
          inputs_[i].copy_to(copy);
          inputs_[i] = {copy, size};
          break;
        }
      }
    }
  }

  const std::vector<Bytes>& all() const { return inputs_; }
  const Bytes& only() const { return inputs_.front(); }

 private:
  std::vector<Bytes> inputs_;
  std::vector<std::unique_ptr<std::byte[]>> copies_;
};

std::vector<int64_t> elements_of(const std::vector<Bytes>& parts, size_t element) {
  std::vector<int64_t> counts(parts.size());
  std::ranges::transform(parts, counts.begin(),
                         [&](const Bytes& part) { return part.size() / element; });
  return counts;
}

void exchange_uneven(shm::Collectives& ranks, Wait& call, const Circle& circle,
                     const std::vector<Bytes>& inputs, const std::vector<Bytes>& outputs,
                     size_t element) {
  const std::vector<int64_t> all = ops::compare_splits(
      ranks, call, circle, elements_of(inputs, element), elements_of(outputs, element));
  const auto bytes = [&](int from, int to) { return all[2 * ranks.size() * from + to] * element; };
  ranks.all_to_all(call, Spared(inputs, outputs).all(), outputs,
                   {bytes, std::ranges::max(all) * element});
}

void gather_bytes(shm::Collectives& ranks, Wait& call, const at::Tensor& input,
                  const std::vector<Bytes>& outputs) {
  ranks.all_gather(call, Spared({Flat(input, Use::read).bytes()}, outputs, ranks.rank()).only(),
                   outputs);
}

void scatter_sums(shm::Collectives& ranks, Wait& call, const std::vector<Bytes>& inputs,
                  const at::Tensor& output, const Reducer& reducer) {
  const Flat flat(output, Use::write, reducer.working_dtype());
  const Bytes result = flat.bytes();
  ranks.reduce_scatter(call, Spared(inputs, {&result, 1}, -ranks.rank()).all(), result,
                       reducer.reduction());
  reducer.finish(flat);
}

}  // namespace

Reducer::Reducer(Op op, at::ScalarType dtype, int ranks)
    : name_(translate(op).first),
      integer_divisor_(op == Op::AVG && at::isIntegralType(dtype, true) ? ranks : 0),
      dtype_(integer_divisor_ != 0 ? at::kLong : dtype),
      reduction_(kernel_dtype(dtype_), translate(op).second,
                 op == Op::AVG && integer_divisor_ == 0 ? ranks : 1) {
  TORCH_CHECK_VALUE(!at::isComplexType(dtype) || op == Op::SUM || op == Op::AVG, name_.text,
                    " does not apply to complex tensors");
}

void Reducer::finish(const Flat& result) const {
  if (integer_divisor_ != 0) {
    const Unrecorded unrecorded;
    result.tensor().div_(integer_divisor_, "trunc");
  }
  result.write_back();
}

namespace ops {

std::vector<Bytes> split_evenly(const Bytes& whole, const Collectives& ranks) {
  return whole.split(std::vector<int64_t>(ranks.size(), 1), whole.size() / ranks.size());
}

std::vector<int64_t> compare_splits(Collectives& ranks, Wait& call, const Circle& circle,
                                    at::IntArrayRef to_each, at::IntArrayRef from_each) {
  const int size = ranks.size();
  std::vector<int64_t> own = to_each.vec();
  own.insert(own.end(), from_each.begin(), from_each.end());
  std::vector<int64_t> all = gather_values(ranks, call, std::move(own));
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      const int64_t sent = all[2 * size * from + to];
      if (const int64_t expected = all[2 * size * to + size + from]; sent != expected) {
        call.mismatched(
            watch::concat("Rank ", circle.global_rank(from), " sends ", sent, " elements to rank ",
                          circle.global_rank(to), ", which expects ", expected,
                          ". Exchange the split sizes first."),
            {});
      }
    }
  }
  return all;
}

std::vector<std::string> gather_strings(Collectives& ranks, Wait& call, std::string own) {
  std::vector<std::string> all;
  std::vector<Bytes> places;
  all.reserve(ranks.size());
  for (const size_t size : gather_values(ranks, call, std::vector{own.size()})) {
    places.emplace_back(all.emplace_back(size, '\0').data(), size);
  }
  ranks.all_gather(call, {own.data(), own.size()}, places);
  return all;
}

void broadcast(Collectives& ranks, Wait& call, const at::Tensor& tensor, int root) {
  const Flat flat(tensor, ranks.rank() == root ? Use::read : Use::write);
  ranks.broadcast(call, flat.bytes(), root);
  if (ranks.rank() != root) {
    flat.write_back();
  }
}

void all_reduce(Collectives& ranks, Wait& call, const at::Tensor& tensor, const Reducer& reducer,
                bool keep) {
  const Flat flat(tensor, keep ? Use::update : Use::read, reducer.working_dtype());
  const Bytes bytes = flat.bytes();
  ranks.all_reduce(call, bytes, keep ? bytes : Bytes::discard(bytes.size()), reducer.reduction());
  if (keep) {
    reducer.finish(flat);
  }
}

void all_reduce_coalesced(Collectives& ranks, Wait& call, Tensors tensors, const Reducer& reducer) {
  const Flats flats(tensors, Use::update, reducer.working_dtype());
  const shm::Chain all(flats.bytes());
  ranks.all_reduce(call, all.bytes(), all.bytes(), reducer.reduction());
  for (const Flat& flat : flats.each()) {
    reducer.finish(flat);
  }
}

at::Tensor sum_sparse(Collectives& ranks, Wait& call, const at::Tensor& tensor) {
  const Unrecorded unrecorded;
  const at::Tensor own = tensor.coalesce();
  const std::vector<int64_t> counts = gather_values(ranks, call, std::vector{own._nnz()});
  const auto gather_rows = [&](const at::Tensor& rows) {
    std::vector<int64_t> shape = rows.sizes().vec();
    shape[0] = c10::sum_integers(counts);
    at::Tensor all = at::empty(shape, rows.options());
    all_gather(ranks, call, rows, all.split_with_sizes(counts));
    return all;
  };
  const at::Tensor indices = gather_rows(own._indices().t()).t();
  const at::Tensor values = gather_rows(own._values());
  return at::_sparse_coo_tensor_unsafe(indices.contiguous(), values, own.sizes(), own.options())
      .coalesce();
}

void all_gather(Collectives& ranks, Wait& call, const at::Tensor& input, Tensors outputs) {
  const Flats flats(outputs, Use::write);
  gather_bytes(ranks, call, input, flats.bytes());
  flats.write_back();
}

void all_gather_single(Collectives& ranks, Wait& call, const at::Tensor& input,
                       const at::Tensor& output) {
  const Flat flat(output, Use::write);
  gather_bytes(ranks, call, input, split_evenly(flat.bytes(), ranks));
  flat.write_back();
}

void reduce_scatter(Collectives& ranks, Wait& call, Tensors inputs, const at::Tensor& output,
                    const Reducer& reducer) {
  scatter_sums(ranks, call, Flats(inputs, Use::read, reducer.working_dtype()).bytes(), output,
               reducer);
}

void reduce_scatter_single(Collectives& ranks, Wait& call, const at::Tensor& input,
                           const at::Tensor& output, const Reducer& reducer) {
  const Flat whole(input, Use::read, reducer.working_dtype());
  scatter_sums(ranks, call, split_evenly(whole.bytes(), ranks), output, reducer);
}

void gather(Collectives& ranks, Wait& call, const at::Tensor& input, Tensors outputs, int root) {
  const Flat own(input, Use::read);
  const Flats flats(outputs, Use::write);
  const std::vector<Bytes> none(ranks.size());
  std::vector<Bytes> inputs = none;
  inputs[root] = own.bytes();
  const size_t bytes = input.nbytes();
  ranks.all_to_all(call, Spared(inputs, flats.bytes()).all(),
                   outputs.empty() ? none : flats.bytes(),
                   {[&](int /*from*/, int to) { return to == root ? bytes : 0; }, bytes});
  flats.write_back();
}

void scatter(Collectives& ranks, Wait& call, Tensors inputs, const at::Tensor& output, int root) {
  const Flat own(output, Use::write);
  const Flats flats(inputs, Use::read);
  const std::vector<Bytes> none(ranks.size());
  std::vector<Bytes> outputs = none;
  outputs[root] = own.bytes();
  const size_t bytes = output.nbytes();
  ranks.all_to_all(call, Spared(inputs.empty() ? none : flats.bytes(), outputs).all(), outputs,
                   {[&](int from, int /*to*/) { return from == root ? bytes : 0; }, bytes});
  own.write_back();
}

void all_to_all(Collectives& ranks, Wait& call, const Circle& circle, Tensors inputs,
                Tensors outputs) {
  const Flats flats(outputs, Use::write);
  exchange_uneven(ranks, call, circle, Flats(inputs, Use::read).bytes(), flats.bytes(),
                  inputs.front().itemsize());
  flats.write_back();
}

void all_to_all_single(Collectives& ranks, Wait& call, const Circle& circle,
                       const at::Tensor& input, at::IntArrayRef input_counts,
                       const at::Tensor& output, at::IntArrayRef output_counts) {
  const Flat sent(input, Use::read);
  const Flat received(output, Use::write);
  exchange_uneven(ranks, call, circle, sent.bytes().split(input_counts, input.itemsize()),
                  received.bytes().split(output_counts, input.itemsize()), input.itemsize());
  received.write_back();
}

}  // namespace ops
}  // namespace lockstep::comm
