#include "export/interface.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/fail.h"
#include "base/join.h"
#include "export/c_text.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::exporting {
namespace {

using ir::Node;
using ir::Op;

/// Tensors in one list or dict share a position, and are numbered.
std::string argument_name(const CallForm& form, std::size_t argument, const ExportOptions& options) {
  const int position = form.arguments[argument].position;
  const bool named = position >= 0 && position < std::ssize(options.argument_names);
  std::string name = named ? options.argument_names[position] : fmt::format("argument{}", position);
  const auto count_in = [&](std::size_t end) {
    return std::ranges::count(std::span(form.arguments).first(end), position, &CallForm::Argument::position);
  };
  return count_in(form.arguments.size()) == 1 ? name : fmt::format("{}_{}", name, count_in(argument));
}

void check_outputs(const CallForm& form) {
  for (const CallForm::Output& output : form.outputs) {
    if (output.output < 0) fail<ValueError>("export: the function gives a number. Make it a tensor with asarray.");
    if (!output.written) continue;
    if (output.argument < 0) {
      fail<ValueError>(
          "export: the function writes a tensor that it captured, as an optimizer or a random draw does. Threads share "
          "an exported model, so pass that tensor as an argument.");
    }
    const Node& before = form.arguments[output.argument].stand_in;
    const Node& after = form.graph[output.output];
    if (!before.is(Op::Param) || before.dtype() != after.dtype() || before.shape() != after.shape()) {
      fail<ValueError>("export: the function gives an argument another type or shape. Return the new value instead.");
    }
  }
}

}  // namespace

Node bytes_of(const Node& tensor) {
  return ir::product({ir::product(tensor.shape()), ir::index(size_of(tensor.dtype()))});
}

Interface::Interface(const CallForm& form, const ExportOptions& options) {
  check_outputs(form);
  Identifiers tensor_names;
  Identifiers size_names;
  std::vector<int> tensor_of(form.arguments.size(), -1);
  for (std::size_t i = 0; i < form.arguments.size(); ++i) {
    const Node& stand_in = form.arguments[i].stand_in;
    const std::string name = argument_name(form, i, options);
    for (const Node& symbol : ir::find_all(stand_in, Op::Symbol)) {
      if (std::ranges::count(sizes, symbol, &Size::symbol) != 0) continue;
      // A capture starts the names that it makes up with an underscore.
      const std::string& own = symbol.as<ir::SymbolInfo>().name;
      sizes.push_back({size_names.add(own.starts_with('_') ? name : own), symbol});
    }
    if (!stand_in.is(Op::Param)) continue;
    tensor_of[i] = static_cast<int>(tensors.size());
    tensors.push_back({name, tensor_names.add(name), Role::Input, stand_in});
  }
  for (const int argument : form.slots) slots.push_back(argument < 0 ? -1 : tensor_of[argument]);

  const auto results = std::ranges::count(form.outputs, false, &CallForm::Output::written);
  if (!options.result_names.empty() && std::ssize(options.result_names) != results)
    fail<ValueError>("export: {} names are given for {} results", options.result_names.size(), results);
  if (form.outputs.empty()) fail<ValueError>("export: the function neither returns nor writes a tensor");
  for (int result = 0; const CallForm::Output& output : form.outputs) {
    if (output.written) {
      Tensor& updated = tensors[tensor_of[output.argument]];
      updated.role = Role::Updated;
      updated.output = output.output;
      continue;
    }
    std::string name = results == 1 ? "result" : fmt::format("result_{}", result);
    if (!options.result_names.empty()) name = options.result_names[result];
    tensors.push_back({name, tensor_names.add(name), Role::Output, form.graph[output.output], output.output});
    ++result;
  }
}

void Interface::start(CFormulas& formulas, const CallForm& form) const {
  for (const Size& size : sizes) formulas.add_symbol(size.symbol, "sizes->" + size.identifier, size.identifier);
  for (const auto& [symbol, value] : form.captured_numbers) formulas.add_alias(symbol, value);
  for (const ops::Assumption& each : form.assumptions) formulas.require(each.condition, each.message);
  for (const auto& [symbol, value] : form.hoisted) formulas.add_alias(symbol, value);
}

std::string Interface::header(const std::string& name, const std::vector<std::string>& targets) const {
  constexpr std::array kRoles = {"Reads", "Writes", "Updates"};
  std::string names;
  for (const Tensor& tensor : tensors) {
    names += fmt::format("  {}_TENSOR_{},  // {} {} {}.\n", upper_case(name), upper_case(tensor.identifier),
                         kRoles.at(static_cast<std::size_t>(tensor.role)), name_of(tensor.value.dtype()),
                         ops::describe(tensor.value.shape()));
  }
  std::string fields = sizes.empty() ? "  char none;\n" : "";
  for (const auto& [identifier, symbol] : sizes) {
    const auto& info = symbol.as<ir::SymbolInfo>();
    fields += is_float(symbol.dtype())
                  ? fmt::format("  double {};\n", identifier)
                  : fmt::format("  int64_t {};  // From {} to {}{}.\n", identifier, info.min, info.max,
                                info.multiple_of > 1 ? fmt::format(", a multiple of {}", info.multiple_of) : "");
  }
  return filled("header.in", {{"name", name},
                              {"NAME", upper_case(name)},
                              {"targets", joined(targets)},
                              {"tensor_names", names},
                              {"size_fields", fields}});
}

std::string Interface::table(CFormulas& formulas) const {
  std::vector<std::string> rows;
  for (const Tensor& tensor : tensors) {
    std::vector<std::string> extents;
    for (const Node& extent : tensor.value.shape()) extents.push_back(std::to_string(formulas.add(extent)));
    rows.push_back(fmt::format("{{{}, \"{}\", {}, {}, {}, {{{}}}}}", c_string(tensor.name),
                               name_of(tensor.value.dtype()), static_cast<int>(tensor.role),
                               formulas.add(bytes_of(tensor.value)), extents.size(),
                               extents.empty() ? "0" : joined(extents)));
  }
  std::string source;
  define_array(source, "pel_tensor", "described", rows);
  return source;
}

}  // namespace pellucid::exporting
