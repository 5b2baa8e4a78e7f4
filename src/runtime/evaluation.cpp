#include "device/formulas.h"
#include "device/timeline.h"
#include "runtime/executables.h"
#include "runtime/profiling.h"

namespace pellucid {
namespace {

class Evaluation final : public Executable, public std::enable_shared_from_this<Evaluation> {
 public:
  Evaluation(const ir::Node& outputs, Device& device)
      : device_(&device),
        graph_(admit(outputs, device)),
        symbols_(ir::find_all(outputs, ir::Op::Symbol)),
        params_(ir::find_all(outputs, ir::Op::Param)),
        formulas_(symbols_) {
    for (const ir::Node& param : params_) param_sizes_.push_back(formulas_.add(element_count(param)));
    for (const ir::Node& output : outputs.sources()) output_sizes_.push_back(formulas_.add(element_count(output)));
  }

  [[nodiscard]] std::vector<BufferPtr> run(std::span<const BufferPtr> inputs,
                                           const ir::Bindings& bindings) const override {
    Formulas::Values values = formulas_.initial();
    ir::Bindings checked;
    for (std::size_t i = 0; i < symbols_.size(); ++i) {
      values[i] = checked[symbols_[i].as<ir::SymbolInfo>().name] = checked_value(symbols_[i], bindings);
    }
    formulas_.evaluate(values);
    for (std::size_t i = 0; i < params_.size(); ++i) {
      checked_input(inputs, params_[i].number(), *device_, params_[i].dtype(), values[param_sizes_[i]].integer());
    }

    std::vector<BufferPtr> results;
    for (std::size_t i = 0; i < output_sizes_.size(); ++i) {
      results.push_back(device_->create_buffer(values[output_sizes_[i]].integer(), graph_.outputs()[i].dtype()));
      // Lack of memory shows here, before any work is done.
      static_cast<void>(results.back()->address());
    }
    device_->backend().evaluate(graph_, inputs, results, checked);
    if (is_profiling()) add_to_profile({shared_from_this(), bindings, {}});
    const auto errors = device_->timeline().errors_of(nullptr, inputs);
    for (const BufferPtr& result : results) result->set_errors(errors);
    return results;
  }

  [[nodiscard]] Device& device() const override { return *device_; }
  [[nodiscard]] const Compiled* compiled() const override { return nullptr; }

 private:
  Device* device_;
  AdmittedGraph graph_;
  ir::Nodes symbols_;
  ir::Nodes params_;
  Formulas formulas_;
  std::vector<std::uint32_t> param_sizes_;
  std::vector<std::uint32_t> output_sizes_;
};

}  // namespace

ExecutablePtr make_evaluation(const ir::Node& outputs, Device& device) {
  return std::make_shared<Evaluation>(outputs, device);
}

}  // namespace pellucid
