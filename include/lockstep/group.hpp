// Starting a job, and collectives among its ranks.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace lockstep {

namespace comm {
class Group;
}

/// The line of your code that errors name. Leave it to its default.
using Site = std::source_location;
/// SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR or BXOR.
using ReduceOp = c10d::ReduceOp::RedOpType;

/// Some ranks of a job. Copies refer to the same group.
///
/// Every rank of a group has to make the same collective calls in the same order, with tensors of
/// the same dtype and size. A call returns when its result is there, or throws one of the errors in
/// errors.hpp. Wrong arguments throw c10::Error, and leave the group usable. Ranks are the group's.
class Group {
 public:
  /// This process's number in the group, from 0.
  int rank() const { return backend_->getRank(); }
  /// The number of ranks.
  int size() const { return backend_->getSize(); }

  /// Returns when all ranks have come.
  void barrier(Site site = Site::current()) const;
  /// Gives `tensor` the values that it has on `root`.
  void broadcast(const at::Tensor& tensor, int root, Site site = Site::current()) const;
  /// Combines the ranks' tensors in place, to the same bits on all.
  void all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::SUM,
                  Site site = Site::current()) const;
  /// The same in the background. Leave the tensor alone until the result's wait() has returned.
  [[nodiscard]] c10::intrusive_ptr<c10d::Work> all_reduce_async(const at::Tensor& tensor,
                                                                ReduceOp op = ReduceOp::SUM,
                                                                Site site = Site::current()) const;
  /// Like all_reduce, but changes only the root's tensor.
  void reduce(const at::Tensor& tensor, int root, ReduceOp op = ReduceOp::SUM,
              Site site = Site::current()) const;
  /// Fills `output`, which has size() times the elements, with each rank's `input` in turn.
  void all_gather(at::Tensor output, at::Tensor input, Site site = Site::current()) const;
  /// Combines the ranks' inputs, and gives each rank its equal part of the result.
  void reduce_scatter(at::Tensor output, at::Tensor input, ReduceOp op = ReduceOp::SUM,
                      Site site = Site::current()) const;
  /// Sends part i of `input` to rank i. Splits count rows, and are equal if they are left out.
  void all_to_all(at::Tensor output, at::Tensor input, std::vector<int64_t> output_splits = {},
                  std::vector<int64_t> input_splits = {}, Site site = Site::current()) const;
  /// Returns when `to` has posted the receive with this tag, or has been handed the data.
  void send(const at::Tensor& tensor, int to, int tag = 0, Site site = Site::current()) const;
  /// Fills `tensor` with what `from` sends with this tag.
  void recv(const at::Tensor& tensor, int from, int tag = 0, Site site = Site::current()) const;

  /// The group as c10d sees it, for the other operations and for asynchronous ones.
  /// A call whose options have `asyncOp = false` has ended when it returns, and gives no Work.
  const c10::intrusive_ptr<c10d::Backend>& backend() const { return backend_; }

  /// Has `engine`, a backend of the same ranks such as NCCL, carry this group's collectives and
  /// gradients on devices of that type. Calls are still compared first. Every rank has to do this
  /// once, before it wraps a model.
  void set_engine(c10::intrusive_ptr<c10d::Backend> engine, c10::DeviceType device) const;

 private:
  friend struct Access;
  explicit Group(std::shared_ptr<comm::Group> group);

  std::shared_ptr<comm::Group> group_;
  c10::intrusive_ptr<c10d::Backend> backend_;
};

/// For a job that no launcher has started. With `rank` or `size`, the environment is not read.
struct InitOptions {
  /// This process's rank, and the number of ranks. Give both or neither.
  std::optional<int> rank{};
  std::optional<int> size{};
  /// Where rank 0 is to listen.
  std::string address = "127.0.0.1";
  int port = 0;
  /// A store that all ranks reach, in place of the address and the port.
  c10::intrusive_ptr<c10d::Store> store{};
  /// The longest that a rank waits for a slow one, at the start and in any call.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

/// Joins the job that `lockstep run`, torchrun, srun or mpirun has started, or runs as its only
/// rank. Waits for all ranks, and returns world(). Does nothing more if that exists already.
Group init(const InitOptions& options = {});

/// The group of all ranks. Throws before init().
Group world();

/// The group of these ranks of the world, or nothing on a rank that is not among them. Every rank
/// of the job has to call this, in the same order. Waits for nobody.
std::optional<Group> new_group(std::vector<int> ranks);

/// PyTorch's Gloo backend for the ranks of `group`, all of which have to call this. LibTorch lacks
/// the headers that you would need to make one yourself.
c10::intrusive_ptr<c10d::Backend> new_gloo_backend(const Group& group, Site site = Site::current());

/// The job's store, for setting up an engine. It may end with rank 0.
c10::intrusive_ptr<c10d::Store> store();

/// Finishes this rank's calls and leaves the job, as the end of the process does by itself.
/// init() may follow.
void shutdown();

}  // namespace lockstep
