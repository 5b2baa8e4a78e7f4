#include "pellucid/nn/distributed.h"

#include <algorithm>

#include "base/fail.h"

namespace pellucid::distributed {

nn::StateDict average_gradients(const nn::Module& model, const nn::StateDict& gradients, const BucketOptions& buckets) {
  std::vector<std::string> names;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (gradients.contains(name)) names.push_back(name);
  }
  for (const auto& [name, gradient] : gradients) {
    if (names.size() != gradients.size() && std::ranges::count(names, name) == 0)
      fail<ValueError>("average_gradients: the model has no parameter {}", name);
  }
  std::ranges::reverse(names);
  Tensors ordered;
  for (const std::string& name : names) ordered.push_back(gradients.at(name));
  const Tensors means = all_reduce(ordered, Combine::Mean, buckets);
  nn::StateDict result;
  for (std::size_t i = 0; i < names.size(); ++i) result.emplace(names[i], means[i]);
  return result;
}

void broadcast_state(nn::Module& model, int root) {
  nn::StateDict state = model.state_dict();
  for (auto& [name, tensor] : state) tensor = broadcast(tensor, root);
  model.load_state_dict(state);
}

}  // namespace pellucid::distributed
