#include "render/render.h"

namespace pellucid::render {

std::string render(const ir::Program& program, const Target& target) {
  if (target.language == Language::Metal) return render_metal(program);
  return target.language == Language::Cuda ? render_cuda(program) : render_c(program);
}

}  // namespace pellucid::render
