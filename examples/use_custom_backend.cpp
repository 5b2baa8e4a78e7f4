// Tensors work on a registered back end as on any other, and its verdicts are enforced.
#include <pellucid/pellucid.h>

#include <iostream>

#include "custom_backend.h"

namespace pel = pellucid;

int main() {
  register_toy_backend();
  const pel::Tensor x = pel::asarray(std::vector<float>{1, 2, 3, 4}, {2, 2}, {.device = "toy"});
  std::cout << "The sum of x @ x on " << x.device() << " is " << pel::sum(pel::matmul(x, x)).item<float>() << ".\n";
  try {
    pel::eval({pel::astype(x, pel::DType::Float64)});
  } catch (const pel::DeviceError& error) {
    std::cout << error.what() << "\n";
  }
}
