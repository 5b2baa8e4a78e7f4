#include "pellucid/nn/module.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "pellucid/tensor/creation.h"
#include "pellucid/tensor/distributed.h"
#include "pellucid/tensor/elementwise.h"
#include "tensor/cell.h"

namespace pellucid::nn {
namespace {

bool has_alias(const Module::Named& named, const Tensor& tensor) {
  return std::ranges::any_of(named, [&](const auto& entry) { return entry.second->is_alias_of(tensor); });
}

std::string listed(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 8;
  std::string text;
  for (std::size_t i = 0; i < std::min(names.size(), kShown); ++i) text += (i == 0 ? "" : ", ") + names[i];
  return names.size() > kShown ? fmt::format("{} and {} more", text, names.size() - kShown) : text;
}

}  // namespace

void Module::add(Member member) {
  const auto earlier = std::ranges::find(members_, member.name, &Member::name);
  if (earlier != members_.end()) {
    *earlier = std::move(member);
  } else {
    members_.push_back(std::move(member));
  }
}

void Module::register_parameter(const std::string& name, Tensor& parameter) { add({name, &parameter, true}); }

void Module::register_buffer(const std::string& name, Tensor& buffer) { add({name, &buffer}); }

void Module::register_module(const std::string& name, Module& child) {
  const std::vector<Member> inside = child.members();
  if (&child == this || std::ranges::count(inside, this, &Member::child) != 0) {
    fail<ValueError>("the module {} would contain itself", name);
  }
  add({.name = name, .child = &child});
  for (const Member& member : inside) {
    if (member.tensor == nullptr) continue;
    std::string path = name + "." + member.name;
    path.resize(path.rfind('.'));
    Cell& cell = Cell::of(*member.tensor);
    const CellLock lock;
    cell.owner = std::move(path);
  }
}

void Module::unregister(const std::string& name) {
  std::erase_if(members_, [&](const Member& member) { return member.name == name; });
}

std::vector<Module::Member> Module::members() const {
  std::vector<Member> all;
  std::vector<Member> stack(members_.rbegin(), members_.rend());
  while (!stack.empty()) {
    const Member member = std::move(stack.back());
    stack.pop_back();
    if (member.child != nullptr || member.tensor->defined()) all.push_back(member);
    if (member.child == nullptr) continue;
    for (auto inner = member.child->members_.rbegin(); inner != member.child->members_.rend(); ++inner) {
      stack.emplace_back(*inner).name = member.name + "." + inner->name;
    }
  }
  return all;
}

Module::Named Module::named_parameters() const {
  Named named;
  for (const Member& member : members()) {
    if (member.trained && !has_alias(named, *member.tensor)) named.emplace_back(member.name, member.tensor);
  }
  return named;
}

Tensors Module::parameters() const {
  Tensors tensors;
  for (const auto& [name, tensor] : named_parameters()) tensors.push_back(*tensor);
  return tensors;
}

StateDict Module::state_dict() const {
  StateDict state;
  for (const Member& member : members()) {
    if (member.tensor != nullptr) state.emplace(member.name, *member.tensor);
  }
  return state;
}

LoadReport Module::load_state_dict(const StateDict& state, LoadOptions options) {
  Named given;
  Named absent;
  std::set<std::string> known;
  for (const Member& member : members()) {
    if (member.tensor == nullptr) continue;
    known.insert(member.name);
    (state.contains(member.name) ? given : absent).emplace_back(member.name, member.tensor);
  }
  LoadReport report;
  for (const auto& [name, tensor] : absent) {
    if (!has_alias(given, *tensor)) report.missing.push_back(name);
  }
  for (const auto& [name, tensor] : state) {
    if (!known.contains(name)) report.unexpected.push_back(name);
  }
  if (options.strict && !report.missing.empty())
    fail<ValueError>("load_state_dict: missing {}", listed(report.missing));
  if (options.strict && !report.unexpected.empty()) {
    fail<ValueError>("load_state_dict: the module has no {}", listed(report.unexpected));
  }

  Tensors values;
  for (const auto& [name, tensor] : given) {
    const Tensor& value = state.at(name);
    if (value.shape() != tensor->shape()) {
      fail<ValueError>("load_state_dict: {} has the shape {}, but the module's has {}", name, to_string(value.shape()),
                       to_string(tensor->shape()));
    }
    values.push_back(asarray(distributed::place_like(value, *tensor), {.dtype = tensor->dtype()}));
  }
  for (std::size_t i = 0; i < given.size(); ++i) *given[i].second = values[i];
  return report;
}

void Module::tie(const std::string& name, const std::string& source) {
  const std::vector<Member> all = members();
  const auto find = [&](const std::string& wanted) -> Tensor& {
    const auto found = std::ranges::find(all, wanted, &Member::name);
    if (found == all.end() || found->tensor == nullptr) fail<ValueError>("tie: the module has no tensor {}", wanted);
    return *found->tensor;
  };
  Tensor& tied = find(name);
  const Tensor& kept = find(source);
  if (tied.shape() != kept.shape()) {
    fail<ValueError>("tie: {} has the shape {}, but {} has {}", name, to_string(tied.shape()), source,
                     to_string(kept.shape()));
  }
  // What was tied to `name` follows it.
  for (const Member& member : all) {
    if (member.tensor != nullptr && member.tensor != &tied && member.tensor->is_alias_of(tied))
      member.tensor->alias(kept);
  }
  tied.alias(kept);
}

void Module::to(const std::string& device) {
  for (const Member& member : members()) {
    if (member.tensor != nullptr) *member.tensor = member.tensor->to(device);
  }
}

void Module::to(DType dtype) {
  if (!is_float(dtype)) fail<TypeError>("to: a module converts to a float type, not to {}", name_of(dtype));
  for (const Member& member : members()) {
    if (member.tensor != nullptr && is_float(member.tensor->dtype())) *member.tensor = astype(*member.tensor, dtype);
  }
}

void Module::train(bool training) {
  training_.set(training);
  for (const Member& member : members()) {
    if (member.child != nullptr) member.child->training_.set(training);
  }
}

}  // namespace pellucid::nn
