// Writes the `Problem` that instantiates a heavy CPU template: its sizes, and loops that the
// system's compiler turns into vector code. Hooks take the arguments by value, which shows that
// compiler that no store changes them.
#pragma once

#include "codegen/cpu/cpu.h"

namespace flyback::codegen::cpu {

/// Every tile's sides are multiples of this, so hooks may walk them in runs that divide it.
inline constexpr int64_t kTileGrain = 64;

int vector_bytes(CpuLevel level);
/// What the operands are packed as: the narrowest type whose products the processor sums exactly.
DType packed_type(DType element, CpuLevel level);

/// The load under `operand` that says best where it lies in memory. Null if none does.
Scalar main_load(const loops::Module& module, Scalar operand);
/// Whether it is simply memory, whose elements follow each other along `variable`.
bool is_contiguous(const loops::Module& module, Scalar operand, Expr variable);

class Hooks {
 public:
  /// Opens the `Problem`.
  Hooks(const Job& job, DType packed, DType sum);

  void constants(std::initializer_list<std::pair<std::string_view, int64_t>> numbers);
  void flags(std::initializer_list<std::pair<std::string_view, bool>> truths);
  void size(std::string_view name, Expr formula);

  /// `name(p, batch, ACROSS, begin, end, to)` writes an operand from `begin` to `end` along
  /// `variable`, whose id is `along`. Both ends are multiples of `grain`, or else the extent.
  struct Line {
    std::string_view name;
    loops::Coordinate across, along;
    Expr extent;
    Expr lines = 1;  ///< If it says how many there are across, each line prefetches a later one.
    std::string_view type = "Packed";
    int64_t grain = kTileGrain;
  };
  void line(const Line& line, Scalar operand);
  /// `NAME_at(p, batch, ACROSS, ALONG)` gives the address of the operand's main load, or null.
  void address(const Line& line, Scalar operand);
  /// The same two for a contraction's right operands. They take the product's number after `p`.
  void right_line(const Line& line);
  void right_address();

  /// `epilogue(p, batch, row, begin, end, PARAMETERS)`. `result` spells a heavy scalar's value,
  /// from its number and its position after `begin`.
  void epilogue(std::string_view parameters,
                const std::function<std::string(size_t, const std::string&)>& result);
  /// For a contraction. It takes `sums0` and `sums1`.
  void epilogue_of_sums();

  /// Closes the `Problem`. `kernel` names the template.
  Generated finish(std::string_view kernel, std::string_view header, int64_t scratch_bytes);

  const std::vector<Scalar> heavy;
  Printer out;

 private:
  using Body = std::function<void(const std::vector<Store>&, const std::string& position)>;
  void loop(std::vector<Store> stores, const Line& line, const Body& body);
  void fetch_ahead(const std::vector<Store>& stores, const Line& line);
  void write_line(const Line& line, Scalar operand);
  std::string address_of(Scalar operand);

  const Job& job_;
};

}  // namespace flyback::codegen::cpu
