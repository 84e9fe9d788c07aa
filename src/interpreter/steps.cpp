#include "interpreter/steps.h"

#include <bit>

#include "base/util.h"
#include "interpreter/interpreter.h"
#include "runtime/cpu_device.h"

namespace flyback::interpreter {
namespace {

using program::Operand;

/// Takes a dispatch's arguments. A code's `binary` owns one, in place of machine code.
using Closure = std::function<void(std::vector<uint64_t>)>;

class Interpreter : public runtime::CpuDevice {
  struct Replay : runtime::Replay {
    void run(std::span<const runtime::Dispatch> dispatches, runtime::Stream) override {
      for (const runtime::Dispatch& each : dispatches)
        (*static_cast<Closure*>(each.kernel))(each.arguments);
    }
  };

  runtime::Memory load(const program::Code& code, const Target&) override {
    return std::const_pointer_cast<void>(code.binary.owner);
  }
  std::unique_ptr<runtime::Replay> make_replay(const Target&,
                                               const runtime::LaunchOptions&) override {
    return std::make_unique<Replay>();
  }
};

}  // namespace

runtime::Device& device() {
  static Interpreter interpreter;
  return interpreter;
}

int64_t Frame::value_of(Expr formula, const std::function<int64_t(int64_t)>& index_of) const {
  return evaluate(formula, [&](Expr leaf) {
    return leaf->kind == symbolic::Kind::Size ? sizes.at(leaf) : index_of(leaf->value);
  });
}

Steps::Steps(const Signature& signature, Expr arena_bytes)
    : program{Target::this_cpu(), signature, {}, arena_bytes, {}}, sizes_(signature.sizes()) {}

void Steps::launch(std::vector<Operand> buffers, Expr condition,
                   std::function<void(const Frame&)> work) {
  const auto by_value = mapped(buffers, [&](const Operand& buffer) {
    return buffer.kind == Operand::Kind::Parameter &&
           program.signature.parameters[buffer.index].is_by_value();
  });
  // The arguments are the buffers, the sizes, and the place for faults.
  const auto closure = std::make_shared<Closure>(
      [by_value, sizes = sizes_, work = std::move(work)](std::vector<uint64_t> arguments) {
        Frame frame{.fault = *std::bit_cast<int32_t*>(arguments[by_value.size() + sizes.size()])};
        uint64_t* next = arguments.data();
        for (const bool is_value : by_value) {
          frame.buffers.push_back(is_value ? next : std::bit_cast<void*>(*next));
          ++next;
        }
        for (const Expr size : sizes) frame.sizes[size] = static_cast<int64_t>(*next++);
        work(frame);
      });
  for (const Expr size : sizes_) buffers.push_back({Operand::Kind::Size, 0, size});
  buffers.push_back({Operand::Kind::Errors});
  tree_.add(program::Launch{.code = static_cast<int>(program.codes.size()),
                            .operands = std::move(buffers)},
            condition);
  // Variants share the codes whose sources are equal.
  program.codes.push_back(
      {"interpreted", text("{}", std::bit_cast<uintptr_t>(closure.get())), {"", closure}});
}

void Steps::on_host(program::Step step, Expr condition) {
  if (const auto* read = std::get_if<program::Read>(&step)) sizes_.push_back(read->size);
  tree_.add(std::move(step), condition);
}

void Steps::open_loop(const graph::LoopBegin& loop, Expr condition) {
  tree_.open_loop(loop.counter, loop.turns, condition);
  sizes_.push_back(loop.counter);
  lasting_sizes_.push_back(sizes_.size());
}

void Steps::close_loop(Expr stops) {
  tree_.close_loop(stops);
  sizes_.resize(lasting_sizes_.back());
  lasting_sizes_.pop_back();
}

}  // namespace flyback::interpreter
