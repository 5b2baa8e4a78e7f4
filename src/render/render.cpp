#include "render/render.h"

#include "render/spirv.h"

namespace pellucid::render {

std::string render(const ir::Program& program, const Target& target) {
  if (target.language == Language::Metal) return render_metal(program);
  if (target.language == Language::SpirV) return render_spirv(program, target);
  return target.language == Language::Cuda ? render_cuda(program, target) : render_c(program);
}

}  // namespace pellucid::render
