// Keeps one model's replicas in step. Autograd drives it: the first gradient of a backward pass
// opens a round, and the end of the outermost pass closes it. Nothing else communicates, except
// where a method says so.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "lockstep/stats.hpp"
#include "replica/buckets.hpp"
#include "replica/buffers.hpp"
#include "replica/comm_hook.hpp"
#include "replica/fingerprint.hpp"
#include "replica/pool.hpp"
#include "replica/streak.hpp"
#include "replica/values.hpp"

namespace lockstep::replica {

struct Options {
  std::string name;  // of the model, for reports
  bool sync_buffers = true;
  std::vector<size_t> bucket_bytes{};  // the last holds for all further buckets; empty for defaults
  // Whether there is a wrapper's forward pass. If so, a backward pass that bypasses it in eval()
  // mode is analysis, which one rank may do alone. If not, nothing tells that from training.
  bool sees_forward = true;
  std::source_location site{};  // of a C++ user's rounds

  std::vector<size_t> buckets_or(size_t usual) const {
    return bucket_bytes.empty() ? std::vector{usual} : bucket_bytes;
  }
};

/// How the ranks know a model: the how-manieth wrapped on its group, or a copy of that.
struct Identity {
  uint64_t number = 0;
  uint64_t copies = 0;
};

class Replica final : public Listener, public std::enable_shared_from_this<Replica> {
 public:
  /// Retires any earlier replica of the same module.
  static std::shared_ptr<Replica> create(std::unique_ptr<Model> model, Options options,
                                         Identity identity);
  /// The replicas that are alive and not retired, oldest first.
  static std::vector<std::shared_ptr<Replica>> all();

  /// Communicates. Checks that the ranks have the same model, and gives them rank 0's values.
  void align(bool buffers);

  /// Takes note of changes to the module.
  void refresh();
  /// Around the wrapper's forward pass, inside which some frameworks run backward.
  void begin_forward() {
    refresh();
    ++forwards_;
  }
  void end_forward() { --forwards_; }
  /// Listens to a parameter that is about to be added to the module.
  void expect(const at::Tensor& parameter);
  /// Lets a backward pass through this output open a round even if it reaches no parameter.
  void watch_output(const at::Tensor& output) { tap_output(output, weak_from_this()); }

  /// Drops the group. The next meeting asks the model for it.
  void forget_group();
  /// Leaves the module to itself, for good.
  void detach() { retired_ = detached_ = true; }

  void set_syncing(bool syncing) { syncing_ = syncing; }
  bool syncing() const override { return syncing_; }
  void set_sync_buffers(bool sync) { options_.sync_buffers = sync; }
  void set_comm_hook(std::shared_ptr<c10d::CommHookInterface> hook);

  /// Call for each model in the order in which joined ranks will shadow them. A round in which some
  /// ranks have joined divides by all ranks, or else by the active ones.
  void begin_join(bool divide_by_all);
  /// Communicates. Takes part in a round of the others, as a rank that has run out of data.
  void shadow_round();
  /// Communicates. Gives all ranks the model of one that ran until the `last` round. Returns that
  /// rank, or nothing if all ran as long.
  std::optional<int> end_join(bool last);

  /// An optimizer has stepped these tensors. Communicates if it stepped on gradients that were
  /// never averaged. Returns the replicas that hold any of them.
  static std::vector<std::shared_ptr<Replica>> after_step_of_all(const Addresses& stepped,
                                                                 const std::vector<double>& rates);
  /// Communicates. Throws unless all ranks have the same parameters, and buffers if asked.
  void verify(bool buffers);

  // For the sharded step.
  Meeting meet_for(watch::Word occasion, const std::string& title);
  /// Of the tensors that are kept in step.
  Addresses addresses();
  /// Whether any of these has a gradient that no round has averaged.
  bool has_unaveraged(const Addresses& parameters);
  /// Whether a rank has run out of data inside a join that is still going on.
  bool some_have_joined() const { return some_have_joined_; }

  Stats stats();
  Model& model() const { return *model_; }

 private:
  struct Opening;

  Replica(std::unique_ptr<Model> model, Options options, Identity identity);

  void on_gradient(Parameter& parameter) override;
  void on_output(bool plain) override;
  uint64_t order() const override { return order_; }
  void before_all_rounds() override { model_->before_round(); }
  void close_round() override { round(false); }
  void after_all_rounds() override;

  bool after_step(const Addresses& stepped, std::vector<double> rates);
  /// True while a later replica of the same module lives.
  bool retired();
  void rescan();
  void adopt_thread() const;
  void choose_early_buckets(const Meeting& meeting);
  Meeting meet(watch::Word occasion, const std::string& title);
  /// Checks the models' structure. Returns whether the buffers' is the same too.
  bool compare_structure(Meeting& meeting);
  void take_values(Meeting& meeting, int root, bool buffers);
  void note_verified();
  void compare_in_full(const std::string& title, bool buffers, bool routine);
  void round(bool joined);
  std::vector<Claim> own_claims(bool joined);
  void reduce(Meeting& meeting, const std::vector<Claim>& claims,
              const std::vector<Opening>& openings, bool changed);
  void account(const Meeting& meeting, const std::vector<Claim>& claims,
               const std::vector<Opening>& openings, shm::Clock::time_point start,
               double waiting_seconds);

  std::unique_ptr<Model> model_;
  Options options_;
  Identity identity_;
  uint64_t order_ = 0;
  std::shared_ptr<comm::Group> group_;

  std::atomic<bool> syncing_{true};
  std::atomic<bool> retired_{false};
  std::atomic<int> forwards_{0};
  std::atomic<bool> in_hook_{false};
  std::atomic<bool> some_have_joined_{false};
  bool detached_ = false;
  bool divide_by_all_ = true;
  std::shared_ptr<c10d::CommHookInterface> hook_;

  std::recursive_mutex mutex_;  // held throughout a round
  int enlisted_pass_ = -1;
  int declined_pass_ = -1;
  int wrapped_pass_ = -1;  // the last that went through the wrapper's output
  Parameters parameters_;
  uint64_t structure_ = 0;  // at the last round
  Buffers buffers_;
  std::optional<EarlyBuckets> early_;
  Fingerprint fingerprint_;
  Streak streak_;
  Reservation reservation_;
  shm::Clock::time_point last_met_ = shm::Clock::now();

  // What other threads may read without waiting for a round to end.
  std::mutex notes_mutex_;
  Stats stats_;
  std::vector<std::weak_ptr<Parameter>> unused_;
  std::vector<const void*> addresses_;  // of the parameters
};

}  // namespace lockstep::replica
