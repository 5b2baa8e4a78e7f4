#include "render/render.h"

namespace pellucid::render {

std::string render(const ir::Program& program, const Target& target) {
  return target.language == Language::Cuda ? render_cuda(program) : render_c(program);
}

}  // namespace pellucid::render
