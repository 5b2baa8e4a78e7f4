#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "pellucid/tensor/tensor.h"

namespace pellucid {

struct BoundGraph;

struct JitOptions {
  /// An axis that may change between calls, of the tensor at that position or of each tensor in it.
  struct Axis {
    int argument = 0;
    int axis = 0;
    Dim dim;
  };
  /// The name and the bounds of the run-time integer at that position.
  struct Integer {
    int argument = 0;
    Dim dim;
  };

  std::vector<Axis> dynamic;
  std::vector<Integer> integers;
  std::string name = "function";  ///< For messages.
  /// Whether work on captured tensors alone, such as packing a weight, is done once and kept while they are unchanged.
  bool precompute = true;
};

/// A bool that selects what a function builds, such as whether a module is training. A jitted function that
/// read it keeps one capture for each of its values.
class Flag {
 public:
  explicit Flag(bool value) : value_(std::make_shared<std::atomic<bool>>(value)) {}

  [[nodiscard]] bool get() const;
  void set(bool value);

 private:
  std::shared_ptr<std::atomic<bool>> value_;
};

/// Whether this thread is inside a function that is being captured.
bool is_capturing();

/// The captures of one function, over flat lists of arguments and results. `jit` and language bindings build on it.
class JitCache {
 public:
  /// A tensor or, if that is null, a run-time integer.
  struct Argument {
    int position = 0;
    const Tensor* tensor = nullptr;
    Tensor* writable = nullptr;  ///< The same tensor, if the function's writes to it reach the caller.
    std::int64_t integer = 0;
  };
  struct Values {
    Tensors tensors;
    std::vector<Size> integers;
    std::shared_ptr<void> structure;  ///< Of results: kept with the capture, and handed back by each replay.
  };
  /// Runs the function on stand-ins for its arguments.
  using Body = std::function<Values(Values& arguments)>;
  enum class Mode : std::uint8_t { Run, Compile };

  explicit JitCache(JitOptions options);
  JitCache(const JitCache&) = delete;
  JitCache& operator=(const JitCache&) = delete;
  ~JitCache();

  /// Replays the capture for these arguments, and makes it first if there is none. `key` tells apart calls that differ
  /// in anything else. Gives nothing if the caller is to run the function itself, as it is inside another capture.
  std::optional<Values> call(std::span<const Argument> arguments, std::string_view key, const Body& body,
                             Mode mode = Mode::Run);

  /// What that call would run, for tools that explain, verify or export it. It compiles and runs nothing of the
  /// function.
  BoundGraph bind(std::span<const Argument> arguments, std::string_view key, const Body& body);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

template <class Signature>
class Jitted;

/// A function that is captured once for each signature, and then replayed. Any number of threads may call it.
///
/// The type of a parameter says what it is:
/// - `const Tensor&`, `const Tensors&`: inputs. A number that is passed for a tensor is a run-time scalar.
/// - `Tensor&`, `Tensors&`: inputs that the function may write, in place if nothing else holds them.
/// - `Size`: a run-time integer.
/// - a number, bool, enum or string: static, so that each value has a capture of its own.
///
/// It returns a Tensor, Tensors, or nothing. Other tensors that it uses are read anew by each call, and those that it
/// assigns to are written by each call.
template <class Result, class... Parameters>
class Jitted<Result(Parameters...)> {
 public:
  Jitted() = default;
  Jitted(std::function<Result(Parameters...)> function, JitOptions options)
      : function_(std::move(function)), cache_(std::make_shared<JitCache>(std::move(options))) {}

  Result operator()(Parameters... parameters) const {
    std::optional<JitCache::Values> results;
    if (!is_capturing()) results = flatten([&](auto&&... flat) { return cache_->call(flat...); }, parameters...);
    if (!results) return function_(parameters...);
    if constexpr (std::is_same_v<Result, Tensor>) return std::move(results->tensors.front());
    if constexpr (std::is_same_v<Result, Tensors>) return std::move(results->tensors);
  }

  /// Captures and compiles for arguments like these, and runs nothing.
  void compile(Parameters... parameters) const {
    flatten([&](auto&&... flat) { cache_->call(flat..., JitCache::Mode::Compile); }, parameters...);
  }

  /// The BoundGraph of a call with these arguments. Needs "pellucid/tensor/graph.h".
  [[nodiscard]] auto bind(Parameters... parameters) const {
    return flatten([&](auto&&... flat) { return cache_->bind(flat...); }, parameters...);
  }

