#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "pellucid/tensor/jit.h"
#include "pellucid/tensor/tensor.h"

namespace pellucid::nn {

/// Tensors by their dotted names, as PyTorch spells them.
using StateDict = std::map<std::string, Tensor>;

struct LoadOptions {
  bool strict = true;  ///< A missing or an unexpected name is an error.
};

struct LoadReport {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// A tree of named tensors. A subclass keeps its tensors and children as members and registers them in its
/// constructor. They are held by address, so a module is neither copied nor moved: keep lists of them in a
/// std::deque, or behind std::unique_ptr.
class Module {
 public:
  using Named = std::vector<std::pair<std::string, Tensor*>>;

  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// A name may have dots in it, and replaces an earlier use of that name. A tensor that holds nothing is not listed.
  void register_parameter(const std::string& name, Tensor& parameter);
  /// State that is saved, but not trained.
  void register_buffer(const std::string& name, Tensor& buffer);
  void register_module(const std::string& name, Module& child);
  void unregister(const std::string& name);

  /// In the order of registration. Tied parameters are listed once.
  [[nodiscard]] Named named_parameters() const;
  [[nodiscard]] Tensors parameters() const;
  /// Parameters and buffers. Tied parameters appear under each of their names.
  [[nodiscard]] StateDict state_dict() const;
  /// Converts each tensor to the type and device of the one that it replaces, lazily, and without a copy if they
  /// agree. One name is enough for tied parameters. After an error nothing has changed.
  LoadReport load_state_dict(const StateDict& state, LoadOptions options = {});

  /// From now on the parameter `name` is the parameter `source`.
  void tie(const std::string& name, const std::string& source);

  /// Moves every tensor, or converts every float tensor.
  void to(const std::string& device);
  void to(DType dtype);

  void train(bool training = true);
  void eval() { train(false); }
  [[nodiscard]] bool training() const { return training_.get(); }

 private:
  struct Member {
    std::string name;
    Tensor* tensor = nullptr;
    bool trained = false;
    Module* child = nullptr;
  };

  void add(Member member);
  /// The members of the whole tree, with their full names.
  [[nodiscard]] std::vector<Member> members() const;

  std::vector<Member> members_;
  Flag training_{true};
};

}  // namespace pellucid::nn
