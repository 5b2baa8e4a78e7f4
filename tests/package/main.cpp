#include <pellucid/pellucid.h>

#include <cstdio>

int main(int /*count*/, char** arguments) {
  namespace pel = pellucid;
  const pel::Tensor x = pel::asarray({1.0F, 2.0F, 3.0F, 4.0F}, {2, 2}, {.device = "cpu"});
  pel::save(arguments[1], {{"product", pel::matmul(x, x)}});
  std::printf("%g\n", pel::sum(pel::load(arguments[1]).at("product")).item<float>());
}
