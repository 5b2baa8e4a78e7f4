#include "onnx/replayer.h"

#include <algorithm>
#include <array>

#include "pellucid/base/decisions.h"
#include "pellucid/base/error.h"

namespace pellucid::onnx {
namespace {

constexpr std::array kSplitNames = {"a new segment, given the values that it needs", "a capture for each shape",
                                    "running it without jit"};

bool has_graph(const Node& node) {
  return node.function || std::ranges::any_of(node.attributes, [](const auto& entry) { return !!entry.second.graph; });
}

}  // namespace

Replayer::Replayer(Segments& segments) : segments_(segments) {
  const std::lock_guard lock(segments.mutex);
  splits_ = segments.splits;
}

void Replayer::run(Scope& scope) {
  for (std::span<const Node> rest = scope.graph().nodes; !rest.empty();) {
    const Node& first = rest.front();
    const auto own = splits_->find(&first);
    const std::optional<Split> split = own != splits_->end() ? std::optional(own->second) : std::nullopt;
    const auto next = splits_->upper_bound(&first);
    const bool ends_early = next != splits_->end() && !std::less()(&rest.back(), next->first);
    const std::size_t count = split > Split::Informed ? 1 : ends_early ? next->first - &first : rest.size();
    if (split == Split::Eager) {
      scope.run_node(first);
    } else if (!replay(scope, rest.first(count), {split.has_value(), split == Split::EachShape})) {
      continue;
    }
    rest = rest.subspan(count);
  }
}

bool Replayer::replay(Scope& scope, std::span<const Node> nodes, Segment::Options options) {
  Segment* segment = nullptr;
  {
    const std::lock_guard lock(segments_.mutex);
    segment = &segments_.by_nodes.try_emplace({nodes.data(), nodes.size()}, scope, nodes, segments_.name).first->second;
  }
  std::string refusal;
  for (;; options.each_shape = true) {
    const Node* culprit = nullptr;
    try {
      segment->run(scope, options, culprit);
      break;
    } catch (const Error& error) {
      if (dynamic_cast<const ValueError*>(&error) == nullptr && dynamic_cast<const IndexError*>(&error) == nullptr)
        throw;
      if (culprit != nullptr) {
        split_at(*culprit, error.what());
        return false;
      }
      // The capture was made, but these sizes break what it assumed.
      if (options.each_shape) throw;
      refusal = error.what();
    }
  }
  if (refusal.empty()) return true;
  publish({.site = "onnx",
           .op = segments_.name,
           .chose = "a capture for this shape",
           .instead_of = "one capture for all shapes",
           .because = refusal,
           .slow_path = true});
  return true;
}

void Replayer::split_at(const Node& node, const std::string& reason) {
  auto splits = std::make_shared<Splits>(*splits_);
  const auto [entry, added] = splits->emplace(&node, Split::Informed);
  Split& split = entry->second;
  if (!added) split = split == Split::Informed && !has_graph(node) ? Split::EachShape : Split::Eager;
  found_[&node] = {.site = "onnx",
                   .op = describe(node),
                   .chose = kSplitNames.at(static_cast<std::size_t>(split)),
                   .instead_of = "one capture for the whole graph",
                   .because = reason,
                   .slow_path = true};
  splits_ = std::move(splits);
}

void Replayer::commit() {
  if (found_.empty()) return;
  {
    const std::lock_guard lock(segments_.mutex);
    auto merged = std::make_shared<Splits>(*segments_.splits);
    for (const auto& [node, split] : *splits_) (*merged)[node] = std::max((*merged)[node], split);
    segments_.splits = std::move(merged);
  }
  for (const auto& entry : found_) publish(entry.second);
}

}  // namespace pellucid::onnx