 private:
  static_assert(std::is_same_v<Result, Tensor> || std::is_same_v<Result, Tensors> || std::is_void_v<Result>,
                "a jitted function returns a Tensor, Tensors, or nothing");

  struct Flat {
    std::vector<JitCache::Argument> arguments;
    std::string key;
    int position = 0;

    template <class Parameter, class T>
    void add(T& value) {
      using Plain = std::remove_const_t<T>;
      if constexpr (std::is_same_v<Plain, Tensor>) {
        key += value.defined() ? 't' : '-';
        if (value.defined()) arguments.push_back({.position = position, .tensor = &value});
        if constexpr (std::is_same_v<Parameter, Tensor&> || std::is_same_v<Parameter, Tensors&>) {
          if (value.defined()) arguments.back().writable = &value;
        }
      } else if constexpr (std::is_same_v<Plain, Tensors>) {
        for (auto& tensor : value) add<Parameter>(tensor);
        key += ']';
      } else if constexpr (std::is_same_v<Plain, Size>) {
        arguments.push_back({.position = position, .integer = value.value()});
      } else if constexpr (std::is_arithmetic_v<Plain> || std::is_enum_v<Plain>) {
        key.append(reinterpret_cast<const char*>(&value), sizeof value);
      } else {
        const std::string_view text = value;
        key.append(std::to_string(text.size())).append(":").append(text);
      }
    }
  };

  /// Hands out the stand-ins for the arguments in order, and takes back what the function left in them.
  struct StandIns {
    JitCache::Values& values;
    std::size_t tensors = 0;
    std::size_t integers = 0;

    template <class T>
    T take(const T& argument) {
      if constexpr (std::is_same_v<T, Tensor>) {
        return argument.defined() ? values.tensors[tensors++] : Tensor();
      } else if constexpr (std::is_same_v<T, Tensors>) {
        Tensors list;
        for (const Tensor& tensor : argument) list.push_back(take(tensor));
        return list;
      } else if constexpr (std::is_same_v<T, Size>) {
        return values.integers[integers++];
      } else {
        return argument;
      }
    }

    template <class T>
    void put_back(const T& argument, const T& left) {
      if constexpr (std::is_same_v<T, Tensor>) {
        if (argument.defined() != left.defined()) throw ValueError("jit: a function may not empty or fill an argument");
        if (argument.defined()) values.tensors[tensors++] = left;
      } else if constexpr (std::is_same_v<T, Tensors>) {
        if (argument.size() != left.size()) throw ValueError("jit: a function may not resize a list that it is given");
        for (std::size_t i = 0; i < left.size(); ++i) put_back(argument[i], left[i]);
      }
    }
  };

  /// Calls `use` with the flat arguments, the key and the body that a JitCache takes.
  template <class Use>
  auto flatten(const Use& use, Parameters&... parameters) const {
    Flat flat;
    ((flat.template add<Parameters>(parameters), ++flat.position), ...);
    const auto body = [&](JitCache::Values& values) {
      [[maybe_unused]] StandIns before{values};
      [[maybe_unused]] StandIns after{values};
      std::tuple<std::remove_cvref_t<Parameters>...> arguments{before.take(parameters)...};
      JitCache::Values results;
      if constexpr (std::is_same_v<Result, Tensor>) results.tensors.push_back(std::apply(function_, arguments));
      if constexpr (std::is_same_v<Result, Tensors>) results.tensors = std::apply(function_, arguments);
      if constexpr (std::is_void_v<Result>) std::apply(function_, arguments);
      std::apply([&](const auto&... left) { (after.put_back(parameters, left), ...); }, arguments);
      return results;
    };
    return use(flat.arguments, flat.key, std::cref(body));
  }

  std::function<Result(Parameters...)> function_;
  std::shared_ptr<JitCache> cache_;
};

template <class Signature>
Jitted<Signature> jit(std::function<Signature> function, JitOptions options = {}) {
  return {std::move(function), std::move(options)};
}

///     const auto step = jit([&](const Tensor& ids, Size position, Tensors& cache) { return ...; },
///                           {.dynamic = {{.argument = 0, .axis = 1, .dim = {.name = "seq", .min = 1, .max = 512}}},
///                            .integers = {{.argument = 1, .dim = {.name = "position", .max = 511}}}});
template <class Function>
auto jit(Function function, JitOptions options = {}) {
  return jit(std::function(std::move(function)), std::move(options));
}

}  // namespace pellucid
