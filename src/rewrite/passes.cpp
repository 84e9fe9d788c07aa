#include "rewrite/passes.h"

#include <array>

namespace flyback::rewrite {

std::span<const Pass> passes() {
  static constexpr auto list = std::to_array<Pass>({
      {"narrow", narrow},
      {"expand_sorts", expand_sorts},
      {"expand_heavy", expand_heavy},
      {"widen_float8", widen_float8},
      {"share_keys", share_keys},
      {"split_long_rows", split_long_rows},
      {"decode_weights", decode_weights},
      {"keep_wide", keep_wide},
      {"stage_operands", stage_operands},
      {"skip_zeros", skip_zeros},
  });
  return list;
}

}  // namespace flyback::rewrite
