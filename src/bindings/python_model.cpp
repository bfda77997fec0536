#include "bindings/python_model.hpp"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

namespace lockstep::bindings {
namespace {

enum class Table : uint8_t { parameters, buffers, modules };

/// Visits a module's tensors and submodules without running any Python code, as a rule:
/// named_parameters() would cost more than the whole round of a small model.
template <typename Visit>
void each_entry(const py::handle& module, Table table, const Visit& visit) {
  static const std::array<PyObject*, 3> names{PyUnicode_InternFromString("_parameters"),
                                              PyUnicode_InternFromString("_buffers"),
                                              PyUnicode_InternFromString("_modules")};
  // A module that is still being unpickled has no tables yet, and TorchScript's are not dicts.
  const py::object entries = py::getattr(module, names[static_cast<size_t>(table)], py::none());
  if (entries.is_none()) {
    return;
  }
  const bool native = PyDict_Check(entries.ptr()) != 0;
  for (const auto [key, value] :
       native ? py::reinterpret_borrow<py::dict>(entries) : py::dict(entries.attr("items")())) {
    if (!value.is_none()) {
      visit(key, value, native);
    }
  }
}

/// `visitor.enter(key, module)` says whether to go into a submodule, and `leave()` follows if so.
template <typename Visitor>
void walk(const py::handle& module, Visitor& visitor) {
  for (const Table table : {Table::parameters, Table::buffers}) {
    each_entry(module, table, [&](py::handle key, py::handle value, bool native) {
      if (THPVariable_Check(value.ptr())) {
        visitor.tensor(table, key, value, native);
      }
    });
  }
  each_entry(module, Table::modules, [&](py::handle key, py::handle child, bool native) {
    if (visitor.enter(key, child, native)) {
      walk(child, visitor);
      visitor.leave();
    }
  });
}

/// Lists the addresses of all keys and tensors, which change whenever the contents do.
struct AddressLister {
  void tensor(Table /*table*/, py::handle key, py::handle value, bool native) {
    note(key, native);
    addresses.push_back(THPVariable_Unpack(value.ptr()).unsafeGetTensorImpl());
  }
  bool enter(py::handle key, py::handle child, bool native) {
    if (std::ranges::find(path, child.ptr()) != path.end()) {  // a module that holds its ancestor
      return false;
    }
    note(key, native);
    addresses.push_back(native ? child.ptr() : nullptr);
    path.push_back(child.ptr());
    return true;
  }
  void leave() {
    path.pop_back();
    addresses.push_back(nullptr);
  }
  void note(py::handle key, bool native) { addresses.push_back(native ? key.ptr() : nullptr); }

  std::vector<const void*> path;
  std::vector<const void*> addresses{};
};

struct Collector {
  void tensor(Table table, py::handle key, py::handle value, bool native) {
    keys.push_back(py::reinterpret_borrow<py::object>(key));
    const std::string name = prefixes.back() + py::str(key).cast<std::string>();
    // PyTorch's own wrapper spells the root module's parameters with a leading dot.
    const bool own = ignored.contains(name) || ignored.contains('.' + name) ||
                     py::getattr(value, "_ddp_ignored", py::bool_(false)).cast<bool>();
    // TorchScript holds a tensor in C++ as well.
    found.add(table == Table::buffers, {name, THPVariable_Unpack(value.ptr()), native ? 1U : 2U},
              own);
  }
  bool enter(py::handle key, py::handle child, bool /*native*/) {
    keys.push_back(py::reinterpret_borrow<py::object>(key));
    if (std::ranges::find(path, child.ptr()) != path.end()) {
      return false;
    }
    modules.insert(child.ptr());
    path.push_back(child.ptr());
    prefixes.push_back(prefixes.back() + py::str(key).cast<std::string>() + '.');
    return true;
  }
  void leave() {
    path.pop_back();
    prefixes.pop_back();
  }

  py::set ignored;
  std::vector<const void*> path;
  std::vector<std::string> prefixes{""};
  replica::Collection found{};
  std::unordered_set<const void*> modules{};
  std::vector<py::object> keys{};
};

}  // namespace

PythonModel::PythonModel(const py::object& wrapper, const py::object& module)
    : wrapper_(wrapper), identity_(module.ptr()) {}

PythonModel::~PythonModel() {
  const py::gil_scoped_acquire gil;
  keys_.clear();
  wrapper_ = {};
}

std::optional<replica::Contents> PythonModel::rescan() {
  const py::gil_scoped_acquire gil;
  const py::object wrapper = wrapper_();
  if (wrapper.is_none()) {
    return std::nullopt;
  }
  const py::object module = wrapper.attr("_modules")["module"];
  identity_ = module.ptr();
  AddressLister lister{{module.ptr(), wrapper.ptr()}};
  lister.addresses.reserve(addresses_.size());
  walk(module, lister);
  if (lister.addresses == addresses_ && modules_.contains(module.ptr())) {
    return std::nullopt;
  }
  Collector collector{py::set(wrapper.attr("parameters_to_ignore")), lister.path};
  walk(module, collector);
  addresses_ = std::move(lister.addresses);
  keys_ = std::move(collector.keys);
  modules_ = std::move(collector.modules);
  modules_.insert(module.ptr());
  return std::move(collector.found).contents();
}

bool PythonModel::training() {
  const py::gil_scoped_acquire gil;
  const py::object wrapper = wrapper_();
  return !wrapper.is_none() && wrapper.attr("_modules")["module"].attr("training").cast<bool>();
}

std::shared_ptr<comm::Group> PythonModel::group() {
  const py::gil_scoped_acquire gil;
  return wrapper_().attr("_group")().cast<std::shared_ptr<comm::Group>>();
}

void PythonModel::notify(const char* method) {
  if (notifying_) {
    const py::gil_scoped_acquire gil;
    if (const py::object wrapper = wrapper_(); !wrapper.is_none()) {
      wrapper.attr(method)();
    }
  }
}

}  // namespace lockstep::bindings
