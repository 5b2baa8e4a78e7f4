// A libFuzzer target for each parser. `tests/fuzz/run` builds it, and passes --parser=NAME and --folder=FOLDER.
// A parser may give a result or a user's error. Anything else, InternalError included, is a finding.
#include <fcntl.h>
#include <unistd.h>

#include <map>

#include "base/posix.h"
#include "compile/packing.h"
#include "formats/file.h"
#include "pellucid/device/disk_cache.h"
#include "pellucid/formats/npy.h"
#include "pellucid/formats/safetensors.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/text.h"
#include "pellucid/models/tokenizer.h"
#include "pellucid/nn/functions.h"
#include "pellucid/onnx/model.h"
#include "pellucid/runtime/plans.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/graph.h"

namespace pellucid {
namespace {

constexpr const char* kDevice = "interp";
constexpr std::string_view kCacheKey = "0123456789abcdef0123456789abcdef";

std::string folder;
std::string input_path;  // Named as an entry of the cache.

ir::Node example_graph(DType dtype) {
  const auto layer = jit([](const Tensor& x) { return nn::softmax(matmul(x, x.T()), {.axis = -1}); });
  return layer.bind(zeros({8, 16}, {dtype, kDevice})).outputs;
}

/// Builds the model's graph and runs nothing, since a valid model may take any time to run.
void trace_model() {
  const onnx::Model model = onnx::load(input_path, {.device = kDevice});
  const auto outputs = jit([&](const Tensor& fill) {
    onnx::NamedTensors inputs;
    for (const onnx::ValueInfo& info : model.inputs()) {
      Shape shape;
      for (const auto& extent : info.shape.value_or(std::vector<onnx::ValueInfo::Extent>()))
        shape.emplace_back(std::holds_alternative<std::int64_t>(extent) ? std::get<std::int64_t>(extent) : 2);
      inputs.emplace(info.name, broadcast_to(astype(fill, info.dtype.value()), shape));
    }
    Tensors results;
    for (const auto& [name, tensor] : model(inputs)) results.push_back(tensor);
    return results;
  });
  outputs.compile(zeros({}, {.device = kDevice}));
}

const std::map<std::string, void (*)(std::string_view)> kParsers = {
    {"safetensors", [](std::string_view) { load(input_path, {.device = kDevice}); }},
    {"npy", [](std::string_view) { load_npy(input_path, kDevice); }},
    {"onnx", [](std::string_view) { trace_model(); }},
    {"tokenizer",
     [](std::string_view) {
       const Tokenizer tokenizer = Tokenizer::load(input_path);
       std::ignore = tokenizer.decode(tokenizer.encode("ab  Ab's <s> 12, né 字\n"));
     }},
    {"ir",
     [](std::string_view text) {
       text.starts_with("pellucid program") ? ir::to_text(ir::parse_program(text)) : ir::to_text(ir::parse_node(text));
     }},
    {"plans",
     [](std::string_view) {
       clear_plans();
       pin_plans(input_path);
     }},
    {"cache",
     [](std::string_view bytes) {
       static const ir::Node graph = example_graph(DType::Float32);
       std::ignore = DiskCache(folder, 1 << 20).read(kCacheKey);
       unpack(graph, bytes);  // As if its checksum were right.
     }},
};

/// For the formats that only C++ can write.
void write_seeds() {
  int count = 0;
  const auto seed = [&](const std::string& parser, const std::string& bytes) {
    formats::write_file(folder + "/" + parser + "/seed-" + std::to_string(count++), bytes);
  };
  for (const auto& [name, dtype] : {std::pair("generic", DType::Float32), std::pair("sm_90a", DType::BFloat16)}) {
    const ir::Node graph = example_graph(dtype);
    const Compiled compiled = compile(graph, target_named(name));
    seed("ir", ir::to_text(graph));
    for (const CompiledKernel& kernel : compiled.kernels) {
      for (const std::string& text : {to_text(kernel.kernel), to_text(kernel.tile), to_text(kernel.program)})
        seed("ir", text);
    }
    seed("cache", pack(graph, compiled));
  }
  std::ignore = DiskCache(folder + "/cache", 1 << 20).write(kCacheKey, "a value");
}

void (*parse)(std::string_view) = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-non-const-parameter): libFuzzer declares these.
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  for (const std::string_view argument : std::span(*arguments, *count)) {
    const std::string value(argument.substr(argument.find('=') + 1));
    if (argument.starts_with("--parser=")) parse = kParsers.at(value);
    if (argument.starts_with("--folder=")) folder = value;
  }
  input_path = folder + "/" + std::string(kCacheKey) + ".entry";
  write_seeds();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  // Emptying the file each time would make some file systems flush it.
  static const posix::Descriptor file(open(input_path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  if (lseek(file.get(), 0, SEEK_SET) != 0 || !posix::write_all(file, bytes) ||
      ftruncate(file.get(), std::ssize(bytes)) != 0)
    throw FileError("cannot write " + input_path);
  try {
    parse(bytes);
  } catch (const InternalError&) {
    throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming,readability-non-const-parameter)

}  // namespace pellucid
