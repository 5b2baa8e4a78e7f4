#include "pellucid/runtime/explain.h"

#include <algorithm>

#include "backends/cuda/nvrtc.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "runtime/graphs.h"

namespace pellucid::testing {
namespace {

Explanation explain_chain(const std::string& device_name, const std::string& title = "") {
  Device& on = device(device_name);
  const std::vector<BufferPtr> inputs = {floats(on, Floats(96, 1)), floats(on, diagonal(2))};
  const auto work = [&] { first_of(make_executable(chain_of_products(ir::index(24)), on), inputs); };
  return explain(work, {.title = title, .repeats = 2, .measure_peaks = false});
}

ir::Node square_product(int n, DType dtype) {
  const ir::Nodes shape = {ir::index(n), ir::index(n)};
  return product(ir::param(0, dtype, shape), ir::param(1, dtype, shape));
}

TEST(Explain, GroupsLaunchesByKernelAndKnowsWhatEachReads) {
  const Explanation explanation = explain_chain("CPU");
  ASSERT_EQ(explanation.launches.size(), 4);
  EXPECT_TRUE(has(explanation.kernels[0].shapes, "float32[24,4] [4,4] -> [24,4"));
  ASSERT_EQ(explanation.launches[1].kernel, explanation.launches[2].kernel);
  const KernelReport& kernel = explanation.kernels[explanation.launches[1].kernel];
  EXPECT_GE(kernel.launches, 2);
  EXPECT_EQ(kernel.operations, kernel.launches * 2 * 24 * 4 * 4);
  EXPECT_EQ(kernel.stages.size(), 4);
  EXPECT_TRUE(has(kernel.stages.back().text, kernel.name));
  EXPECT_TRUE(explanation.launches[0].reads_from.empty());
  EXPECT_EQ(explanation.launches[3].reads_from, std::vector<std::size_t>{2});
  EXPECT_EQ(explanation.launches[0].live_bytes, 384);
  EXPECT_EQ(explanation.launches[2].live_bytes, 2 * 384);
  EXPECT_TRUE(has(to_text(explanation), kernel.plan));
}

TEST(Explain, AWarmRunHasTheDecisionsOfAColdOne) {
  const auto described = [](const std::vector<Decision>& all) {
    std::vector<std::string> lines;
    for (const Decision& decision : all) {
      if (!decision.kernel.empty()) lines.push_back(describe(decision));
    }
    std::ranges::sort(lines);
    lines.erase(std::unique(lines.begin(), lines.end()), lines.end());
    return lines;
  };
  const DecisionCollector cold;
  std::ignore = make_executable(chain_of_products(ir::index(24)), device("INTERP:generic"));
  EXPECT_FALSE(described(cold.collected).empty());
  const ForbidCompilation warm;
  EXPECT_EQ(described(explain_chain("INTERP:generic").decisions), described(cold.collected));
}

TEST(Explain, ASlowPathOfTheCallComesFirst) {
  Device& cpu = device("CPU");
  static const Floats constant = {1, 2, 3, 4};
  const ExecutablePtr write =
      make_executable(ir::tuple({updated(input(0, 4), input(1, 2), ir::index(1))}), cpu, {.donated = {0}});
  const auto work = [&] {
    first_of(write, {cpu.borrow_host(constant.data(), 4, DType::Float32, nullptr), floats(cpu, {8, 9})});
  };
  EXPECT_TRUE(
      has(to_text(explain(work, {.measure_peaks = false})),
          "Decisions\n  slow path, memory of input 0: a copy instead of using it in place, because it is read-only"));
}

TEST(Explain, NamesStayTextInEveryForm) {
  const std::string name = "<img src=x onerror=\"alert('1')\">\t&\x1b[2J\n";
  Explanation explanation = explain_chain("CPU", name);
  KernelReport& kernel = explanation.kernels.at(0);
  kernel.name = kernel.plan = kernel.shapes = kernel.stages[0].text = name;
  kernel.ops = kernel.contradictions = explanation.contradictions = {name};
  explanation.decisions.push_back({.site = name, .op = name});
  explanation.switches.push_back({name, name, true});
  explanation.versions.push_back({name, name});

  const std::string html = to_html(explanation);
  EXPECT_EQ(html.find("<img"), std::string::npos);
  EXPECT_TRUE(has(html, "&#60;img src=x onerror=&#34;alert(&#39;1&#39;)&#34;&#62;"));
  EXPECT_EQ(to_text(explanation).find('\x1b'), std::string::npos);
  EXPECT_TRUE(has(to_json(explanation), R"(onerror=\"alert('1')\">\u0009&\u001b[2J\u000a")"));
  EXPECT_TRUE(has(diff_explanations(to_saved(explanation), to_saved(explanation)), "(1.00 times)"));
}

TEST(Explain, ADiffShowsWhatChangedBesideTheKernelsThatSlowed) {
  Explanation before{.versions = {{"compiler", "12"}, {"device", "CPU"}},
                     .switches = {{"FAST", "", false}, {"SAME", "1", true}},
                     .kernels = {{.name = "k1", .ops = {"matmul"}, .shapes = "[8]", .plan = "wide", .seconds = 0.002},
                                 {.name = "k2", .ops = {"softmax"}, .shapes = "[8]", .plan = "rows", .seconds = 0.001}},
                     .decisions = {{.site = "tile", .chose = "wide", .kernel = "k1"},
                                   {.site = "fusion", .chose = "store", .kernel = "k1"}}};
  Explanation after = before;
  after.versions[0].value = "13";
  after.switches[0] = {"FAST", "0", true};
  after.kernels[0] = {.name = "k3", .ops = {"matmul"}, .shapes = "[8]", .plan = "narrow", .seconds = 0.005};
  after.kernels[1].seconds = 0.00105;
  after.decisions = {{.site = "tile", .chose = "narrow", .kernel = "k3"},
                     {.site = "fusion", .chose = "store", .kernel = "k3"}};

  EXPECT_EQ(diff_explanations(to_saved(before), to_saved(after)),
            "Device time: 3.00 ms -> 6.05 ms (2.02 times)\n"
            "\nSwitches\n  FAST: unset -> \"0\"\n"
            "\nVersions\n  compiler: 12 -> 13\n"
            "\nKernels with another plan, or a time that moved by over 10%\n"
            "   before    after    change  kernel      plan\n"
            "  2.00 ms  5.00 ms  +3.00 ms  matmul [8]  wide -> narrow\n"
            "\nDecisions\n  + tile in matmul [8]: narrow\n  - tile in matmul [8]: wide\n");
}

TEST(Explain, ADiffRefusesWhatWasNotSavedWhole) {
  const std::string saved = to_saved(explain_chain("CPU"));
  for (std::size_t length = 0; length + 1 < saved.size(); length += 7) {
    EXPECT_THROW(diff_explanations(saved, saved.substr(0, length)), FileError) << length;
  }
  for (const char* text : {"{}", "pellucid explanation 2\nend\n", "pellucid explanation 1\nseconds\tk\tnan\nend\n"}) {
    EXPECT_THROW(diff_explanations(text, saved), FileError) << text;
  }
}

TEST(Claims, SharedMemoryAndMatrixInstructionsAreHeldAgainstOtherFacts) {
  CompiledKernel kernel =
      compile(ir::tuple({square_product(256, DType::BFloat16)}), target_named("sm_90a")).kernels.back();
  ProfiledLaunch launch{.threads = kernel.program.threads,
                        .stats = {.shared_bytes = kernel.program.local_bytes, .max_threads = 1024}};
  EXPECT_EQ(contradictions(kernel, launch), std::vector<std::string>());

  *launch.stats.shared_bytes += 16;
  launch.stats.max_threads = 32;
  std::erase_if(kernel.program.instructions, [](const ir::Node& node) { return node.is(ir::Op::MmaIssue); });
  const std::vector<std::string> found = contradictions(kernel, launch);
  ASSERT_EQ(found.size(), 3);
  EXPECT_TRUE(has(found[0], "bytes of shared memory, and the driver reports"));
  EXPECT_TRUE(has(found[2], "claims the matrix instruction wgmma"));
}

/// What a disassembler prints for the binary of the kernel that claims the instruction.
std::string disassembly(const Compiled& plan, std::string_view instruction,
                        const std::function<Binary(const std::string&)>& toolchain, std::vector<std::string> command) {
  for (const CompiledKernel& kernel : plan.kernels) {
    if (std::ranges::count(kernel.decisions, instruction, &Decision::chose) == 0) continue;
    const posix::TemporaryFolder folder;
    posix::write_new_file(command.emplace_back(folder.path() + "/binary"), toolchain(kernel.source).code);
    return posix::run_program(command).output;
  }
  return "(no kernel claims it)";
}

TEST(Claims, AClaimedBlockOfFmasIsInTheDisassembly) {
  const auto objdump = posix::find_program("objdump");
  const Renderer& compiler = device("CPU").renderer();
  if (!objdump || !compiler.target().name.starts_with("x86"))
    GTEST_SKIP() << "needs objdump and an x86 processor with AVX2";
  const Compiled plan = compile(ir::tuple({square_product(256, DType::Float32)}), compiler.target());
  EXPECT_TRUE(
      has(disassembly(plan, "fma", [&](const auto& source) { return compiler.compile(source); }, {*objdump, "-d"}),
          "vfmadd231ps"));
}

TEST(Claims, AClaimedWgmmaIsInTheDisassembly) {
  const auto nvdisasm = posix::find_program("nvdisasm");
  if (!nvdisasm) GTEST_SKIP() << "needs nvdisasm, from the CUDA toolkit";
  const Compiled plan = compile(ir::tuple({square_product(256, DType::BFloat16)}), target_named("sm_90a"));
  const auto nvrtc = [](const std::string& source) { return cuda::Nvrtc::open().compile(source, "sm_90a"); };
  EXPECT_TRUE(has(disassembly(plan, "wgmma", nvrtc, {*nvdisasm}), "HGMMA.64x"));
}

TEST(Claims, AClaimedSplitIsInTheGridsLaunched) {
  set_threads(2);
  {
    const Profiling profiling;
    first_of(make_executable(ir::tuple({sum_of_last_axis(input(0, 1 << 20))}), device("CPU")),
             {floats(device("CPU"), Floats(1 << 20))});
  }
  ProfiledCall call = last_profile().calls.at(0);
  const Compiled& plan = *call.executable->compiled();
  ASSERT_EQ(std::ranges::count(plan.decisions, "split", &Decision::site), 1);
  EXPECT_EQ(contradictions(plan, call), std::vector<std::string>());
  call.launches.at(0).blocks = 1;
  EXPECT_EQ(contradictions(plan, call).size(), 1);
}

}  // namespace
}  // namespace pellucid::testing
