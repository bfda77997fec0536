// The user's module, as a replica sees it.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/group.hpp"

namespace lockstep::replica {

struct Named {
  std::string name;
  at::Tensor tensor;
  size_t holders = 1;  // references to the tensor that the module itself accounts for
};

/// Each tensor once, sorted by name, without those that the user has asked to ignore.
struct Contents {
  std::vector<Named> parameters;
  std::vector<Named> buffers;
};

/// Makes Contents of a module's tensors, taken in any order. A tied one goes by its least name.
class Collection {
 public:
  void add(bool buffer, const Named& named, bool ignored);
  Contents contents() &&;

 private:
  struct Found {
    Named named;
    bool ignored = false;
  };

  std::map<const void*, Found> parameters_;
  std::map<const void*, Found> buffers_;
};

class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  /// Equal for all wrappers of one module.
  virtual const void* identity() const = 0;
  /// Nothing if the module holds the same tensors as at the last call. Must be cheap then.
  virtual std::optional<Contents> rescan() = 0;
  virtual bool training() = 0;
  /// Not asked for until the replica has to communicate.
  virtual std::shared_ptr<comm::Group> group() = 0;

  /// Around each round that a backward pass of this rank makes.
  virtual void before_round() {}
  virtual void after_round() {}
};

/// Whether the tensor's elements are ordinary memory, of this process or of a device.
inline bool is_plain(const at::Tensor& tensor) {
  return !tensor.is_meta() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace lockstep::replica
