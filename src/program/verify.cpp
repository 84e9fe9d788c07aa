#include "program/verify.h"

#include "base/error.h"
#include "base/util.h"

namespace flyback::program {
namespace {

void require(bool holds, std::string_view what) {
  if (!holds) fail("its manifest has {}", what);
}

template <class Item>
const Item& item_at(const std::vector<Item>& items, int index, std::string_view what) {
  if (index < 0 || index >= std::ssize(items))
    fail("its manifest refers to {} {}, but has {}", what, index, items.size());
  return items[index];
}

void verify(const TensorSpec& spec) {
  const auto is_negative = [](Expr size) { return size->high < 0; };
  require(spec.shape.size() <= kMaxRank && spec.shape.size() == spec.strides.size() &&
              std::ranges::none_of(spec.shape, is_negative) &&
              std::ranges::none_of(spec.strides, is_negative),
          "a tensor with an impossible layout");
}

void verify(const Signature& signature) {
  for (const Parameter& parameter : signature.parameters) {
    verify(parameter.spec);
    const auto& [dtype, shape, strides] = parameter.spec;
    if (parameter.role == Role::Integer) require(shape.empty(), "an integer with a shape");
    if (parameter.role == Role::Integer) require(!parameter.written, "an integer that is written");
    if (parameter.role == Role::SeedTensor)
      require(shape.empty() && dtype == DType::I64, "a seed that is not one int64");
    if (parameter.is_by_value())
      require(std::ranges::count(shape, Expr(1)) == std::ssize(shape), "a scalar with a shape");
    if (parameter.role >= Role::Constant)
      require(is_static(shape) && is_static(strides), "a weight without a fixed size");
  }
  for (const TensorSpec& output : signature.outputs) verify(output);
  for (const Result& result : signature.results) {
    verify(result.spec);
    if (result.kind == Result::Kind::Argument) {
      const Parameter& viewed = item_at(signature.parameters, result.source, "parameter");
      require(viewed.role == Role::Tensor && viewed.spec.dtype == result.spec.dtype,
              "a result that cannot be a view of its input");
    } else if (result.kind == Result::Kind::Output || result.kind == Result::Kind::Real) {
      require(item_at(signature.outputs, result.source, "output").dtype == result.spec.dtype,
              "a result that cannot be a view of its output");
    }
  }
}

/// Returns whether the operand is the address of a tensor.
bool verify(const Signature& signature, const Operand& operand) {
  if (operand.kind == Operand::Kind::Output) item_at(signature.outputs, operand.index, "output");
  if (operand.kind != Operand::Kind::Parameter)
    return operand.kind != Operand::Kind::Size && operand.kind != Operand::Kind::Errors;
  const Parameter& parameter = item_at(signature.parameters, operand.index, "parameter");
  return !parameter.is_by_value() && parameter.role != Role::Integer;
}

void verify(const Program& program, const Launch& launch) {
  item_at(program.codes, launch.code, "kernel");
  require(launch.threads > 0 && launch.scratch_bytes >= 0, "a launch of an impossible size");
  for (const Operand& operand : launch.operands) verify(program.signature, operand);
  for (const TensorMap& map : launch.maps) {
    const size_t sides = map.steps.size(), rank = map.box.size() + sides;
    require(verify(program.signature, map.base) && !map.box.empty() && map.sizes.size() == rank &&
                map.strides.size() + 1 >= rank && (sides == 0 || map.box.size() == 2) &&
                map.lower_corner.size() == sides && map.upper_corner.size() == sides,
            "a malformed tensor map");
  }
}

void verify(const Program& program, const std::vector<Step>& steps) {
  for (const Step& step : steps) {
    if (const auto* launch = std::get_if<Launch>(&step)) {
      verify(program, *launch);
    } else if (const auto* read = std::get_if<Read>(&step)) {
      require(verify(program.signature, read->source) && !is_float(read->dtype),
              "a read of something that is not an integer in memory");
    } else if (const auto* branch = std::get_if<Branch>(&step)) {
      verify(program, branch->then);
      verify(program, branch->otherwise);
    } else if (const auto* loop = std::get_if<Loop>(&step)) {
      require(loop->counter->kind == symbolic::Kind::Size, "a loop whose counter is not a size");
      verify(program, loop->steps);
    }
  }
}

}  // namespace

void verify(const Program& program) {
  verify(program.signature);
  verify(program, program.steps);
}

}  // namespace flyback::program
